"""Attention over packed tokens: its kernel for each device and length, and the ways of telling positions apart."""
