"""Fused and tuned operators, each tested against a plain PyTorch reference."""
