"""The one training loop, with its optimizer, schedules and logs."""
