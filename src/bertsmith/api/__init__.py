"""The verbs of the command, as Python functions. Each reads from top to bottom."""
