"""JSON and JSON Lines files, read as tables."""
