"""One class for each text or pair. A target is the index of the class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bertsmith.data.examples import Examples, Text
from bertsmith.data.labels import label_ids
from bertsmith.report.findings import Choices, Confusion, Mistake
from bertsmith.results import Metrics, Prediction
from bertsmith.scoring.task import Labelled, OneOfMany, all_names, counts_by_name, f1, probabilities, ratio, worst


class Classification(OneOfMany):
    name = "classification"
    metric = "accuracy"

    @classmethod
    def classes_in(cls, label: str) -> Iterable[str]:
        return (label,)

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        labels = self.classes(examples)
        ids = label_ids(labels, self.labels, examples.source)
        return np.array([ids[label] for label in labels]), all_names(self.labels, ids)

    def predictions(self, logits: np.ndarray, data: Labelled, texts: Sequence[Text]) -> list[Prediction]:
        best = zip(self.decide(logits).tolist(), probabilities(logits).max(1).tolist(), strict=True)
        return [Prediction(self.labels[index], score) for index, score in best]

    def all_metrics(self, decisions: np.ndarray, data: Labelled) -> Metrics:
        """From counts per class: scikit-learn's confusion matrix grows with the square of their number."""
        classes, rows = max(len(self.labels), data.truth.max() + 1), float(len(decisions))
        chosen = (decisions[decisions == data.truth], decisions, data.truth)
        right, found, wanted = counts = np.stack([np.bincount(each, minlength=classes) for each in chosen], dtype=float)
        spread = np.sqrt((rows**2 - found @ found) * (rows**2 - wanted @ wanted))
        return {
            "accuracy": right.sum() / rows,
            "f1": f1(counts)[1] if len(self.labels) == 2 else f1(counts)[found + wanted > 0].mean(),
            "mcc": float(ratio(right.sum() * rows - found @ wanted, spread)),
        }

    def breakdown(self, condensed: np.ndarray, data: Labelled) -> Choices:
        found, wanted, names = self.decisions(condensed), data.truth, data.names
        right = found == wanted
        pairs = zip(wanted[~right].tolist(), found[~right].tolist(), strict=True)
        confusions = Counter(Confusion(names[one], names[other]) for one, other in pairs)
        return Choices(counts_by_name(names, found[right], found, wanted), confusions, condensed[:, 1], right)

    def mistakes(self, condensed: np.ndarray, data: Labelled, texts: Mapping[int, Text]) -> list[Mistake]:
        """Those of which the model was surest."""
        found, scores, names = self.decisions(condensed), condensed[:, 1], data.names
        return [
            Mistake(int(data.owners[at]), [names[data.truth[at]]], [names[found[at]]], float(scores[at]))
            for at in worst(scores * (found != data.truth))
        ]

    def tallies(self, decisions: np.ndarray, data: Labelled) -> np.ndarray:
        return np.stack([decisions == data.truth, np.ones(len(decisions))])

    @staticmethod
    def score(totals: np.ndarray) -> np.ndarray:
        return ratio(*totals)

    def expected_drop(self, before: np.ndarray, after: np.ndarray) -> float:
        """The accuracy lost if the original's probabilities are true: agreement, weighted by how sure it was.

        It is far less noisy than a count of new mistakes.
        """
        belief = probabilities(before)
        return float(np.mean(belief.max(1) - belief[np.arange(len(belief)), self.decide(after)]))
