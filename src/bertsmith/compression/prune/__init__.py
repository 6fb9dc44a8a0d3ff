"""Structured pruning of heads, neurons, hidden dimensions and the vocabulary."""
