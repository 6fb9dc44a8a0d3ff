"""A run: its processes, its folder and record, its lock, and the upload of its result."""
