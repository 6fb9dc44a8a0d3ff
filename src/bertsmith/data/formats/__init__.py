"""Read each file format into a `Table`."""
