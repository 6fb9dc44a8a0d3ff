"""Plan a compression's training, in steps or in minutes, and divide it among the rounds."""

import logging
import math
import time
from collections.abc import Callable

from bertsmith.compression.qat.schedules import last_rule_step
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.finetuning.start import default_epochs
from bertsmith.options import CompressOptions

log = logging.getLogger(__name__)

MOST_DEFAULT_STEPS = 2000
TIME_MARGIN = 0.94  # steps vary, and those that simulate int8 are slower than the ones that were timed


def planned_steps(options: CompressOptions, recipe: Recipe, steps_per_epoch: int) -> int | None:
    """Return the steps of all rounds together, or None under --minutes."""
    if options.minutes or options.steps is not None:
        return options.steps
    if options.epochs:
        return math.ceil(options.epochs * steps_per_epoch)
    if all(each.steps is not None for each in recipe.rounds):
        return sum(each.steps or 0 for each in recipe.rounds)
    steps = math.ceil(default_epochs(steps_per_epoch) * steps_per_epoch)
    if options.recipe:
        return steps
    return min(MOST_DEFAULT_STEPS, steps * (2 if options.targets_max_drop else 1))


def check_length(recipe: Recipe, steps: int) -> None:
    """Refuse a last round of `steps` that would end before the recipe's rules are in full effect."""
    if 0 < (needed := last_rule_step(recipe)) >= steps:
        raise InputError(
            f"The recipe's last technique is complete only from step {needed:,}, and training would end after "
            f"{steps:,}. Train for longer, or let it start earlier."
        )


class Budget:
    """The steps or minutes of a whole compression. The clock starts on creation, and that of process 0 counts."""

    def __init__(self, steps: int | None, minutes: float | None) -> None:
        self._steps, self._minutes, self._started = steps, minutes, time.monotonic()
        self._reserve = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def reserve_as_much_again(self) -> None:
        """Reserve the time so far, which went into measuring the original, for measuring the result."""
        self._reserve = self.elapsed

    def limit_steps(self, limit: int) -> None:
        self._steps = self._steps and min(self._steps, limit)

    def at_least(self, seconds: float) -> None:
        """Raise the elapsed time to `seconds`, which an earlier process had reached before a resume."""
        self._started -= max(0, seconds - self.elapsed)

    def is_out_of_time(self, world: World) -> bool:
        return bool(self._minutes) and self.seconds_left(world) <= 0

    def steps(self, fraction: float, taken: int, steps_within: Callable[[float], int], world: World) -> int:
        """Return a round's steps, a `fraction` of what is left. `steps_within` converts seconds to steps."""
        if self._steps is not None:
            return round(fraction * max(0, self._steps - taken))
        if (seconds := self.seconds_left(world)) <= 0:
            if not taken:
                log.warning(f"Pruning and measuring use up {self._minutes:g} minutes, so this round has no training.")
            return 0
        return int(world.broadcast({"steps": steps_within(fraction * seconds * TIME_MARGIN)})["steps"])

    def seconds_left(self, world: World) -> float:
        assert self._minutes
        return float(world.broadcast({"left": 60 * self._minutes - self.elapsed - self._reserve})["left"])
