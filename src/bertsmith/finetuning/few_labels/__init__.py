"""Classifiers from a few labelled rows a class, or from the names of the classes alone."""
