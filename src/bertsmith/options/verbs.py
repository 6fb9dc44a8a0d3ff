"""Each verb's options: its arguments, its groups, and what it alone has."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar, Literal

from bertsmith.choices import (
    Backend,
    Location,
    Pooling,
    Source,
)
from bertsmith.flags import Count, flag
from bertsmith.options.groups import (
    AbstentionOptions,
    CorpusOptions,
    DataOptions,
    DeviceOptions,
    DistillOptions,
    ObjectiveOptions,
    OutOptions,
    ProcessOptions,
    ProcessorOptions,
    ReportOptions,
    SplitOptions,
    SplitText,
    StartModel,
    StartOptions,
    StepOptions,
    TargetOptions,
    TextOptions,
    TrainingOptions,
    TuningOptions,
)
from bertsmith.registry import VectorTask

Model = Annotated[Location, flag("MODEL", "A bertsmith folder, a transformers folder or a Hugging Face Hub name.")]
Data = Annotated[Source, flag("DATA", "A table (CSV, TSV, JSON, Parquet, xlsx) or a CoNLL file.")]
Texts = Annotated[Source, flag("DATA", "A table, a .txt file with one text a line, or - for standard input.")]
AsEmbedder = Annotated[VectorTask | None, flag("NAME", "Give any encoder's vectors. Default: the model's own task.")]
PoolingOption = Annotated[
    Pooling | None, flag("NAME", "How token states are pooled. Default: the model's own modules, or else mean.")
]


@dataclass(frozen=True)
class PretrainOptions(ObjectiveOptions, StartOptions, TrainingOptions, SplitOptions, CorpusOptions, OutOptions):
    """Adapt an encoder to a corpus, or train one from scratch."""

    section = "training"
    common = ("out", "model", "size", "text", "eval", "epochs", "minutes", "overwrite")

    corpus: Annotated[Source | Sequence[Source], flag("CORPUS", "Text files, tables of texts, or folders of them.")]
    _: KW_ONLY
    tokens: Annotated[Count | None, flag("N", "Tokens to train on, as in 20M, in place of --epochs.", ge=1)] = None
    checkpoint_activations: Annotated[bool, flag("", "Recompute activations to save memory.")] = False


@dataclass(frozen=True)
class FinetuneOptions(
    TuningOptions, TrainingOptions, AbstentionOptions, SplitOptions, DataOptions, ReportOptions, OutOptions
):
    """Train a classifier, a regressor or a tagger on a labelled file."""

    common: ClassVar[Sequence[str]] = ("out", "test", "text", "label", "model", "epochs", "minutes", "overwrite")

    data: Data


@dataclass(frozen=True)
class CompressOptions(
    DistillOptions,
    TargetOptions,
    TrainingOptions,
    AbstentionOptions,
    SplitOptions,
    DataOptions,
    ReportOptions,
    OutOptions,
):
    """Prune, distil and quantize a trained model into a small, measured ONNX model."""

    common = ("out", "test", "max_drop", "speedup", "method", "unlabelled", "overwrite")

    model: Model
    data: Data

    @property
    def targets_max_drop(self) -> bool:
        """Tell whether the target is --max-drop: the default, except for a --student, which is only distilled."""
        return self.max_drop is not None or not (self.speedup or self.recipe or self.student)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(DistillOptions, TargetOptions, FinetuneOptions):
    """Fine-tune, then compress: a labelled file in, a small measured ONNX model out."""

    section = "compression"
    common = ("out", "test", "text", "label", "model", "max_drop", "speedup", "method", "overwrite")

    compress_steps: Annotated[
        int | None, flag("N", "Training steps after pruning. Default: by DATA.", ge=0, le=10**15)
    ] = None
    compress_minutes: Annotated[float | None, flag("N", "Time for the whole compression.", gt=0, le=10**9)] = None


@dataclass(frozen=True)
class ExportOptions(ProcessorOptions, OutOptions):
    """Write a trained model as an ONNX graph or as a folder for transformers."""

    section = "output"
    common = ("out", "format", "int8", "overwrite")

    model: Model
    _: KW_ONLY
    format: Annotated[Literal["onnx", "transformers"], flag("NAME", "What to write.")] = "onnx"
    int8: Annotated[bool, flag("", "Quantize the ONNX graph to 8-bit integers.")] = False
    task: AsEmbedder = None
    pooling: PoolingOption = None


@dataclass(frozen=True)
class InferenceOptions(DeviceOptions, DataOptions):
    """What `evaluate` and `predict` share."""

    section = "hardware"

    model: Model
    data: Data
    _: KW_ONLY
    backend: Annotated[Backend | None, flag("NAME", "The runtime. Default: onnx if the folder has model.onnx.")] = None


@dataclass(frozen=True)
class EvaluateOptions(InferenceOptions):
    """Score a model on a labelled file."""

    section = "output"
    common = ("text", "label", "against", "out")

    _: KW_ONLY
    against: Annotated[Location | None, flag("OTHER", "Compare with another model, such as the one in use.")] = None
    out: Annotated[
        Location | None, flag("FILE", "With --against: write the rows that are fixed or broken to a table.")
    ] = None
    overwrite: Annotated[bool, flag("", "Replace the file at --out.")] = False


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    """Answer each row of a file, or of standard input."""

    section = "output"
    common = ("out", "text", "top_k", "overwrite")

    data: Texts
    _: KW_ONLY
    out: Annotated[
        Location | None, flag("FILE", "Write each answer with its row to a .csv, .tsv, .jsonl, .parquet or .xlsx file.")
    ] = None
    top_k: Annotated[int | None, flag("K", "Add each row's K likeliest labels, with their scores.", ge=1)] = None
    overwrite: Annotated[bool, flag("", "Replace the file at --out.")] = False


@dataclass(frozen=True)
class EmbedOptions(DeviceOptions, TextOptions):
    """Write a vector for each row of a file."""

    section = "embedding"
    common = ("out", "text", "prompt_name", "overwrite")

    model: Model
    data: Texts
    _: KW_ONLY
    out: Annotated[Location | None, flag("FILE", "A .npy, .parquet or .jsonl file to write. The command needs it.")] = (
        None
    )
    overwrite: Annotated[bool, flag("", "Replace the file at --out.")] = False
    pooling: PoolingOption = None
    prompt: Annotated[str | None, flag("TEXT", "Goes before each text. Default: the model's default prompt.")] = None
    prompt_name: Annotated[str | None, flag("NAME", "One of the model's own prompts, such as query.")] = None


@dataclass(frozen=True)
class CheckOptions(SplitOptions, DataOptions):
    """Read a file as training would, and describe it."""

    section = "model"
    common = ("test", "text", "label", "model")

    data: Data
    _: KW_ONLY
    model: StartModel = None
    split_text: SplitText = None


@dataclass(frozen=True)
class AuditOptions(DeviceOptions, DataOptions):
    """Rank the rows of a labelled file by how likely their label is wrong."""

    section = "model"
    common = ("out", "text", "label", "model", "overwrite")

    data: Data
    _: KW_ONLY
    out: Annotated[Location, flag("FILE", "The .csv, .tsv, .xlsx, .jsonl or .parquet file to write.")]
    overwrite: Annotated[bool, flag("", "Replace the file at --out.")] = False
    model: Annotated[Location | None, flag("NAME", "The encoder that reads the texts. Default: as in finetune.")] = None


@dataclass(frozen=True)
class ProfileOptions(ProcessOptions, StepOptions, DataOptions, OutOptions):
    """Time a training step under each gradient exchange, and recommend one."""

    section = "profiling"
    common = ("out", "model", "workers", "batch_size", "exchanges", "overwrite")

    data: Annotated[Source | None, flag("DATA", "The labelled file to be trained on; optional with --length.")] = None
    _: KW_ONLY
    model: StartModel = None
    exchanges: Annotated[str | Sequence[str], flag("A,B", "The gradient exchanges to time. Default: all.")] = ()
    length: Annotated[int | None, flag("N", "Time synthetic rows of N tokens.", ge=1)] = None
    freeze: Annotated[int, flag("N", "Freeze the embeddings and the lowest N layers.", ge=0)] = 0
    steps: Annotated[int, flag("N", "Timed steps of each exchange in a round; fewer of slow ones.", ge=1)] = 4
    rounds: Annotated[int, flag("N", "How often the exchanges take turns.", ge=1)] = 2


@dataclass(frozen=True)
class ServeOptions(DeviceOptions):
    """Answer requests over HTTP, with the API of Text Embeddings Inference."""

    section = "limits"
    common = ("host", "port", "backend")

    model: Model
    _: KW_ONLY
    host: Annotated[
        str, flag("ADDRESS", "Where to listen. Any but loopback needs a key in BERTSMITH_API_KEY.", min_length=1)
    ] = "127.0.0.1"
    port: Annotated[int, flag("N", "The port; 0 takes a free one.", ge=0, le=65535)] = 8080
    backend: Annotated[Backend | None, flag("NAME", "The runtime. Default: onnx if the folder has model.onnx.")] = None
    max_length: Annotated[int | None, flag("N", "Tokens in a row. Default: the model's own.", ge=1)] = None
    task: AsEmbedder = None
    max_client_batch_size: Annotated[int, flag("N", "Inputs in a request.", ge=1)] = 32
    max_concurrent_requests: Annotated[int, flag("N", "Requests in progress; more get a 429.", ge=1)] = 512
    payload_limit: Annotated[int, flag("BYTES", "The size of a request's body.", ge=1)] = 2_000_000
