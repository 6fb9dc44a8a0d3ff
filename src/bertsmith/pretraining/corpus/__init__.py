"""From text files to a tokenized store, and from the store to passages."""
