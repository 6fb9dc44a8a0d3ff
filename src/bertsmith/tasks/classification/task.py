"""One class for each text or pair. A target is the index of the class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bertsmith.data.examples import Examples, Text
from bertsmith.data.schema.labels import label_ids
from bertsmith.data.splits import class_weights
from bertsmith.report.scores.findings import Choices, Confusion, Mistake
from bertsmith.results import Metrics, Prediction, TopPrediction
from bertsmith.tasks.base import (
    Dataset,
    OneOfMany,
    ScoredAnswers,
    all_names,
    counts_by_name,
    f1,
    probabilities,
    ratio,
    top_labels,
    top_probability,
    worst,
)

POSITIVE_NAMES = {"1", "1.0", "+1", "true", "yes", "label_1"}
BIASES = np.arange(0, 8, 0.125)
TEMPERATURE = 0.4


class Classification(OneOfMany):
    name = "classification"
    problem_type = "single_label_classification"
    metric = "accuracy"
    can_abstain = True

    @classmethod
    def classes_in(cls, label: str) -> Iterable[str]:
        return (label,)

    @classmethod
    def classes(cls, examples: Examples) -> list[str]:
        return list(examples.labels or ())

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        labels = self.classes(examples)
        ids = label_ids(labels, self.labels, examples.source)
        return np.fromiter(map(ids.__getitem__, labels), np.int64, len(labels)), all_names(self.labels, ids)

    def positive_class(self, data: Dataset) -> str | None:
        """Of two classes, name the one called 1, true or yes, or else the rarer."""
        if len(self.labels) != 2 or self.positive_label in self.labels:
            return self.positive_label if len(self.labels) == 2 else None
        named = [label for label in self.labels if label.casefold() in POSITIVE_NAMES]
        if len(named) == 1 and set(self.labels) != {"1", "2"}:  # those count classes, and say nothing of them
            return named[0]
        first, second = np.bincount(data.truth, minlength=2)[:2]
        return self.labels[int(second <= first)]

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> list[Prediction]:
        labels = map(self.labels.__getitem__, self.decide(logits).tolist())
        scores = top_probability(logits)
        return list(map(Prediction, labels, scores.tolist(), self._abstains(scores).tolist()))

    def _abstains(self, scores: np.ndarray) -> np.ndarray:
        return scores < (self.abstention.min_score if self.abstention else 0)

    def with_top(self, answers: Sequence[Prediction], logits: np.ndarray, k: int) -> list[TopPrediction]:
        tops = top_labels(self.labels, logits, probabilities(logits), k)
        return [TopPrediction(a.label, a.score, a.abstain, top=top) for a, top in zip(answers, tops, strict=True)]

    def scored_answers(self, logits: np.ndarray, data: Dataset) -> ScoredAnswers:
        rows, classes = np.arange(len(logits)), self.decide(logits)
        right = None if data.targets is None else classes == data.truth
        return ScoredAnswers(lambda each: probabilities(each)[rows, classes], right)

    def prediction_metrics(self, predictions: np.ndarray, data: Dataset) -> Metrics:
        """With a threshold, add the share of the rows that are answered, and the share of those that are right."""
        metrics = super().prediction_metrics(predictions, data)
        if not self.abstention:
            return metrics
        answered, right = ~self._abstains(predictions[:, 1]), self.decisions(predictions) == data.truth
        precision = ratio(right[answered].sum(), answered.sum())
        return metrics | {"coverage": float(answered.mean()), "precision": float(precision)}

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        """Compute the metrics from counts per class: scikit-learn's confusion matrix is quadratic in the classes."""
        classes, rows = max(len(self.labels), data.truth.max() + 1), float(len(decisions))
        chosen = (decisions[decisions == data.truth], decisions, data.truth)
        correct, predicted, target = counts = np.stack(
            [np.bincount(each, minlength=classes) for each in chosen], dtype=float
        )
        denominator = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - target @ target))
        positive, by_class = self.positive_class(data), f1(counts)
        return {
            "accuracy": correct.sum() / rows,
            "f1": by_class[predicted + target > 0].mean()
            if positive is None
            else by_class[self.labels.index(positive)],
            "mcc": float(ratio(correct.sum() * rows - predicted @ target, denominator)),
        }

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Choices:
        predicted, target, names = self.decisions(predictions), data.truth, data.names
        correct = predicted == target
        pairs = zip(target[~correct].tolist(), predicted[~correct].tolist(), strict=True)
        confusions = Counter(Confusion(names[one], names[other]) for one, other in pairs)
        return Choices(
            counts_by_name(names, predicted[correct], predicted, target), confusions, predictions[:, 1], correct
        )

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        """Return the mistakes of which the model was surest."""
        predicted, scores, names = self.decisions(predictions), predictions[:, 1], data.names
        return [
            Mistake(int(data.example_ids[at]), [names[data.truth[at]]], [names[predicted[at]]], float(scores[at]))
            for at in worst(scores * (predicted != data.truth))
        ]

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        return np.stack([decisions == data.truth, np.ones(len(decisions))])

    @staticmethod
    def score(totals: np.ndarray) -> np.ndarray:
        return ratio(*totals)

    def selection_tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        """Weigh rare classes up, or a model that never names them would seem nearly perfect."""
        return np.asarray(self.tallies(decisions, data) * _row_weights(data.truth))

    def constant_score(self, data: Dataset) -> float:
        shares = np.bincount(data.truth, _row_weights(data.truth))
        return float(shares.max() / shares.sum())

    @property
    def has_threshold(self) -> bool:
        return 0 < len(self.rare_labels) < len(self.labels)

    def tune_bias(self, logits: np.ndarray, data: Dataset) -> np.ndarray:
        """Raise the logits of all rare classes by the one amount that scores best.

        A model learns a class's few rows by heart, and gives new rows of that class a logit that is higher than other
        rows get, but still too low to win.
        """
        rare = np.isin(self.labels, self.rare_labels)
        if not self.has_threshold:
            return super().tune_bias(logits, data)
        if_rare, if_common = (np.where(side, logits, -np.inf) for side in (rare, ~rare))
        gains = _row_weights(data.truth) * np.subtract(
            if_rare.argmax(1) == data.truth, if_common.argmax(1) == data.truth, dtype=float
        )
        margins = if_rare.max(1) - if_common.max(1)
        # A soft decision puts the boundary in the middle of a gap between the classes, and not at a row.
        scores = [gains @ np.tanh((margins + bias) / TEMPERATURE) for bias in BIASES]
        return np.asarray(rare * BIASES[np.argmax(scores)], np.float32)

    def expected_losses(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Estimate the accuracy that each row loses, taking the original's probabilities as true.

        Their mean is far less noisy than a count of new mistakes.
        """
        original = probabilities(before)
        drops = original.max(1) - original[np.arange(len(original)), self.decide(after)]
        weights = _row_weights(self.decide(before))
        return np.asarray(drops * weights / weights.mean())


def _row_weights(classes: np.ndarray) -> np.ndarray:
    return np.asarray(class_weights(np.bincount(classes))[classes])


TASK = Classification
