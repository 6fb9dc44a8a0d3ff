"""The report of `compress` and `build`."""
