"""What each verb returns. With --json, the command prints the same fields. Metrics are fractions."""

from dataclasses import dataclass

Metrics = dict[str, float]


@dataclass(frozen=True, slots=True)
class Prediction:
    label: str
    score: float  # the label's probability


@dataclass(frozen=True, kw_only=True)
class EvaluateResult:
    examples: int
    metrics: Metrics
    backend: str


@dataclass(frozen=True, kw_only=True)
class Scores:
    metrics: Metrics  # on the first --eval, or on the held-out rows; empty if they have no labels
    metrics_by_file: dict[str, Metrics] | None = None  # with several --eval files
    test_metrics: Metrics | None = None


@dataclass(frozen=True, kw_only=True)
class FinetuneResult(Scores):
    steps: int
    best_step: int  # the step whose weights were kept
    train_seconds: float  # optimizer steps only
    examples_per_second: float
    tokens_per_second: float


@dataclass(frozen=True, kw_only=True)
class Measurement(Scores):
    """Of one ONNX file, as reloaded."""

    bytes: int
    examples_per_second: float
    latency_ms: float  # one row at a time, the median


@dataclass(frozen=True, kw_only=True)
class CompressResult:
    before: Measurement  # the fp32 export
    after: Measurement
    speedup: float
    target_met: bool
    agreement: float  # share of the evaluation rows on which both give the same label
    drop_interval: tuple[float, float] | None  # 95% interval of the accuracy lost; None without labels
    int8: bool
    heads: tuple[int, ...]  # what is left of each layer
    widths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class BuildResult(CompressResult):
    finetune: FinetuneResult


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    format: str
    bytes: int  # of model.onnx, or of model.safetensors
    relative_error: float | None  # of the graph's logits, beside PyTorch's
