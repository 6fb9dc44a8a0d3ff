"""Corpus stores, examples, objectives and task schedules."""
