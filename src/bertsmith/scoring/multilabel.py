"""Any number of classes for each text or pair. A target is their indices, filled up with -1."""

from collections.abc import Sequence

import numpy as np

from bertsmith.data.examples import Examples, Text
from bertsmith.data.labels import label_ids
from bertsmith.data.tokens import counting
from bertsmith.errors import InputError
from bertsmith.results import LabelsPrediction, Metrics
from bertsmith.scoring.task import Labelled, Task, f1, ratio

MOST_LABELS_IN_A_ROW = 1000


class Multilabel(Task):
    name = "multilabel"
    metric = "f1"

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        classes, counts = self.classes(examples), np.array(list(map(len, examples.labels or ())))
        if counts.max() > MOST_LABELS_IN_A_ROW:
            raise InputError(
                f"{examples.source}, {examples.places.of(int(counts.argmax()))}: {counts.max():,} labels, and the "
                f"limit for a row is {MOST_LABELS_IN_A_ROW:,}. Check --label and --separator."
            )
        ids = label_ids(classes, self.labels, examples.source)
        targets = np.full((len(counts), max(1, counts.max())), -1, np.int32)
        targets[np.repeat(np.arange(len(counts)), counts), counting(counts)] = [ids[name] for name in classes]
        targets.sort(1)
        targets[:, :-1][targets[:, :-1] == targets[:, 1:]] = -1  # two spellings of one class
        return targets, ()

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits > 0

    def predictions(self, logits: np.ndarray, data: Labelled, texts: Sequence[Text]) -> list[LabelsPrediction]:
        def answer(row: np.ndarray) -> LabelsPrediction:
            chosen = sorted(np.flatnonzero(self.decide(row)).tolist(), key=lambda index: -row[index])
            return LabelsPrediction([self.labels[index] for index in chosen], (1 / (1 + np.exp(-row[chosen]))).tolist())

        return list(map(answer, logits))

    def all_metrics(self, decisions: np.ndarray, data: Labelled) -> Metrics:
        right, found, wanted = tallies = self.tallies(decisions, data)
        return {
            "f1": float(f1(tallies.sum(1))),
            "precision": float(ratio(right.sum(), found.sum())),
            "recall": float(ratio(right.sum(), wanted.sum())),
            "accuracy": np.mean((right == found) & (right == wanted)),
        }

    def tallies(self, decisions: np.ndarray, data: Labelled) -> np.ndarray:
        known = (data.truth >= 0) & (data.truth < len(self.labels))
        right = np.take_along_axis(decisions, data.truth * known, 1) & known
        return np.stack([right.sum(1), decisions.sum(1), (data.truth >= 0).sum(1)])

    score = staticmethod(f1)
