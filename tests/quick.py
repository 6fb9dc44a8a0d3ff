"""Importing this shortens what compression measures and trains by default, in the tests' other processes too."""

from bertsmith.compression import benchmark as timing
from bertsmith.compression import budget

timing.LEAST_SECONDS, timing.LEAST_ROUNDS, timing.SAMPLE_TOKENS = 0.0, 1, 400
budget.MOST_DEFAULT_STEPS = 8
