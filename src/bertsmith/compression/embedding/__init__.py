"""What is special about compressing an embedder: its data, the score of a search, and the fast query side."""
