"""The one training loop, with its optimizer, schedules, checkpoints and logs."""
