"""Recipes, which say all that a compression does: bertsmith's YAML, and DeepSpeed's JSON."""
