"""Finding how much to prune for a target. A candidate is named by the share of the units' cost that it keeps."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from bertsmith.compression.calibration import calibration_batches
from bertsmith.compression.importance import unit_scores
from bertsmith.compression.pruning import refit, sliced
from bertsmith.compression.selection import select, unit_costs
from bertsmith.compression.timing import throughputs
from bertsmith.data.tokens import Tokens
from bertsmith.model.classifier import Classifier
from bertsmith.model.onnx_graph import build_graph
from bertsmith.options import TaskName
from bertsmith.runtime.predictor import Network, run
from bertsmith.runtime.session import Session
from bertsmith.scoring.comparison import losses
from bertsmith.scoring.task import Labelled, Task

log = logging.getLogger(__name__)

LEAST_SHARE = 0.02
SPEED_MARGIN = 1.04  # two timings of one file differ by a few percent
SPEED_TRIALS = 6
DROP_TRIALS = 5


class Pruner:
    def __init__(self, original: Classifier, task: TaskName, calibration: Tokens, seed: int) -> None:
        self._original, self._task, self._seed = original, task, seed
        self._batches = calibration_batches(calibration, original.device)
        self._costs = unit_costs(original.encoder, calibration.lengths)

    @cached_property
    def _scores(self) -> list[Tensor]:
        log.info(f"Scoring heads and neurons on {sum(len(batch.ids) for batch in self._batches):,} tokens")
        return unit_scores(self._original, self._task, self._batches, self._seed)

    def shaped(self, share: float) -> Classifier:
        """As fast as `fitted`, and much quicker to make."""
        if share == 1:
            return self._original
        return sliced(self._original, select(self._original.encoder, self._scores, self._costs, share))

    def fitted(self, share: float) -> Classifier:
        network = self.shaped(share)
        if share < 1:
            refit(network, self._original, self._batches)
        return network


def share_for_speedup(pruner: Pruner, baseline: Network, texts: Tokens, target: float, most: float = 1.0) -> float:
    """The largest share up to `most` that was measured to be fast enough, or else the least that is ever kept."""

    def relative_time(share: float) -> float:
        before, after = throughputs([baseline, _int8(pruner.shaped(share))], texts)
        log.info(f"Keeping {share:.0%}, in int8: {after / before:.2f} times as fast")
        return before / after

    allowed = 1 / (target * SPEED_MARGIN)
    times = {most: relative_time(most)}
    for _ in range(SPEED_TRIALS):
        fast_enough = max((share for share, time in times.items() if time <= allowed), default=None)
        if fast_enough is not None and (fast_enough == most or times[fast_enough] > allowed / SPEED_MARGIN):
            break
        if fast_enough is None and LEAST_SHARE in times:
            break
        share = _next_share(times, allowed / SPEED_MARGIN**0.5, fast_enough)
        times[share] = relative_time(share)
    return max((share for share, time in times.items() if time <= allowed), default=min(times))


def _next_share(times: dict[float, float], aim: float, fast_enough: float | None) -> float:
    """Time is nearly linear in the share. Noise can tilt a line through near points, so the bracket bounds it."""
    too_slow = min(share for share in times if share > (fast_enough or 0))
    if fast_enough is not None:
        return float(np.interp(aim, [times[fast_enough], times[too_slow]], [fast_enough, too_slow]))
    widest = max(times)
    slope = (times[widest] - times[too_slow]) / (widest - too_slow) if len(times) > 1 else times[widest] / widest
    return max(LEAST_SHARE, too_slow - (times[too_slow] - aim) / slope if slope > 0 else 0)


@dataclass(frozen=True)
class DropJudge:
    """Holds a candidate to a largest drop in the task's metric, erring on the safe side."""

    task: Task
    baseline: Network
    evaluation: Labelled
    unlabelled: Tokens  # not used for calibration
    largest: float

    @cached_property
    def _before(self) -> list[np.ndarray]:
        return self._logits(self.baseline)

    def _logits(self, network: Network) -> list[np.ndarray]:
        extra = [self.unlabelled] if self.task.expected_drop else []
        return [run(network, tokens) for tokens in (self.evaluation.tokens, *extra)]

    def accepts(self, candidate: Network, name: str) -> bool:
        task, after = self.task, self._logits(candidate)
        lost = losses(task, task.decide(self._before[0]), task.decide(after[0]), self.evaluation)
        # Of several noisy trials, the search would keep a lucky one: each must pass by its standard error.
        measured, error = lost.mean(), lost.std() / np.sqrt(len(lost))
        worst, report = measured + error, f"{name}: loses {100 * measured:.2f} ± {100 * error:.2f} points"
        if task.expected_drop:
            expected = task.expected_drop(np.concatenate(self._before), np.concatenate(after))
            worst, report = max(worst, expected), f"{report}, and {100 * expected:.2f} by agreement"
        log.info(f"{report}: {'within the limit' if worst <= self.largest else 'too much'}")
        return bool(worst <= self.largest)


def smallest_accepted(pruner: Pruner, accepts: Callable[[Network, str], bool]) -> Classifier | None:
    """Bisects the share. None if no int8 model is good enough, not even an unpruned one."""
    best, accepted, refused = None, 1.0, 0.0
    for _ in range(DROP_TRIALS):
        share = (accepted + refused) / 2
        network = pruner.fitted(share)
        if accepts(_int8(network), f"Keeping {share:.0%}, in int8"):
            best, accepted = network, share
        else:
            refused = share
    if best is None and accepts(_int8(pruner.fitted(1)), "Keeping 100%, in int8"):
        return pruner.fitted(1)
    return best


def _int8(network: Classifier) -> Session:
    return Session(build_graph(network, int8=True))
