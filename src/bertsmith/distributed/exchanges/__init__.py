"""The ways in which processes exchange gradients or weights."""
