"""A reader for each file format. All give a `Table`."""
