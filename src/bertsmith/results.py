"""What each verb returns. With --json, the command prints the same fields. Metrics are fractions."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pprint import pformat
from typing import Any

from bertsmith.errors import InputError

Metrics = dict[str, float]


class _Result:
    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Show one field a line in a notebook."""
        return {"text/plain": pformat(self, width=100, sort_dicts=False)}


@dataclass(frozen=True, slots=True)
class Prediction:
    label: str
    score: float  # the label's probability
    abstain: bool = False  # whether the score is below the model's threshold, if it has one


@dataclass(frozen=True, slots=True)
class ValuePrediction:
    value: float


@dataclass(frozen=True, slots=True)
class LabelsPrediction:
    labels: list[str]  # the likeliest first
    scores: list[float]


@dataclass(frozen=True, slots=True)
class Entity:
    label: str
    start: int  # in characters, so that row[start:end] == text
    end: int
    text: str
    score: float  # the mean probability of its words' tags


@dataclass(frozen=True, slots=True)
class EntitiesPrediction:
    entities: list[Entity]


@dataclass(frozen=True, slots=True)
class LabelScore:
    label: str
    score: float


@dataclass(frozen=True, slots=True)
class TopPrediction(Prediction):
    top: list[LabelScore] = field(kw_only=True)  # the --top-k likeliest labels, the likeliest first


@dataclass(frozen=True, slots=True)
class TopLabelsPrediction(LabelsPrediction):
    top: list[LabelScore]  # likewise, whether or not they are among `labels`


Answer = Prediction | ValuePrediction | LabelsPrediction | EntitiesPrediction


def answer_fields(answer: Any) -> dict[str, Any]:
    """Return a dataclass's fields. `asdict` copies them, which takes longer than a small model's prediction."""
    return {name: getattr(answer, name) for name in answer.__dataclass_fields__}


class Predictions(list[Any]):
    """A list with a prediction for each row."""

    def __init__(self, answers: Iterable[Answer] = (), columns: Sequence[str] | None = None) -> None:
        super().__init__(answers)
        self._columns = columns
        self._index: Any = None
        self._in_order: Sequence[Answer] = ()

    def _keep_index(self, rows: Any = None) -> None:
        """Remember the index of the pandas frame or series that was answered, unless its rows were joined."""
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(rows, pandas.DataFrame | pandas.Series) and len(rows) == len(self):
            self._index, self._in_order = rows.index, tuple(self)

    def to_json(self) -> str:
        """Return a JSON array, with the objects that `predict --json` prints."""
        return json.dumps(self, default=answer_fields)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Return the predictions as plain dicts and lists."""
        return json.loads(self.to_json())

    def to_frame(self) -> Any:
        """Return a pandas frame with a column for each field, and the index of the frame or series that was given."""
        import pandas

        index = self._index
        if index is not None:  # the list may have been sorted since
            positions = {id(answer): at for at, answer in enumerate(self._in_order)}
            if not positions.keys() >= set(map(id, self)):
                raise InputError("Predictions were added that have no index. Join their frames, with pandas.concat.")
            index = index[[positions[id(answer)] for answer in self]]
        return pandas.DataFrame(self.to_dicts(), index, self._columns and list(self._columns))


@dataclass(frozen=True, kw_only=True)
class CheckResult(_Result):
    examples: int
    task: str | None  # None for a file without labels
    text_columns: list[str]
    label_column: str | None
    left_out: int
    labels: dict[str, int]  # classes, or types of entities; empty in regression
    values: dict[str, float] | None  # in regression: least, mean and most
    tokens: dict[str, int] | None  # median, p95, longest, and the limit; None without a tokenizer
    share_too_long: float | None
    too_long_are_cut: bool | None  # if not, windows cover them
    duplicates: int  # rows that repeat an earlier row's text
    conflicts: int  # texts that have different labels in different rows
    overlap: dict[str, int]  # for each --eval and --test file, its rows whose text is in DATA
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Abstention:
    """The score below which a classifier abstains, and what the rows that chose it show."""

    min_score: float
    min_precision: float | None = None  # None with only --out-of-scope
    shown: bool = True  # False if the rows cannot show `min_precision`
    precision_bound: float | None = None  # the lower confidence bound; None without labelled, unseen rows
    rows: int = 0
    out_of_scope_rows: int = 0


@dataclass(frozen=True, kw_only=True)
class AuditResult(_Result):
    examples: int
    task: str
    model: str
    metrics: Metrics  # of the out-of-sample predictions, beside the labels as they are
    beats_constant: bool  # if not, the ranking says little
    positive_label: str | None
    suspects: int  # the first rows of the file, whose score is over 0.5
    confusions: list[tuple[str, str, int]]  # among those, the commonest: the label, the suggested one, and a count
    too_rare: list[str]  # classes with too few rows to be learned


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One model's score less another's, on the same examples."""

    metric: str
    value: float
    interval: tuple[float, float]  # at 95%
    examples: int


@dataclass(frozen=True, kw_only=True)
class ClassChange:
    count: int  # of the class's rows or entities in the file
    f1: float
    against_f1: float


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(_Result):
    examples: int
    metrics: Metrics
    backend: str
    beats_constant: bool = True  # False if the best answer that ignores the text scores as high
    positive_label: str | None = None  # of two classes, the one that f1 is about
    trained_on: int = 0  # about how many of the examples the model was trained on
    unseen_metrics: Metrics | None = None  # if any, the metrics on examples that it was not trained on
    calibration_error: float | None = None  # None for a model without scores
    abstention: Abstention | None = None  # with one, the metrics include coverage and precision
    against: "EvaluateResult | None" = None  # with --against, the other model's; so are all that follow
    difference: Difference | None = None  # positive where this model is better
    unseen_difference: Difference | None = None  # if either was trained on some examples, on those that neither was
    classes: dict[str, ClassChange] | None = None  # the greatest loss first
    fixed: int | None = None  # rows that only this model has right
    broken: int | None = None  # rows that only the other has right
    fixed_rows: list[int] | None = None  # their numbers in the file, from 1
    broken_rows: list[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Scores(_Result):
    """A model's metrics on the evaluation and test files."""

    metrics: Metrics  # on the first --eval, or on the held-out rows; empty if they have no labels
    metrics_by_file: dict[str, Metrics] | None = None  # with several --eval files
    test_metrics: Metrics | None = None
    beats_constant: bool = True  # False if an answer that ignores the text scores as high, on those rows or --test
    positive_label: str | None = None  # of two classes, the one that f1 is about
    calibration_error: float | None = None  # None without labels, or for a model without scores
    test_calibration_error: float | None = None
    corpus_sample: tuple[int, int] | None = None  # if `metrics` are of a search in so many of so many documents
    abstention: Abstention | None = None  # with one, the metrics include coverage and precision


@dataclass(frozen=True, kw_only=True)
class FinetuneResult(Scores):
    steps: int
    best_step: int  # the step whose weights were kept
    train_seconds: float  # optimizer steps only
    examples_per_second: float
    tokens_per_second: float
    processes: int = 1
    exchange: str = "allreduce"  # what --exchange auto chose, too
    start_metrics: Metrics | None = None  # an embedder's `metrics` before training
    folds: int = 0  # if any, `metrics` are cross-validated, and the model was then trained on every row


@dataclass(frozen=True, kw_only=True)
class PretrainResult(FinetuneResult):
    tokens: int  # real ones, over all steps and processes
    tokens_by_objective: dict[str, int]  # of the steps in which each ran
    unigram_entropy: float  # of the training text, in nats: the mlm_loss of a model that ignores all context


@dataclass(frozen=True, kw_only=True)
class EmbedResult(_Result):
    examples: int
    dimensions: int
    pooling: str
    vectors: Any = field(default=None, compare=False)  # without `out`, a float32 array [examples, dimensions]


@dataclass(frozen=True, kw_only=True)
class Measurement(Scores):
    """The scores, size and speed of one ONNX file, as reloaded."""

    bytes: int
    examples_per_second: float  # of the graph alone
    latency_ms: float  # one row at a time, the median
    texts_per_second: float | None = None  # as `load(folder).predict` runs it: text in, answer out


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A model that was tried on the way, as an ONNX graph."""

    name: str
    speedup: float
    score: float  # on the evaluation rows: `drop_metric`, or without labels the agreement with the original
    steps: int  # of training, that of the rounds before it included
    accepted: bool | None  # by --max-drop; None where nothing judged it


@dataclass(frozen=True, kw_only=True)
class CascadePoint:
    """What the cascade would give if it passed another share of the rows to the encoder."""

    deferred: float
    speedup: float  # from the times of the student and of the encoder
    score: float  # as a candidate's


@dataclass(frozen=True, kw_only=True)
class LinearBaseline:
    """A linear model on TF-IDF features, trained on the same rows."""

    score: float  # on the evaluation rows, as a candidate's
    test_score: float | None
    texts_per_second: float
    training_share: float = 1.0  # of the training rows; less where a large file was sampled


@dataclass(frozen=True, kw_only=True)
class Shape:
    """An encoder's dimensions, and how its weights are stored."""

    heads: tuple[int, ...]  # per layer
    widths: tuple[int, ...]
    hidden_size: int
    vocab_size: int
    weights_bytes: int  # of model.safetensors
    bits: tuple[float, ...]  # per layer, the mean over its matrices' weights: 32 unless they are stored packed
    density: tuple[float, ...]  # likewise, the share that sparse pruning has kept


@dataclass(frozen=True, kw_only=True)
class QuerySide:
    """A student that was trained to answer an embedder's queries, beside its encoder."""

    kept: float  # of the original's score on the evaluation queries, in its index or the encoder's: the lower share
    needed: float | None  # under --speedup; otherwise --max-drop or a recipe decides
    shipped: bool = False  # only then are the rest measured
    metrics: Metrics | None = None  # with its queries, and the encoder's documents or the original's
    test_metrics: Metrics | None = None
    original_per_second: float | None = None  # queries, from text to vector; and likewise:
    per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class SearchScores:
    """The search by which an embedder's candidates were judged."""

    measure: str  # ndcg@10, or without judgments the agreement with the original's neighbours
    queries: int
    documents: int
    cosine: float  # the mean, of the shipped model's vectors with the original's
    query_side: QuerySide | None = None


@dataclass(frozen=True, kw_only=True)
class CompressResult(_Result):
    before: Measurement  # the fp32 export
    after: Measurement
    speedup: float  # of the graph alone
    target_met: bool
    method: str = "prune"  # or student, or cascade
    held_out_texts: int = 0  # of --unlabelled, where they judged the candidates beside too few evaluation rows
    deferred: float = 1.0  # the share of the evaluation rows, or of those texts, that the encoder answers
    all_deferred_per_second: float | None = None  # a cascade's examples_per_second if the encoder answered every row
    cascade_curve: tuple[CascadePoint, ...] = ()
    baseline: LinearBaseline | None = None  # None without labels
    agreement: float  # share of the evaluation rows on which both answer alike; in regression, their correlation
    drop_interval: tuple[float, float] | None  # 95% interval of what is lost; None without labels
    test_drop_interval: tuple[float, float] | None = None  # likewise on --test, which chose nothing
    drop_metric: str = "accuracy"
    # For each rare class among the evaluation rows: how many rows it has, and its recall before and after.
    rare_classes: dict[str, tuple[int, float, float]] = field(default_factory=dict)
    int8: bool
    heads: tuple[int, ...]  # what is left of each layer of the encoder that the folder keeps
    widths: tuple[int, ...]
    steps: int = 0  # of training, in all candidates
    train_seconds: float = 0.0
    candidates: tuple[Candidate, ...] = ()  # in the order in which they were tried
    original: Shape | None = None
    compressed: Shape | None = None
    layers: tuple[int, ...] | None = None  # the original's layer, from 0, behind each that is left; None for --student
    metrics_before_cleaning: Metrics | None = None  # under a recipe's rules, in PyTorch; and of the folder, reloaded:
    metrics_after_cleaning: Metrics | None = None
    search: SearchScores | None = None  # an embedder's


@dataclass(frozen=True, kw_only=True)
class BuildResult(CompressResult):
    finetune: FinetuneResult


@dataclass(frozen=True, kw_only=True)
class ExportResult(_Result):
    format: str
    bytes: int  # of model.onnx, or of model.safetensors
    relative_error: float | None  # of the graph's logits or vectors, relative to PyTorch's


NO_EXCHANGE = "none"


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The time of each phase of a step. With overlap, they can add up to more than the step."""

    forward_ms: float
    backward_ms: float
    encode_ms: float
    communicate_ms: float
    decode_ms: float
    optimizer_ms: float


@dataclass(frozen=True, kw_only=True)
class ExchangeTiming:
    name: str  # NO_EXCHANGE for the step without one
    overlap: bool
    step_ms: float
    predicted_step_ms: float
    bytes_per_step: int
    breakdown: Breakdown
    break_even_mbit: float | None  # predicted: below it this beats all-reduce; None for never, or not applicable


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The cost model's predictions for another cluster, at the same batch per process."""

    processes: int
    bandwidth_mbit: float
    step_ms: dict[str, float]  # by exchange


@dataclass(frozen=True, kw_only=True)
class ProfileResult(_Result):
    model: str
    processes: int
    device: str
    batch_size: int
    tokens_per_step: float
    parameters: int
    latency_ms: float | None  # None with one process, as is the bandwidth
    bandwidth_mbit: float | None
    exchanges: list[ExchangeTiming]
    recommended: str
    recommended_overlap: bool
    reason: str
    forecasts: list[Forecast]
