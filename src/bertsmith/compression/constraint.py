"""Decide whether a candidate stays within --max-drop, erring on the safe side."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bertsmith.compression.benchmark import OnnxModel
from bertsmith.data.examples import Examples, Text
from bertsmith.data.splits import rare_classes
from bertsmith.data.tokens import Tokens
from bertsmith.inference.predictor import run
from bertsmith.options import CompressOptions
from bertsmith.registry import TASKS, LabelKind
from bertsmith.retrieval.splits import LEAST_JUDGED
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.comparison import losses

log = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0  # points
RARE_TOLERANCE = 3  # times --max-drop: the recall of a few rows moves in larger steps
EXCERPTS = 400
EXCERPT_SHARE = 0.6  # of a row's words


def max_drop(options: CompressOptions) -> float:
    """Return --max-drop as a fraction."""
    return (DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop) / 100


def warn_of_few_rows(options: CompressOptions, rows: int, unit: str = "rows") -> None:
    if rows * max_drop(options) < 3:  # the rule of three: n rows without a loss leave room for 3 / n
        points = 100 * max_drop(options)
        log.warning(
            f"{rows:,} evaluation {unit} are too few to show a drop of {points:g} point{'s' * (points != 1)}. "
            "Read the interval below the result, or give a larger --eval."
        )


@dataclass(frozen=True)
class AccuracyConstraint:
    """A limit on what a candidate may lose against the original, in its score and in rare classes' recall."""

    task: Task
    before: OnnxModel
    evaluation: Dataset
    unlabelled: Tokens | None  # more rows that no candidate was fitted to, where there are any
    max_drop: float
    # Excerpts of the rare classes' rows, as the original reads them and as a candidate does.
    rare: tuple[Dataset, Dataset] | None

    def accepts(self, candidate: OnnxModel) -> bool:
        """Tell whether the drop plus one standard error, and every other estimate of it, is within the limit."""
        task = self.task
        decisions = task.decide(self.before.logits), task.decide(candidate.logits)
        labelled, drops = self.evaluation.targets is not None, []
        if labelled or not task.unlabelled_losses:
            drops += [losses(task, *decisions, self.evaluation, selection=selection) for selection in (False, True)]
        if task.unlabelled_losses and not (labelled and len(self.evaluation.example_ends) >= LEAST_JUDGED):
            drops.append(task.unlabelled_losses(*decisions, self.evaluation))
        # Of several noisy trials, the search would keep a lucky one: each must pass by its standard error.
        measured, error = max(((each.mean(), each.std() / np.sqrt(len(each))) for each in drops), key=sum)
        worst, message = measured + error, f"It loses {100 * measured:.2f} ± {100 * error:.2f} points"
        if task.expected_losses:
            expected = task.expected_losses(self._original_logits, self._all_logits(candidate)).mean()
            worst, message = max(worst, expected), f"{message}, and {100 * expected:.2f} by agreement"
        accepted = bool(worst <= self.max_drop)
        if self.rare:
            lost_recall = self._original_rare_recall - _recall(task, candidate, self.rare[1])
            accepted &= lost_recall <= RARE_TOLERANCE * self.max_drop
            message += f", and {100 * lost_recall:.1f} of the rare classes' recall"
        log.info(f"{message}: {'within the limit' if accepted else 'too much'}")
        return accepted

    @cached_property
    def _original_rare_recall(self) -> float:
        assert self.rare
        return _recall(self.task, self.before, self.rare[0])

    @cached_property
    def _original_logits(self) -> np.ndarray:
        return self._all_logits(self.before)

    def _all_logits(self, export: OnnxModel) -> np.ndarray:
        extra = [] if self.unlabelled is None else [run(export.session, self.unlabelled)]
        return np.concatenate([export.logits, *extra])


def _recall(task: Task, export: OnnxModel, rare: Dataset) -> float:
    return float(np.mean(run(export.session, rare.tokens, task.decide) == rare.truth))


def rare_excerpts(data: Examples, seed: int) -> Examples | None:
    """Make more rows of a classifier's rare classes: excerpts of those that there are, half of them among other words.

    A few validation rows cannot show that a rare class is being lost. Excerpts lie nearer to the decision boundary,
    as new rows do, so they show it early.
    """
    if TASKS[data.task] is not LabelKind.CLASS or not data.labels:
        return None
    rare = rare_classes(Counter(data.labels))
    if not (rows := [row for row, label in enumerate(data.labels) if label in rare]):
        return None
    rng = np.random.default_rng(seed)
    rows = np.resize(rng.permutation(rows), EXCERPTS).tolist()

    def excerpt(text: str) -> str:
        return " ".join(word for word in text.split() if rng.random() < EXCERPT_SHARE) or text

    def edit(row: int) -> Text:
        other = data.texts[rng.integers(len(data.texts))] if rng.random() < 0.5 else [""] * len(data.texts[row])
        return tuple(
            f"{excerpt(own)} {excerpt(more)}".strip() for own, more in zip(data.texts[row], other, strict=True)
        )

    texts = list(map(edit, rows))
    return replace(data, texts=texts, labels=[data.labels[row] for row in rows])
