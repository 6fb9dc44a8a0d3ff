"""Vectors from texts and from files."""
