"""Reading and writing model folders, ours and those of transformers."""
