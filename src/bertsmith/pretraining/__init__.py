"""Pretraining: corpora, tokenizers, objectives and the training job. See `inputs`, then `pipeline`."""
