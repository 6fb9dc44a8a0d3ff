"""The learning rate of each step, as a share of the peak rate."""

import math
from collections.abc import Callable

from bertsmith.options import Schedule

# Each takes the share of the steps after warm-up that is done.
DECAYS: dict[Schedule, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
    "exponential": lambda done: 0.01**done,
    "wsd": lambda done: min(1, (1 - done) / 0.2),
}


def rate_share(schedule: Schedule, warmup: float, done: int, planned: int) -> float:
    """In steps or in tokens. Warm-up starts from a rate of zero, as in transformers."""
    rising = round(warmup * planned)
    return done / rising if done < rising else DECAYS[schedule]((done - rising) / (planned - rising))
