"""The tasks, a folder each: task.py has labels and metrics and needs no torch; head.py has the losses."""
