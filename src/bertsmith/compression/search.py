"""The search strategies of pruning. Each proposes one round after another, and may reject a round's result."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from bertsmith.compression.benchmark import Benchmark, OnnxModel
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.compression.progress import Progress
from bertsmith.compression.prune.importance import select_sizes
from bertsmith.compression.prune.latency import LatencyTable
from bertsmith.compression.prune.narrowing import possible_widths
from bertsmith.compression.prune.pruner import Pruner
from bertsmith.compression.recipe.schema import Round

log = logging.getLogger(__name__)

LEAST_SHARE = 0.02
SPEED_MARGIN = 1.04  # two timings of one file differ by a few percent
SPEED_TRIALS = 6
SPEED_ATTEMPTS = 3
MAX_ROUND_SPEEDUP = 3.0  # of one round that is followed by training
MIN_LAST_SPEEDUP = 1.6  # an earlier round leaves at least this to the last
NARROWING = 1 / 3  # the hidden size falls with this power of the share, and fewer units make up the rest
EARLY_ROUNDS = 2
DROP_TRIALS = 5
TRAINED_DROP_TRIALS = 4


@dataclass(frozen=True)
class Proposal:
    """The next round, and how much training it gets."""

    round: Round
    part: float  # the fraction of the remaining training
    last: bool = False


class Target(ABC):
    """A strategy that chooses the rounds of pruning."""

    @abstractmethod
    def propose(self, pruner: Pruner, progress: Progress) -> Proposal | None:
        """Propose the next round for the pruner's network, or return None to stop."""

    def accepts(self, candidate: OnnxModel) -> bool | None:
        """Tell whether a round's result is accurate enough, or return None if there is no such limit."""
        return None


@dataclass(frozen=True)
class Replay(Target):
    """Runs a recipe's rounds. They share the training in proportion to their steps, or else equally."""

    rounds: Sequence[Round]

    def propose(self, pruner: Pruner, progress: Progress) -> Proposal:
        done = len(progress.candidates)
        return Proposal(self.rounds[done], self.part(done), last=done + 1 == len(self.rounds))

    def part(self, done: int) -> float:
        """Return the fraction of the remaining training that the round after the first `done` gets."""
        steps = [each.steps or 0 for each in self.rounds[done:]]
        return steps[0] / sum(steps) if any(steps) else 1 / len(steps)


@dataclass(frozen=True)
class Search(Target):
    """Searches over one number, the share: the fraction of the heads' and neurons' time that a candidate keeps."""

    benchmark: Benchmark
    trains: bool  # whether training follows each round's pruning
    new_student: bool  # a --student, which must learn the task before it is pruned
    narrows: bool  # whether the hidden size may be pruned too

    def _round(self, pruner: Pruner, progress: Progress, share: float) -> Round:
        """Choose the sizes that keep the most importance within a `share` of the time."""
        if share == 1:
            return Round(simulate_int8=True)
        spec = pruner.network.spec
        progress.table = progress.table or LatencyTable.measure(spec, self.benchmark.students.training)
        ideal_width = spec.hidden_size * share ** (NARROWING * self.narrows)
        width = min(possible_widths(spec), key=lambda each: abs(each - ideal_width))
        # A unit's time is about in proportion to the hidden size.
        max_heads = max(spec.heads) if width == spec.hidden_size else width // spec.head_size
        sizes = select_sizes(pruner.scores, progress.table, share * spec.hidden_size / width, max_heads)
        return Round(heads=sizes[0::2], widths=sizes[1::2], hidden_size=width, simulate_int8=True)


@dataclass(frozen=True)
class ToSpeedup(Search):
    """Prunes as little as reaches a speedup, in several rounds if that is large."""

    target: float

    def propose(self, pruner: Pruner, progress: Progress) -> Proposal | None:
        @cache
        def speedup_at(share: float) -> float:
            speedup = self.benchmark.speedup(pruner.slice_to_shape(self._round(pruner, progress, share)))
            log.info(f"Keeping {share:.0%}, in int8: {speedup:.2f} times as fast")
            return speedup

        # Only the file as reloaded counts, and it can fall short of its trial.
        attempts = sum(each.simulate_int8 for each in progress.kept.values())
        if attempts and progress.candidates[-1].speedup >= self.target:
            return None
        if self.trains and not attempts and len(progress.kept) < EARLY_ROUNDS:
            needed = self.target / (progress.candidates[-1].speedup if progress.candidates else speedup_at(1))
            unpruned = self.new_student and not progress.kept
            if needed > (1 if unpruned else MAX_ROUND_SPEEDUP):
                share = 1 if unpruned else 1 / min(MAX_ROUND_SPEEDUP, needed / MIN_LAST_SPEEDUP)
                return Proposal(replace(self._round(pruner, progress, share), simulate_int8=False), part=1 / 3)
        share = share_for_speedup(speedup_at, self.target, most=0.95 if attempts else 1)
        last = share == LEAST_SHARE or attempts + 1 == SPEED_ATTEMPTS
        return Proposal(self._round(pruner, progress, share), part=1, last=last)


@dataclass(frozen=True)
class ToShare(Search):
    """Prunes to a given share in one round. The caller decides whether to use the result."""

    share: float

    def propose(self, pruner: Pruner, progress: Progress) -> Proposal:
        return Proposal(self._round(pruner, progress, self.share), part=1, last=True)


@dataclass(frozen=True)
class ToDrop(Search):
    """Bisects the share. Each candidate is pruned from the last one that was accepted, and inherits its training."""

    constraint: AccuracyConstraint

    def propose(self, pruner: Pruner, progress: Progress) -> Proposal | None:
        results = [each.accepted for each in progress.candidates]
        left = (TRAINED_DROP_TRIALS if self.trains else DROP_TRIALS) - len(results)
        if self.new_student and not any(results):
            return None if results else Proposal(self._round(pruner, progress, 1), part=1 / 2)
        if left <= 0:
            return None if progress.kept else Proposal(self._round(pruner, progress, 1), part=1, last=True)
        accepted, refused = 1.0, 0.0
        for passed in results[self.new_student :]:
            share = (accepted + refused) / 2
            accepted, refused = (share, refused) if passed else (accepted, share)
        round = self._round(pruner, progress, (accepted + refused) / 2 / accepted)
        if round in progress.refused:  # sizes come in steps, so a nearby share can give the same shape
            return None if progress.kept else Proposal(self._round(pruner, progress, 1), part=1, last=True)
        return Proposal(round, part=1 / left)

    def accepts(self, candidate: OnnxModel) -> bool:
        return self.constraint.accepts(candidate)


def share_for_speedup(speedup_at: Callable[[float], float], target: float, most: float = 1.0) -> float:
    """Return the largest share up to `most` that was measured to be fast enough, or else the smallest tried."""
    allowed = 1 / (target * SPEED_MARGIN)
    times = {most: 1 / speedup_at(most)}
    for _ in range(SPEED_TRIALS):
        fast_enough = max((share for share, time in times.items() if time <= allowed), default=None)
        if fast_enough is not None and (fast_enough == most or times[fast_enough] > allowed / SPEED_MARGIN):
            break
        if fast_enough is None and LEAST_SHARE in times:
            break
        share = _next_share(times, allowed / SPEED_MARGIN**0.5, fast_enough)
        times[share] = 1 / speedup_at(share)
    return max((share for share, time in times.items() if time <= allowed), default=min(times))


def _next_share(times: dict[float, float], target_time: float, fast_enough: float | None) -> float:
    """Estimate the share that takes `target_time`, since time is nearly linear in the share.

    Noise can tilt a line through near points, so the estimate stays between a fast and a slow share once both exist.
    """
    too_slow = min(share for share in times if share > (fast_enough or 0))
    if fast_enough is not None:
        return float(np.interp(target_time, [times[fast_enough], times[too_slow]], [fast_enough, too_slow]))
    largest = max(times)
    slope = (times[largest] - times[too_slow]) / (largest - too_slow) if len(times) > 1 else times[largest] / largest
    return max(LEAST_SHARE, too_slow - (times[too_slow] - target_time) / slope if slope > 0 else 0)
