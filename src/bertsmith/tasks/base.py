"""The interface of a task: from examples to targets, and from logits to predictions and metrics."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.batching import Shuffle
from bertsmith.data.cuts import random_cuts
from bertsmith.data.examples import Examples, Text
from bertsmith.data.schema.labels import class_names, fits, matches
from bertsmith.data.segmentation import Segmentation
from bertsmith.data.tokens import Tokens, locate_rows, report_cut, tokenize_counting_cuts
from bertsmith.registry import TaskName
from bertsmith.report.scores.breakdown import calibration_error
from bertsmith.report.scores.findings import MAX_MISTAKES, Choices, Counts, Mistake, Ranks, Values
from bertsmith.report.wording import Wording
from bertsmith.results import Abstention, Answer, LabelScore, Metrics

NO_CLASS = -1  # the target of a text that is out of scope


@dataclass(frozen=True)
class Dataset:
    """Examples as a network reads them. An example is one row with one answer, or in tagging and ranking several."""

    tokens: Tokens
    example_ids: np.ndarray  # [rows]: the example that each belongs to
    targets: np.ndarray | None  # [answers, ...]; None without labels
    names: Sequence[str] = ()  # what the targets index: the model's classes or tags, then those that it lacks
    truncated: int = 0  # how many rows the tokenizer cut, before any were taken

    def take(self, rows: np.ndarray) -> "Dataset":
        targets = None if self.targets is None else self.targets[self.tokens.answer_indices(rows)]
        return replace(self, tokens=self.tokens.take(rows), example_ids=self.example_ids[rows], targets=targets)

    @property
    def truth(self) -> np.ndarray:
        assert self.targets is not None
        return self.targets

    @cached_property
    def example_ends(self) -> np.ndarray:
        """The index after each example's last answer [examples]."""
        return np.cumsum(self.tokens.answers)[np.diff(self.example_ids, append=-1) != 0]

    def by_example(self, answers: np.ndarray) -> list[np.ndarray]:
        """Split an array [answers, ...] into one for each example."""
        return np.split(answers, self.example_ends[:-1])


class ScoredAnswers(NamedTuple):
    """Answers whose scores are to be calibrated."""

    scores: Callable[[np.ndarray], np.ndarray]  # their probabilities under any logits for the same rows
    right: np.ndarray | None  # None without labels


@dataclass(frozen=True)
class Task(ABC):
    """A kind of prediction. An instance belongs to a model; the class methods look at a file before there is one."""

    name: ClassVar[TaskName]
    architecture: ClassVar[str] = "ForSequenceClassification"  # how the name of transformers' model class ends
    problem_type: ClassVar[str | None] = None  # in transformers' config.json
    single_output: ClassVar[bool | None] = False  # whether the head has exactly one output; None if it may or may not
    metric: ClassVar[str]  # the one that `score` gives, and in which a drop is measured
    per_token: ClassVar[bool] = False
    listwise: ClassVar[bool] = False  # an example's rows are compared with each other
    has_classes: ClassVar[bool] = True  # its outputs have names, where a regressor has one number
    label_weight: ClassVar[float] = 0.0  # of the labels' loss in distillation, where no recipe sets it
    can_abstain: ClassVar[bool] = False
    has_label_threshold: ClassVar[bool] = False  # each label is given or not, whatever the others' scores
    counts_answers: ClassVar[bool] = True  # its score moves in steps of one right answer
    # Each row's part of an estimate of the drop from two models' logits alone, where the task has one.
    expected_losses: ClassVar[Callable[..., np.ndarray] | None] = None
    # Each example's part of such an estimate, from two models' decisions, where --max-drop can do without labels.
    unlabelled_losses: ClassVar[Callable[..., np.ndarray] | None] = None
    # Adds the k likeliest labels to predictions, given their logits, where a row has a score for each label.
    with_top: ClassVar[Callable[..., Sequence[Answer]] | None] = None

    labels: Sequence[str]  # the model's outputs
    by_character: bool = False
    split_text: bool = False
    first_metrics: Sequence[str] = ()  # a layout's
    positive_label: str | None = None  # of two classes, as the training rows decided it
    rare_labels: Sequence[str] = ()  # among the training rows
    segmentation: Segmentation | None = None  # a tagger's; with None, a text is read whole
    abstention: Abstention | None = None
    label_threshold: float = 0.5  # the score that a logit of 0 stands for

    @classmethod
    def classes_in(cls, label: Any) -> Iterable[str]:
        """Return the classes that one example's label names."""
        return label

    @classmethod
    def classes(cls, examples: Examples) -> list[str]:
        """Return the classes of all examples, with repeats."""
        return [name for label in examples.labels or () for name in cls.classes_in(label)]

    @classmethod
    def new_labels(cls, examples: Examples) -> list[str]:
        """Name the outputs of a new head, and refuse labels that cannot be trained on."""
        return class_names(cls.classes(examples), where(examples), order=examples.class_order)

    @classmethod
    def learn_settings(cls, examples: Examples) -> dict[str, Any]:
        """Return the manifest's fields that say how new text is to be read, as learned from the training file."""
        return {"by_character": False, "segmentation": None}

    @classmethod
    def strata(cls, examples: Examples) -> list[str]:
        """Return each example's stratum for the validation split: its rarest class."""
        counts = Counter(cls.classes(examples))
        return [min(cls.classes_in(label), key=counts.__getitem__, default="") for label in examples.labels or ()]

    @classmethod
    def rows_of(cls, texts: Sequence[Text]) -> Sequence[Text]:
        """Return examples as the texts or pairs that `predict` takes."""
        return texts

    @classmethod
    def examples_of(cls, rows: Sequence[Text]) -> Sequence[Text]:
        """Undo `rows_of`."""
        return rows

    def shuffle(self, data: Dataset, batch_size: int, seed: int, labelled: Dataset | None = None) -> Shuffle:
        """Return the order in which to train on the rows. `labelled` are the first ones, if `data` has no targets."""
        return Shuffle(len(data.tokens), batch_size, seed)

    def positive_class(self, data: Dataset) -> str | None:
        """Name the class whose f1 is reported, if the task is a choice between two."""
        return None

    def fits(self, examples: Examples) -> bool:
        """Tell whether the model's head can go on training on these examples."""
        return fits(self.classes(examples), self.labels)

    def matches(self, examples: Examples) -> bool:
        """Tell whether any of the examples' classes is one of the model's."""
        return matches(self.classes(examples), self.labels)

    def unlabelled(self, tokenizer: Tokenizer, texts: Sequence[Text], source: str | None = None) -> Dataset:
        """Tokenize texts. If their `source` is named, warn of rows that are truncated."""
        texts = [next(random_cuts(text)) for text in texts] if self.split_text else texts
        tokens, truncated = tokenize_counting_cuts(tokenizer, texts)
        if source and tokenizer.truncation:
            report_cut(source, truncated, len(texts), tokenizer.truncation["max_length"])
        return Dataset(tokens, np.arange(len(texts)), None, truncated=truncated)

    def encode(self, tokenizer: Tokenizer, examples: Examples) -> Dataset:
        """Tokenize examples, and turn their labels, if they have any, into targets."""
        with locate_rows(examples.place):
            data = self.unlabelled(tokenizer, examples.texts, examples.source)
        if examples.labels is None:
            return data
        targets, names = self.targets(examples)
        return replace(data, targets=targets, names=names)

    def metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        """Compute all metrics, with those of the layout first."""
        scores = self.all_metrics(decisions, data)
        return {name: float(scores[name]) for name in (*self.first_metrics, *scores) if name in scores}

    def prediction_metrics(self, predictions: np.ndarray, data: Dataset) -> Metrics:
        """Compute `metrics` from the result of `condense`, and those that need the scores too."""
        return self.metrics(self.decisions(predictions), data)

    def calibration_error(self, predictions: np.ndarray | None, data: Dataset | None) -> float | None:
        """Return the expected calibration error of the predictions' scores, if they have scores and labels."""
        if predictions is None or data is None or data.targets is None or not self.has_classes:
            return None
        answers = self.breakdown(predictions, data)
        return calibration_error(answers) if isinstance(answers, Choices) and len(answers.scores) else None

    def scored_answers(self, logits: np.ndarray, data: Dataset) -> ScoredAnswers | None:
        """Return the answers that have a score, if the task gives any."""
        return None

    @property
    def score_offset(self) -> float:
        """What a label's logit lacks to be its log odds, since the tuned threshold is folded into it."""
        return math.log(self.label_threshold / (1 - self.label_threshold))

    def selection_tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        """Return the tallies of the score by which models are chosen, where `metric` alone could hide a bad model."""
        return self.tallies(decisions, data)

    def selection_score(self, totals: np.ndarray) -> np.ndarray:
        """Compute that score from sums of its tallies."""
        return self.score(totals)

    def validation_score(self, decisions: np.ndarray, data: Dataset) -> float:
        """Score a model for the choice of the best weights. A layout's own metric comes first."""
        if self.first_metrics and self.first_metrics[0] != self.metric:
            return self.metrics(decisions, data)[self.first_metrics[0]]
        return float(self.selection_score(self.selection_tallies(decisions, data).sum(1)))

    def beats_constant(self, decisions: np.ndarray, data: Dataset) -> bool:
        """Tell whether the decisions score higher than the best answer that ignores the text."""
        score = float(self.selection_score(self.selection_tallies(decisions, data).sum(1)))
        constant = self.constant_score(data)
        return constant == 1 or score > constant + 1e-9  # rows that all have one label cannot tell

    def constant_score(self, data: Dataset) -> float:
        """Return the selection score of the best answer that ignores the text."""
        return 0.0

    @property
    def has_threshold(self) -> bool:
        """Whether `tune_bias` has anything to tune."""
        return False

    def tune_bias(self, logits: np.ndarray, data: Dataset) -> np.ndarray:
        """Return what to add to each output's logit for the best score on these rows."""
        return np.zeros(logits.shape[1], np.float32)

    def agreement(self, before: np.ndarray, after: np.ndarray, data: Dataset) -> float:
        """Return the share of the examples on which two models decide the same."""
        return float(np.mean([same.all() for same in data.by_example(before == after)]))

    def as_written(self, text: Text) -> Text:
        """Return an example's text, or the two of a pair, for people to read."""
        return text

    def condense(self, logits: np.ndarray) -> np.ndarray:
        """Reduce logits to what metrics and a report need of them."""
        return logits

    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        """Return what `decide` would, from the result of `condense`."""
        return self.decide(predictions)

    @abstractmethod
    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        """Return the `targets` and `names` of a `Dataset`."""

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Turn logits into the decisions that are scored: classes, sets of them, or values."""

    @abstractmethod
    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> Sequence[Answer]:
        """Turn logits into a prediction for each text."""

    @abstractmethod
    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        """Compute the task's metrics."""

    @abstractmethod
    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Choices | Values | Ranks:
        """Count where the predictions are right and wrong, for a report."""

    @abstractmethod
    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        """Return the worst mistakes, the very worst first. `texts` are keyed by `data.example_ids`."""

    @abstractmethod
    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        """Return statistics [k, examples] whose sums over any examples give `metric` on them."""

    @staticmethod
    @abstractmethod
    def score(totals: np.ndarray) -> np.ndarray:
        """Compute `metric` from sums of tallies [k, ...]."""


class OneOfMany(Task):
    """A task whose answers are one class each. `condense` keeps only that class and its probability."""

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)

    def condense(self, logits: np.ndarray) -> np.ndarray:
        return np.stack([self.decide(logits), top_probability(logits)], 1)  # [answers, 2]

    def decisions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions[:, 0].astype(int)


def task_class(name: TaskName) -> type[Task]:
    """Import a task by its name."""
    return import_module(f"bertsmith.tasks.{name}.task").TASK


def task_wording(name: TaskName) -> Wording:
    return import_module(f"bertsmith.tasks.{name}.wording").WORDING


def all_names(labels: Sequence[str], ids: Mapping[str, int]) -> list[str]:
    """Return the `names` of a `Dataset`: the model's labels, then those in `ids` that it lacks."""
    return [*labels, *(name for name, index in ids.items() if index >= len(labels))]


def counts_by_name(names: Sequence[str], *indices: np.ndarray) -> dict[str, Counts]:
    """Count each class among the correct answers, the predicted ones and the targets, given in that order."""
    counts = zip(*(np.bincount(each, minlength=len(names)).tolist() for each in indices), strict=True)
    return {name: Counts(*each) for name, each in zip(names, counts, strict=True) if any(each)}


def top_labels(labels: Sequence[str], logits: np.ndarray, scores: np.ndarray, k: int) -> list[list[LabelScore]]:
    """Return each row's k likeliest labels. The logits rank them, since scores round to 0 and 1."""
    order = np.argsort(-logits, axis=1, kind="stable")[:, :k]
    rows = zip(order.tolist(), np.take_along_axis(scores, order, 1).tolist(), strict=True)
    return [list(map(LabelScore, map(labels.__getitem__, indices), row)) for indices, row in rows]


def worst(badness: np.ndarray) -> list[int]:
    """Return the indices of the highest values above 0."""
    return [at for at in np.argsort(-badness, kind="stable")[:MAX_MISTAKES].tolist() if badness[at] > 0]


def where(examples: Examples) -> str:
    """Name the examples' file and label column, for messages."""
    return f"{examples.source}, column {examples.columns.label!r}"


def ratio(part: Any, whole: Any) -> np.ndarray:
    """Divide, giving 0 where `whole` is not positive."""
    return np.divide(part, whole, out=np.zeros(np.shape(whole)), where=np.asarray(whole) > 0)


def f1(totals: np.ndarray) -> np.ndarray:
    """Compute f1 from the numbers of correct, predicted and target answers."""
    correct, predicted, target = totals
    return ratio(2 * correct, predicted + target)


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row."""
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def top_probability(logits: np.ndarray) -> np.ndarray:
    """Return the softmax probability of each row's likeliest class."""
    return 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
