"""What people read: the terminal's lines and tables, report.html and the model card."""
