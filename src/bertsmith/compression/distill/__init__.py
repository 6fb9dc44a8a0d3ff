"""Distilling an encoder from its teachers' logits and hidden states."""
