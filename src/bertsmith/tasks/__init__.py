"""Per task: batches, loss and the start of the head."""
