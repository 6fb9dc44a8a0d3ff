"""How many rows a student must pass to the encoder, judged from a few hundred validation rows.

At any one threshold, two or three rows would decide. So the student's whole loss against the teacher is estimated from
all rows, and taken to fall off exponentially along the rows' order by doubt, at the rate that those same rows show.
Both estimates are raised by a part of their standard error: fewer rows then cost some speed, and not the student.

Where unlabelled texts are held out too, there are enough of them to add up the expected loss at each threshold.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.comparison import losses

# The shares of the rows that a cascade may defer.
SHARES = [step / 200 for step in (*range(8), *range(8, 40, 2), *range(40, 100, 4), *range(100, 200, 10))]
STANDARD_ERRORS = 0.7
# Before any evidence: where the two differ, the teacher is right three times in four, which is worth so many rows.
PRIOR_GAIN, PRIOR_ROWS = 0.5, 4
PRIOR_RANK = 0.12  # of one made-up difference, so that rows without any do not prove that there is none
DECAY_RATES = np.geomspace(0.01, 200, 400)
# Held-out sentences share documents, and so names, with the training rows, which a student learns by heart. In new
# documents, about this share of the sentences has a name that training lacks.
UNSEEN_SHARE = 1 / 3
MIN_UNSEEN = 50  # of fewer such sentences, one would decide


@dataclass(frozen=True)
class DropEstimate:
    total: float  # with no row deferred
    decay_rate: float

    @staticmethod
    def fit(lost: np.ndarray, ranks: np.ndarray) -> "DropEstimate":
        """`lost` is each example's part of the drop, and `ranks` its place by doubt, from 0 to 1."""
        mass = np.abs(lost)
        unit = float(lost @ lost / mass.sum()) if mass.any() else 1.0  # of one difference; in accuracy, a row
        gain = (lost.sum() + PRIOR_GAIN * PRIOR_ROWS * unit) / (mass.sum() + PRIOR_ROWS * unit)
        error = math.sqrt(lost @ lost + unit**2)
        total = (gain * (mass.sum() + unit) + STANDARD_ERRORS * error) / len(lost)

        mean_rank = (mass @ ranks + PRIOR_RANK * unit) / (mass.sum() + unit)
        mean_rank *= 1 + STANDARD_ERRORS / math.sqrt(mass.sum() / unit + 1)
        means = 1 / DECAY_RATES - 1 / np.expm1(DECAY_RATES)  # of exponential distributions that end at 1
        return DropEstimate(float(total), float(DECAY_RATES[np.abs(means - mean_rank).argmin()]))

    def at(self, share: float, encoder_drop: float) -> float:
        left = math.expm1(self.decay_rate * (1 - share)) / math.expm1(self.decay_rate)
        return left * self.total + (1 - left) * encoder_drop


def example_losses(task: Task, teacher: np.ndarray, other: np.ndarray, data: Dataset) -> list[np.ndarray]:
    """Split the drop from one model's logits to another's among the examples, for each score that it is held to.

    Without labels, every difference from the teacher counts as lost.
    """
    before, after = task.decide(teacher), task.decide(other)
    if data.targets is not None:
        return [losses(task, before, after, data, selection=selection) for selection in (False, True)]
    if not task.has_classes:
        return [np.square(before - after) / max(2 * before.var(), 1e-30)]  # which adds up to 1 less their correlation
    return [np.array([float(differs.any()) for differs in data.by_example(before != after)])]


def has_unseen_entities(validation: Dataset, training: Dataset) -> np.ndarray:
    """Mark the examples in which a word of an entity is not in the training text. Only a tagger's data has any."""
    if validation.tokens.word_starts is None or validation.targets is None:
        return np.zeros(0, bool)
    seen, (tags, counts) = set(_words(training.tokens)), np.unique(validation.truth, return_counts=True)
    unseen = np.array([word not in seen for word in _words(validation.tokens)], bool)
    return np.array(
        [each.any() for each in validation.by_example(unseen & (validation.truth != tags[counts.argmax()]))]
    )


def _words(tokens: Tokens) -> Iterator[bytes]:
    """Yield the ids of each word. A row's last token closes it, and is part of no word."""
    assert tokens.word_starts is not None
    starts = np.flatnonzero(tokens.word_starts)
    ends = np.minimum(
        np.append(starts[1:], len(tokens.ids)), np.repeat(tokens.starts + tokens.lengths - 1, tokens.answers)
    )
    return (tokens.ids[start : max(start + 1, end)].tobytes() for start, end in zip(starts, ends, strict=True))


@dataclass(frozen=True)
class ExpectedLosses:
    """What a student is expected to lose on each of some unlabelled rows, by the teacher's calibrated scores.

    That errs on the safe side: a student differs more often where the teacher is wrong than those scores can know.
    """

    lost: np.ndarray
    doubts: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Deferral:
    """A student's answers and doubts on the validation rows."""

    task: Task
    data: Dataset
    teacher_logits: np.ndarray
    logits: np.ndarray
    doubts: np.ndarray  # [rows]
    unseen: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the examples of `has_unseen_entities`
    unlabelled: ExpectedLosses | None = None  # if given, these rows decide, and not the validation rows

    def threshold(self, share: float) -> float:
        """Return a doubt above which at least that share of the rows lies.

        It is in a gap between two rows' doubts. At that of a row or its copies, rounding would choose their answer.
        """
        if not share:
            return math.inf
        doubts = (self.unlabelled or self).doubts
        least = float(doubts.min())
        ordered = np.append(np.sort(doubts)[::-1].astype(float), least - 1 - abs(least))
        gaps = np.flatnonzero(~np.isclose(ordered[:-1], ordered[1:], rtol=1e-4, atol=1e-6))
        last = gaps[min(len(gaps) - 1, int(np.searchsorted(gaps + 1, share * len(doubts) - 1e-9)))]
        return float(ordered[last : last + 2].mean())

    def deferred_rows(self, share: float) -> np.ndarray:
        return np.flatnonzero(self.doubts > self.threshold(share))

    def token_share(self, share: float) -> float:
        """Return the share of the tokens that the encoder reads, which its time follows."""
        lengths, doubts = (self.unlabelled or self.data.tokens).lengths, (self.unlabelled or self).doubts
        return float(lengths[doubts > self.threshold(share)].sum() / lengths.sum())

    def cascade_logits(self, share: float, encoder_logits: np.ndarray) -> np.ndarray:
        logits, answers = self.logits.copy(), self.data.tokens.answer_indices(self.deferred_rows(share))
        logits[answers] = encoder_logits[answers]
        return logits

    def estimated_drop(self, share: float, encoder_drop: float) -> float:
        if rows := self.unlabelled:
            kept, total = float(rows.lost @ (rows.doubts <= self.threshold(share))), float(rows.lost.sum())
            # An encoder loses on the same doubtful rows as the student does.
            return kept / len(rows.lost) + (1 - kept / total if total else share) * encoder_drop
        return max(each.at(share, encoder_drop) for each in self._estimates)

    @cached_property
    def _estimates(self) -> list[DropEstimate]:
        doubts = np.maximum.reduceat(self.doubts, np.flatnonzero(np.diff(self.data.example_ids, prepend=-1)))
        ranks = (np.argsort(-doubts, kind="stable").argsort() + 0.5) / len(doubts)
        lost = example_losses(self.task, self.teacher_logits, self.logits, self.data)
        estimates = [DropEstimate.fit(each, ranks) for each in lost]
        if len(self.unseen) >= MIN_UNSEEN:
            estimates.append(DropEstimate.fit(UNSEEN_SHARE * lost[0][self.unseen], ranks[self.unseen]))
        return estimates
