"""The sections of a report that show where a model is right and wrong."""
