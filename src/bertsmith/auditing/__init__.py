"""Finds the rows that a person should look at: those whose label may be wrong, or on which two models differ."""
