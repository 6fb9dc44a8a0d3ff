"""Fine-tuning as a Job: its batches, the loss of each task, and the weights that it starts from."""
