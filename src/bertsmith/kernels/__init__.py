"""Tuned primitives, each tested against a plain PyTorch twin."""
