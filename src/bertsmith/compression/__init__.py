"""Structured pruning, and the search for a speed or accuracy target."""
