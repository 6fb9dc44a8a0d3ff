"""What people read: the terminal's lines and tables, and report.html."""
