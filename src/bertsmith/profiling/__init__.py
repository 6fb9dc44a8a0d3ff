"""Timing a training step under each gradient exchange. See `pipeline`."""
