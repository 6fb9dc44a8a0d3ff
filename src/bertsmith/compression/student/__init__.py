"""Distilling a student without attention, and passing its doubtful rows to the encoder. See `search`."""
