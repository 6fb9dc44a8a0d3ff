"""Chooses the score below which a classifier abstains."""

import logging
from statistics import NormalDist

import numpy as np

from bertsmith.finetuning.datasets import Datasets
from bertsmith.inference.predictor import Runnable, run
from bertsmith.report.confidence import CONFIDENCE, missed_precision
from bertsmith.results import Abstention

log = logging.getLogger(__name__)

MARGIN = 1e-4  # under the lowest score, so that rounding does not decide its row
EVEN_ODDS = 0.5


def fit_abstention(
    datasets: Datasets, network: Runnable, predictions: np.ndarray | None, min_precision: float | None
) -> Abstention | None:
    """Choose the threshold, if one is asked for or the model that the run started from had one.

    `predictions` are the network's on the validation rows, or None if those have no labels or were trained on.
    """
    task, out_of_scope, earlier = datasets.task, datasets.out_of_scope, datasets.task.abstention
    if not (min_precision or out_of_scope or earlier):
        return None
    min_precision = min_precision or (earlier.min_precision if earlier else None)
    if predictions is None:  # a calibrated score is then the only evidence
        same_aim = earlier and earlier.min_precision == min_precision
        min_score = earlier.min_score if earlier and same_aim else min_precision or EVEN_ODDS
        abstention = Abstention(min_score=min_score, min_precision=min_precision, shown=not min_precision)
    else:
        scores, right = predictions[:, 1], task.decisions(predictions) == datasets.validation.truth
        if out_of_scope and len(out_of_scope.held_out):
            scores = np.append(scores, run(network, out_of_scope.held_out, task.condense)[:, 1])
        least = 0.0
        if earlier and earlier.out_of_scope_rows and not out_of_scope:
            log.warning("The threshold was chosen with --out-of-scope, so it is not lowered. Give that file again.")
            least = earlier.min_score
        abstention = choose_threshold(scores, right, min_precision, least)
    if not abstention.shown:
        log.warning(missed_precision(abstention))
    return abstention


def choose_threshold(
    scores: np.ndarray, right: np.ndarray, min_precision: float | None, least: float = 0
) -> Abstention:
    """Take the lowest threshold, from `least`, at which the precision's lower confidence bound is `min_precision`.

    If there is none, take the one with the highest bound. Without `min_precision`, right answers outnumber wrong ones
    by as many as they can. Scores past the end of `right` are of rows that are out of scope, whose answers are wrong.
    """
    order, out_of_scope = np.argsort(-scores, kind="stable"), len(scores) - len(right)
    scores, right = scores[order].astype(float), np.pad(right, (0, out_of_scope))[order]
    below = np.append(scores[1:], scores[-1] - 2 * MARGIN)
    answered = np.flatnonzero(scores > below) + 1  # [thresholds]; equal scores stay together
    answered = answered[: max(1, np.count_nonzero(scores[answered - 1] >= least))]
    correct = right.cumsum()[answered - 1]
    bounds = lower_bound(correct, answered)
    if min_precision:
        at = int(np.flatnonzero(bounds >= min(min_precision, bounds.max()))[-1])
    else:
        at = int(np.argmax(2 * correct - answered))
    return Abstention(
        min_score=max(least, float(scores[answered[at] - 1] + below[answered[at] - 1]) / 2),
        min_precision=min_precision,
        shown=bool(bounds[at] >= (min_precision or 0)),
        precision_bound=float(bounds[at]),
        rows=len(scores) - out_of_scope,
        out_of_scope_rows=out_of_scope,
    )


def lower_bound(correct: np.ndarray, answered: np.ndarray) -> np.ndarray:
    """Compute Wilson's one-sided lower bound of a share, with the continuity correction that few mistakes need."""
    z, share = NormalDist().inv_cdf(CONFIDENCE), np.maximum(correct - 0.5, 0) / answered
    spread = z * np.sqrt(share * (1 - share) / answered + (z / answered / 2) ** 2)
    return np.maximum(0, (share + z**2 / answered / 2 - spread) / (1 + z**2 / answered))
