"""Prediction from model.onnx, without torch."""
