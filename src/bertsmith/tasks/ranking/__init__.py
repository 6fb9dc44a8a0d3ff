"""An order for the passages that may answer a query."""
