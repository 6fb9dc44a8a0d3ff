"""Quantization-aware training and gradual pruning, as a recipe's rules ask for them."""
