"""Fine-tuning: the data as a model reads it, the network's start, and the training job. See `pipeline`."""
