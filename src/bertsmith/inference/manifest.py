"""Read and write bertsmith.json: what prediction and later runs must know of a model, beyond its weights."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from bertsmith.choices import LayoutName
from bertsmith.data.documents import Windows
from bertsmith.data.examples import Examples
from bertsmith.data.repeats import TrainedTexts, text_hashes
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.layouts import LAYOUTS
from bertsmith.data.schema.opening import Schema
from bertsmith.data.segmentation import Segmentation
from bertsmith.data.splits import HeldOut, fingerprint
from bertsmith.data.tokens import MAX_TOKENS, UNCUT
from bertsmith.errors import InputError
from bertsmith.inference.files import read_json, refuse_newer, write_json
from bertsmith.registry import DEFAULT_TASK, TaskName
from bertsmith.results import Abstention
from bertsmith.tasks.base import Task, task_class
from bertsmith.tasks.embedding.settings import EmbeddingSettings
from bertsmith.tasks.embedding.task import Embedding

MANIFEST = "bertsmith.json"
GRAPH_CHECKSUM = "onnx_crc32"  # not a field of `Manifest`, since models that start from this one inherit those
PLAIN_VERSION = 1
PACKED_VERSION = 2  # only for packed weights or quantized activations, so that earlier releases open other folders
FORMAT_VERSION = 3  # only for folders that 0.1.0 would misread

LogitScale = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class StudentSpec:
    """The shape of a student without attention."""

    vocab_size: int
    rows: int  # in its table of token vectors
    width: int
    dilations: tuple[int, ...]  # one for each convolution
    int8: bool  # whether its graph multiplies in integers; the weights are int8 either way
    logit_scale: LogitScale = 1.0  # calibrates its logits; its doubt is that of the outputs without it
    bag: int = 0  # an embedder's: the width of a second table, whose weighted mean the head reads too
    normalize: bool = False  # whether its vectors are scaled to length 1


@dataclass(frozen=True)
class StoredStudent:
    """A folder's student, and when it defers to the encoder."""

    spec: StudentSpec
    threshold: float | None  # the doubt above which the encoder answers; None if it never does
    encoder_length_limit: int  # a student alone can read longer rows than the encoder that the folder keeps
    queries_only: bool = False  # it answers an embedder's queries, and the encoder all other texts


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A model's task and labels, how it reads text, and what it was trained on."""

    format_version: int = PLAIN_VERSION
    task: TaskName = DEFAULT_TASK
    labels: list[str]  # stored only as config.json's id2label, where other tools look for them too
    max_length: int  # in tokens; without `windows`, longer rows are truncated
    length_limit: int  # the most tokens that the model has positions for
    windows: Windows | None = None  # in which a document is read to its end
    cut_length: int | None = None  # with `windows`: a --max-length at which rows are truncated all the same
    embedding: EmbeddingSettings | None = None  # an embedder's, which has no `labels`
    rerank_activation: str | None = None  # a cross-encoder's class of torch.nn; stored only in config.json
    columns: Columns | None = None  # this and the next two are None for a model that was trained elsewhere
    held_out: HeldOut | None = None
    trained_texts: TrainedTexts | None = None
    positive_label: str | None = None  # of two classes, the one whose f1 is reported
    by_character: bool = False  # a tagger that was trained on single characters
    segmentation: Segmentation | None = None  # a tagger's, if it is known how its training file was divided
    split_text: bool = False  # each text is cut into a pair
    layout: LayoutName | None = None
    separator: str | None = None
    fixed_vectors: bool = False  # the word embeddings are a user's own, and training leaves them alone
    student: StoredStudent | None = None
    logit_scale: LogitScale = 1.0  # by which calibration has multiplied the weights of the encoder's head
    abstention: Abstention | None = None
    label_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5  # of several labels: the score at a logit of 0

    @property
    def schema(self) -> Schema:
        """The schema with which to read data files for this model."""
        words = self.segmentation or Segmentation.assumed(by_character=self.by_character)
        return Schema(self.columns, self.task, self.labels, self.layout, self.separator, words, self.by_character)

    @property
    def takes_pairs(self) -> bool:
        return self.split_text or (self.columns is not None and len(self.columns.text) == 2)

    @property
    def joins_fields(self) -> bool:
        """Whether a text is joined from several columns, other than by a layout."""
        return self.columns is not None and not self.layout and len(self.columns.fields) > len(self.columns.text)

    @property
    def has_thresholds(self) -> bool:
        """Whether scores or answers depend on a threshold that the logits do not hold."""
        return bool(self.abstention) or self.label_threshold != Manifest.label_threshold

    @property
    def truncation(self) -> int:
        """The length at which the tokenizer cuts a row."""
        return (self.cut_length or UNCUT) if self.windows else self.max_length

    def make_task(self, layout: LayoutName | None = None) -> Task:
        """Build the model's task. A `layout` replaces the stored one in the choice of metrics."""
        if self.embedding:
            return Embedding.of(self.embedding)
        layout = layout or self.layout
        first_metrics = LAYOUTS[layout].metrics if layout else ()
        segmentation = self.segmentation or Segmentation.assumed(by_character=self.by_character)
        task = task_class(self.task)(
            self.labels, self.by_character, self.split_text, first_metrics, self.positive_label, (), segmentation
        )
        return replace(task, abstention=self.abstention, label_threshold=self.label_threshold)

    def uncalibrated(self) -> "Manifest":
        """Return the manifest for a new head."""
        return replace(self, logit_scale=1.0, abstention=None, label_threshold=Manifest.label_threshold)

    def of_encoder(self) -> "Manifest":
        """Return the manifest without its student, for work that starts from the folder's encoder."""
        if not (student := self.student):
            return self
        return replace(self, student=None, length_limit=student.encoder_length_limit)

    def with_length(self, max_length: int | None) -> "Manifest":
        """Apply --max-length, if it is given, and refuse more than the model can read."""
        limit = MAX_TOKENS if self.windows else self.length_limit
        if max_length and max_length > limit:
            raise InputError(f"--max-length {max_length} is more than this model can read. Give at most {limit}.")
        if self.windows:
            return replace(self, cut_length=max_length or self.cut_length)
        return replace(self, max_length=max_length or self.max_length)


def trained_rows(examples: Examples, manifest: Manifest) -> tuple[np.ndarray, int]:
    """Mark the rows that the model may have been trained on, and estimate on how many it was."""
    if manifest.held_out and manifest.held_out.texts_fingerprint == fingerprint(examples.texts):
        seen = np.isin(np.arange(len(examples.texts)), manifest.held_out.rows, invert=True)
        return seen, int(seen.sum())
    trained, hashes = manifest.trained_texts or TrainedTexts(), text_hashes(examples.texts)
    return trained.contains(hashes), trained.estimate(hashes)


def read_manifest(folder: Path) -> Manifest | None:
    """Read a folder's manifest, or return None if bertsmith did not write the folder."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    stored = read_json(path)
    refuse_newer(path, stored.get("format_version"), FORMAT_VERSION)
    config = read_json(folder / "config.json")
    stored |= {"labels": class_labels(config), "rerank_activation": rerank_activation(config)}
    try:
        return TypeAdapter(Manifest).validate_python(stored)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f"{path} cannot be used ({first_error['loc'][0]}: {first_error['msg']}). Restore it, or upgrade bertsmith."
        ) from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    in_config = ("labels", "rerank_activation")
    write_json(folder / MANIFEST, {name: value for name, value in asdict(manifest).items() if name not in in_config})


def record_graph(folder: Path, graph: Path) -> None:
    """Store the checksum of the folder's model.onnx in its manifest, or None if it has no graph."""
    checksum = _checksum(graph) if graph.exists() else None
    write_json(folder / MANIFEST, read_json(folder / MANIFEST) | {GRAPH_CHECKSUM: checksum})


def owns_graph(folder: Path, graph: Path) -> bool:
    """Tell whether the model was saved with a graph, and refuse a `graph` whose checksum is not that one's."""
    stored = read_json(folder / MANIFEST)
    if GRAPH_CHECKSUM not in stored:  # 0.1.0 has only the list of its run's files
        with suppress(InputError, KeyError, TypeError):  # run.json need not be shipped
            return graph.name in read_json(folder / "run.json")["files"]
        return True
    if stored[GRAPH_CHECKSUM] and stored[GRAPH_CHECKSUM] != _checksum(graph):
        raise InputError(
            f"{graph} cannot be loaded: it is damaged, or belongs to another model than the files beside it. "
            "Export the model again, or copy the whole folder anew."
        )
    return bool(stored[GRAPH_CHECKSUM])


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def rerank_activation(config: Mapping[str, Any]) -> str | None:
    """Return the function that config.json names for a cross-encoder's scores, by today's key or the earlier one."""
    own = config.get("sentence_transformers")
    named = (isinstance(own, dict) and own.get("activation_fn")) or config.get("sbert_ce_default_activation_function")
    return str(named) if named else None


def class_labels(config: Mapping[str, Any]) -> list[str]:
    """Return the labels of config.json's id2label, in the order of their ids."""
    if not isinstance(stored := config.get("id2label") or {}, dict):
        raise InputError('The id2label of config.json must map numbers to names. Write it as in {"0": "billing"}.')
    names = {str(index): str(name) for index, name in stored.items()}
    return [names.get(str(index), f"LABEL_{index}") for index in range(len(names))]
