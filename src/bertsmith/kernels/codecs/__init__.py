"""Kernels that compress gradients."""
