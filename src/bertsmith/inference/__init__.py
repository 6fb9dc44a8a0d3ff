"""Predicting from a model folder, without torch."""
