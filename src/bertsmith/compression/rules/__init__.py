"""A recipe's rules: quantization and pruning that training sees as changed weights, and cleaning makes real."""

from bertsmith.compression.rules.acting import Rules
from bertsmith.compression.rules.schedules import has_rules, last_start
from bertsmith.compression.rules.targets import check_rules

__all__ = ["Rules", "check_rules", "has_rules", "last_start"]
