"""Entities in a sentence."""
