"""Any number of classes for each text or pair. A target is their indices, padded with -1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise, product, starmap

import numpy as np

from bertsmith.data.examples import Examples, Text
from bertsmith.data.schema.labels import label_ids
from bertsmith.data.tokens import concat_aranges
from bertsmith.errors import InputError
from bertsmith.report.scores.findings import Choices, Confusion, Mistake
from bertsmith.results import LabelsPrediction, Metrics, TopLabelsPrediction
from bertsmith.tasks.base import Dataset, ScoredAnswers, Task, all_names, counts_by_name, f1, ratio, top_labels, worst

MAX_LABELS_PER_ROW = 1000
MAX_CONFUSIONS_PER_ROW = 100  # a row with more tells of no particular confusion
CALIBRATED_LABELS = 3  # for each row, or for each label that is given
BIASES = np.arange(-3, 8.01, 0.25)  # thresholds from 95% down to 0.03%


class Multilabel(Task):
    name = "multilabel"
    problem_type = "multi_label_classification"
    single_output = None
    metric = "f1"
    has_label_threshold = True

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        classes, counts = self.classes(examples), np.array(list(map(len, examples.labels or ())))
        if counts.max() > MAX_LABELS_PER_ROW:
            raise InputError(
                f"{examples.place(int(counts.argmax()))}: {counts.max():,} labels, and the "
                f"limit for a row is {MAX_LABELS_PER_ROW:,}. Check --label and --separator."
            )
        ids = label_ids(classes, self.labels, examples.source)
        targets = np.full((len(counts), max(1, counts.max())), -1, np.int32)
        targets[np.repeat(np.arange(len(counts)), counts), concat_aranges(counts)] = [ids[name] for name in classes]
        targets.sort(1)
        targets[:, :-1][targets[:, :-1] == targets[:, 1:]] = -1  # two spellings of one class
        return targets, all_names(self.labels, ids)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> list[LabelsPrediction]:
        rows, classes = self.decide(logits).nonzero()
        classes = classes[np.lexsort((-logits[rows, classes], rows))]  # within each row, the likeliest first
        labels = [self.labels[index] for index in classes.tolist()]
        scores = self._scores(logits[rows, classes]).tolist()
        bounds = rows.searchsorted(np.arange(len(logits) + 1)).tolist()
        return [LabelsPrediction(labels[start:end], scores[start:end]) for start, end in pairwise(bounds)]

    def with_top(self, answers: Sequence[LabelsPrediction], logits: np.ndarray, k: int) -> list[TopLabelsPrediction]:
        tops = top_labels(self.labels, logits, self._scores(logits), k)
        return [TopLabelsPrediction(each.labels, each.scores, top) for each, top in zip(answers, tops, strict=True)]

    def scored_answers(self, logits: np.ndarray, data: Dataset) -> ScoredAnswers:
        """Return the likeliest labels of all rows. The others are many more, and would outweigh them."""
        count = CALIBRATED_LABELS * max(len(logits), int(self.decide(logits).sum()))
        chosen = logits >= np.quantile(logits, max(0, 1 - count / logits.size))
        right = None if data.targets is None else self._multi_hot(logits, data)[1][:, : len(self.labels)][chosen]
        return ScoredAnswers(lambda each: self._scores(each[chosen]), right)

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # far below 0, the score is rightly 0
            return 1 / (1 + np.exp(-logits - self.score_offset))

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        correct, predicted, target = tallies = self.tallies(decisions, data)
        return {
            "f1": float(f1(tallies.sum(1))),
            "precision": float(ratio(correct.sum(), predicted.sum())),
            "recall": float(ratio(correct.sum(), target.sum())),
            "accuracy": np.mean((correct == predicted) & (correct == target)),
        }

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Choices:
        """Count by class. Each label that a row misses counts as confused with each that it has too many."""
        predicted, target = self._multi_hot(predictions, data)
        confusions: Counter[Confusion] = Counter()
        for row in np.flatnonzero((predicted & ~target).any(1)):
            missed, extra = (
                _class_names(target[row] & ~predicted[row], data),
                _class_names(predicted[row] & ~target[row], data),
            )
            if len(missed) * len(extra) <= MAX_CONFUSIONS_PER_ROW:
                confusions.update(starmap(Confusion, product(missed, extra)))
        classes = counts_by_name(data.names, *(each.nonzero()[1] for each in (predicted & target, predicted, target)))
        return Choices(classes, confusions, self._scores(predictions[self.decide(predictions)]), target[predicted])

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        """Rank rows by how far, in total, the logits of their wrong labels are on the wrong side."""
        predicted, target = self._multi_hot(predictions, data)
        wrong = predicted != target
        badness = wrong.any(1) + np.abs(predictions).sum(1, where=wrong[:, : len(self.labels)])
        return [
            Mistake(int(data.example_ids[at]), _class_names(target[at], data), _class_names(predicted[at], data))
            for at in worst(badness)
        ]

    def _multi_hot(self, logits: np.ndarray, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted labels and the targets, both as booleans [rows, names]."""
        predicted, target = np.zeros((2, len(logits), len(data.names)), bool)
        predicted[:, : len(self.labels)] = self.decide(logits)
        target[(data.truth >= 0).nonzero()[0], data.truth[data.truth >= 0]] = True
        return predicted, target

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        known = (data.truth >= 0) & (data.truth < len(self.labels))
        correct = np.take_along_axis(decisions, data.truth * known, 1) & known
        return np.stack([correct.sum(1), decisions.sum(1), (data.truth >= 0).sum(1)])

    score = staticmethod(f1)

    def constant_score(self, data: Dataset) -> float:
        """Return the f1 of giving every row the commonest labels, as many as is best."""
        counts = np.sort(np.bincount(data.truth[data.truth >= 0], minlength=1))[::-1]
        predicted = len(data.truth) * np.arange(1, len(counts) + 1)
        return float((2 * counts.cumsum() / (predicted + counts.sum())).max())

    @property
    def has_threshold(self) -> bool:
        return True

    def tune_bias(self, logits: np.ndarray, data: Dataset) -> np.ndarray:
        """Find the one threshold for all labels that gives the best f1. A threshold for each would overfit."""
        scores = np.array([f1(self.tallies(logits > -bias, data).sum(1)) for bias in BIASES])
        # With its neighbours, a threshold wins by more than the luck of one row. Of equals, the nearest to 50% does.
        smoothed = np.convolve(np.pad(scores, 2, "edge"), [1, 2, 3, 2, 1], "valid")
        return np.full(logits.shape[1], BIASES[np.argmax(smoothed - 1e-9 * np.abs(BIASES))], np.float32)


def _class_names(chosen: np.ndarray, data: Dataset) -> list[str]:
    return [data.names[index] for index in np.flatnonzero(chosen).tolist()]


TASK = Multilabel
