"""Recipes, which say all that a compression does: our YAML, and DeepSpeed's JSON."""
