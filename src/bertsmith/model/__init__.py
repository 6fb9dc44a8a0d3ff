"""The encoder, the networks built on it, and their folders."""
