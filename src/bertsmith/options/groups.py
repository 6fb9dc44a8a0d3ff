"""The groups of options that verbs are made of. Each belongs to a section of --help."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from bertsmith.choices import (
    DEFAULT_MODEL,
    EXCHANGE_NAMES,
    OBJECTIVE_NAMES,
    Column,
    Distill,
    LayoutName,
    Location,
    Method,
    Precision,
    Processor,
    Schedule,
    Size,
    Source,
    TaskSchedule,
    Tracker,
)
from bertsmith.flags import Flags, flag
from bertsmith.registry import TaskName

INPUT_OPTIONS = (
    "data", "model", "eval", "test", "config", "recipe", "student", "teacher", "unlabelled",
    "corpus", "tokenizer", "vocab", "vectors", "classes", "out_of_scope", "against",
)  # fmt: skip
PATH_OPTIONS = (*INPUT_OPTIONS, "out", "store")

StartModel = Annotated[
    Location | None,
    flag(
        "NAME", f"The folder or Hub model to start from. Default: {DEFAULT_MODEL}, or a multilingual one by the text."
    ),
]
Seed = Annotated[int, flag("N", "Seed of every random choice.", ge=0, lt=2**32)]
SplitText = Annotated[
    int | None, flag("N", "Turn each training text into N pairs, each cut at a random word.", ge=1, le=100)
]


@dataclass(frozen=True, kw_only=True)
class Options(Flags):
    """What all verbs share."""

    section = "general"
    exclusive = (
        ("epochs", "steps", "minutes", "tokens"),
        ("model", "size"),
        ("tokenizer", "vocab"),
        ("prompt", "prompt_name"),
        ("compress_steps", "compress_minutes"),
        ("speedup", "max_drop", "recipe"),
    )

    config: Annotated[Location | None, flag("FILE", "Options from YAML, TOML or JSON; flags win.")] = None


@dataclass(frozen=True, kw_only=True)
class OutOptions(Options):
    section = "output"

    out: Annotated[Location, flag("DIR", "The folder to write.")]
    overwrite: Annotated[bool, flag("", "Replace an earlier run in --out. Other files there are kept.")] = False
    upload: Annotated[str | None, flag("URL", "Also send the result to S3, or to any fsspec URL.")] = None


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    section = "output"

    report_examples: Annotated[bool, flag("", "Show the worst mistakes, with their texts, in report.html.")] = False


@dataclass(frozen=True, kw_only=True)
class ProcessorOptions(Options):
    section = "output"

    processor: Annotated[
        Processor,
        flag("NAME", "The CPU that will run the int8 model. vnni is more exact, but slower on x86 without VNNI."),
    ] = "any"


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    section = "data"

    text: Annotated[
        Column | Sequence[Column], flag("COL", "The text column, by name or position from 1; twice for a pair.")
    ] = ()
    no_header: Annotated[bool, flag("", "The first row is data.")] = False
    encoding: Annotated[str, flag("NAME", "The text encoding of the data files.")] = "utf-8"
    max_length: Annotated[
        int | None, flag("N", "Truncate each row to N tokens. Default: only where the model must.", ge=1)
    ] = None


@dataclass(frozen=True, kw_only=True)
class DataOptions(TextOptions):
    section = "data"

    label: Annotated[
        Column | Sequence[Column] | None,
        flag("COL", "The label column. Repeat it if each class has its own 0/1 column."),
    ] = None
    classes: Annotated[
        Location | None,
        flag("FILE", "A class a line: the names of ids from 0, or all that is known of a DATA without labels."),
    ] = None
    task: Annotated[TaskName | None, flag("NAME", "The task. Default: the model's, or inferred from DATA.")] = None
    layout: Annotated[LayoutName | None, flag("NAME", "The columns and metrics of a well-known data set.")] = None
    separator: Annotated[
        str | None, flag("TEXT", "The separator between labels in a cell. Default: | or ; or a comma.", min_length=1)
    ] = None


@dataclass(frozen=True, kw_only=True)
class UnlabelledOptions(Options):
    section = "data"

    unlabelled: Annotated[
        Source | None, flag("DATA", "More text, without labels. It helps a model with few labels, and a student.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    section = "evaluation"

    eval: Annotated[
        Source | Sequence[Source],
        flag("DATA", "Validation data; of several, the first selects the model. Default: held out from DATA."),
    ] = ()
    test: Annotated[Source | None, flag("DATA", "Test data: scored at the end, never used for choices.")] = None
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class AbstentionOptions(Options):
    section = "evaluation"

    min_precision: Annotated[
        float | None, flag("P", "Abstain on doubtful rows, so that this share of the answers is right.", gt=0, lt=1)
    ] = None
    out_of_scope: Annotated[Source | None, flag("DATA", "Texts that belong to no class, to abstain on.")] = None


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    section = "hardware"

    device: Annotated[str, flag("NAME", "Where PyTorch runs: auto, cpu, cuda or cuda:N.")] = "auto"


@dataclass(frozen=True, kw_only=True)
class StepOptions(DeviceOptions):
    section = "training"

    batch_size: Annotated[
        int, flag("N", "Examples per optimizer step, over all processes. The default shrinks if they are long.", ge=1)
    ] = 32
    accumulate: Annotated[
        int | None, flag("N", "Gradient accumulation: micro-batches per step. Default: by the step's tokens.", ge=1)
    ] = None
    dropout: Annotated[float | None, flag("P", "Dropout probability. Default: the model's own.", ge=0, lt=1)] = None
    precision: Annotated[Precision, flag("NAME", "Mixed precision; auto is 16 bits where that is faster.")] = "auto"


@dataclass(frozen=True, kw_only=True)
class ProcessOptions(DeviceOptions):
    section = "distributed training"

    workers: Annotated[
        int | None, flag("N", "Processes on this machine. Default: 1, or those that torchrun started.", ge=1, le=256)
    ] = None
    bucket_mb: Annotated[float, flag("MB", "The size of a gradient bucket.", gt=0, le=2**20)] = 8.0
    timeout: Annotated[float, flag("SECONDS", "How long to wait for another process.", ge=1, le=10**6)] = 600.0


@dataclass(frozen=True, kw_only=True)
class ExchangeOptions(ProcessOptions):
    section = "distributed training"

    exchange: Annotated[str, flag("NAME[:ARG]", f"The gradient exchange. One of: {EXCHANGE_NAMES}, auto.")] = (
        "allreduce"
    )
    overlap: Annotated[bool | None, flag("", "Overlap communication with computing. Default: where possible.")] = None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(ExchangeOptions, StepOptions):
    section = "training"

    epochs: Annotated[
        float | None, flag("N", "Passes over the data. Default: by its size and difficulty.", gt=0, le=10**9)
    ] = None
    steps: Annotated[int | None, flag("N", "Optimizer steps, in place of --epochs.", ge=0, le=10**15)] = None
    minutes: Annotated[
        float | None, flag("N", "Time budget for training; in compress, for the whole run.", gt=0, le=10**9)
    ] = None
    lr: Annotated[float | None, flag("RATE", "Peak learning rate. Default: by the model's width.", gt=0)] = None
    schedule: Annotated[Schedule, flag("NAME", "The learning rate schedule after warm-up.")] = "linear"
    warmup: Annotated[float, flag("SHARE", "Share of the steps for learning rate warm-up.", ge=0, le=1)] = 0.1
    weight_decay: Annotated[float, flag("X", "AdamW's weight decay; biases and norms get none.", ge=0)] = 0.01
    layer_decay: Annotated[float, flag("D", "Layer-wise learning rate decay: D times the layer above.", gt=0, le=1)] = (
        1.0
    )
    no_bias_correction: Annotated[bool, flag("", "AdamW without bias correction, as BERT's own optimizer.")] = False
    clip: Annotated[float, flag("NORM", "Largest gradient norm; 0 turns clipping off.", ge=0)] = 1.0
    eval_every: Annotated[
        int | None, flag("STEPS", "Steps between evaluations. Default: an epoch, at most 500.", ge=1)
    ] = None
    patience: Annotated[int | None, flag("N", "Stop after N evaluations in a row without a better score.", ge=1)] = None
    save_every: Annotated[
        int | None, flag("STEPS", "Steps between checkpoints. Default: about every two minutes.", ge=1)
    ] = None
    compile: Annotated[bool, flag("", "On a GPU, compile the layers. The first steps take longer.")] = False
    track: Annotated[
        Tracker | Sequence[Tracker], flag("NAME", "Also send the metrics to this experiment tracker.")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class TuningOptions(UnlabelledOptions):
    section = "model"

    model: StartModel = None
    head_init: Annotated[Literal["probe", "random"], flag("NAME", "How a new head is initialized.")] = "probe"
    new_head: Annotated[bool, flag("", "Start a new head even if the model already has one for these labels.")] = False
    label_smoothing: Annotated[float, flag("X", "Share of the target given evenly to all classes.", ge=0, lt=1)] = 0.05
    from_scratch: Annotated[bool, flag("", "Use the model's config and tokenizer with random weights.")] = False
    split_text: SplitText = None
    freeze: Annotated[int, flag("N", "Freeze the embeddings and the lowest N layers; 0 trains all.", ge=0)] = 0
    negatives: Annotated[
        int | None,
        flag(
            "N",
            "Hard negatives for each pair in an embedder's step (1), or a reranker's query (30).",
            ge=0,
            le=100,
        ),
    ] = None
    matryoshka: Annotated[
        int | str | Sequence[int | str], flag("A,B", "Also train an embedder's first A and first B dimensions alone.")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class TargetOptions(DeviceOptions, ProcessorOptions):
    section = "compression"

    speedup: Annotated[
        float | None, flag("X", "Reach X times the throughput of the model's own fp32 ONNX export.", ge=1)
    ] = None
    max_drop: Annotated[
        float | None, flag("P", "Be as fast as possible and lose at most P points. Default: 1.", ge=0, le=100)
    ] = None
    method: Annotated[
        Method,
        flag(
            "NAME", "What to ship: a student without attention, a cascade of it and the encoder, or a pruned encoder."
        ),
    ] = "auto"
    recipe: Annotated[Location | None, flag("FILE", "Follow a recipe: our YAML, or DeepSpeed's JSON.")] = None
    vocab_size: Annotated[int | None, flag("N", "Prune the vocabulary to N tokens, preferring DATA's.", ge=1)] = None


@dataclass(frozen=True, kw_only=True)
class DistillOptions(UnlabelledOptions):
    section = "distillation"

    distill: Annotated[
        Distill | None, flag("NAME", "The distillation loss. Default: hidden; under a recipe, as it says.")
    ] = None
    temperature: Annotated[
        float | None, flag("T", "Softens the teachers' probabilities. Default: 2.", gt=0, le=10**6)
    ] = None
    student: Annotated[Location | None, flag("NAME", "Distil into this model, not a copy of the teacher.")] = None
    teacher: Annotated[
        Location | Sequence[Location], flag("NAME", "One more teacher; the target is the mean of their logits.")
    ] = ()


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(TextOptions):
    section = "data"

    max_length: Annotated[int | None, flag("N", "Tokens in an example. Default: 128; for notes, 325.", ge=1)] = None
    documents: Annotated[
        Literal["auto", "files", "blocks", "lines"],
        flag("NAME", "What a document is in text files. auto: a folder's files, or a named file's blocks of lines."),
    ] = "auto"
    sentences: Annotated[Literal["split", "lines"], flag("NAME", "Find sentences, or take one a line.")] = "split"
    store: Annotated[Location | None, flag("DIR", "Where tokenized corpora are kept. Default: your cache.")] = None


@dataclass(frozen=True, kw_only=True)
class StartOptions(Options):
    section = "model"

    model: Annotated[Location | None, flag("NAME", "The model to adapt. Default: as in finetune.")] = None
    size: Annotated[Size | None, flag("NAME", "Start from random weights, in place of --model.")] = None
    tokenizer: Annotated[Location | None, flag("NAME", "For --size. Default: one is trained on the corpus.")] = None
    vocab_size: Annotated[
        int | None, flag("N", "Vocabulary size of a trained tokenizer. Default: by --size.", ge=1, le=2**31)
    ] = None
    vocab: Annotated[Location | None, flag("FILE", "A table of words and their ids from 0, as the tokenizer.")] = None
    codes: Annotated[bool, flag("", "The text is integers with spaces between, each a word of --vocab.")] = False
    code_offset: Annotated[int, flag("N", "A code is its word's id plus N.", ge=0, le=2**31)] = 0
    vectors: Annotated[Location | None, flag("FILE", "Word vectors: GloVe, word2vec, fastText, .npy or .npz.")] = None
    vectors_index: Annotated[int | None, flag("N", "Which of a stack of matrices, from 0.", ge=0)] = None
    train_vectors: Annotated[bool, flag("", "Train the word vectors too.")] = False


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(Options):
    section = "objectives"

    objectives: Annotated[
        str | Sequence[str], flag("A,B", f"Of {OBJECTIVE_NAMES}. A weight follows a colon, as in so:0.5.")
    ] = "mlm"
    task_schedule: Annotated[TaskSchedule, flag("NAME", "How the objectives are scheduled over the steps.")] = "sum"
    always_mlm: Annotated[bool | None, flag("", "Keep a listed mlm on every step, as is the default.")] = None
    no_aux: Annotated[bool, flag("", "Shape the examples for all objectives, but train mlm alone.")] = False
    task_embeddings: Annotated[bool, flag("", "Add a learned vector for the step's objectives to the input.")] = False
    mask_share: Annotated[float, flag("SHARE", "Share of a row's tokens that are masked.", gt=0, le=1)] = 0.15
    mask_unit: Annotated[Literal["token", "word", "span"], flag("NAME", "What is masked as a whole.")] = "token"
    max_predictions: Annotated[
        int | None, flag("N", "Mask at most N tokens in a row. Default for notes: 10.", ge=1, le=2**31)
    ] = None
    rg_temperature: Annotated[float, flag("T", "The temperature of rg's contrastive loss.", gt=0)] = 0.1
