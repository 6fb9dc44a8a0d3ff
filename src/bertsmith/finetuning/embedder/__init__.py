"""Fine-tuning for vectors: `files` reads, `pipeline` prepares and trains."""
