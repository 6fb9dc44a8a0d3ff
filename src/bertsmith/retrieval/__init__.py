"""Data for search, exact search, and its metrics. `reading` and `evaluation` are the ways in. No torch."""
