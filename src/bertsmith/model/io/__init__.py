"""Reading and writing model folders: bertsmith's own, and those of transformers."""
