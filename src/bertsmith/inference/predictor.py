"""Turns texts into predictions, through either backend."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import call
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from tokenizers import Tokenizer

from bertsmith.choices import LayoutName
from bertsmith.data.batching import CHUNK_ROWS, prefetch_one
from bertsmith.data.examples import Text, TextRow, Words
from bertsmith.data.formats.json.records import SURROGATE
from bertsmith.data.formats.records import is_missing
from bertsmith.data.tokens import Tokens, limit_length, locate_rows, report_cut, with_word_cache
from bertsmith.errors import InputError
from bertsmith.flags import validate
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.inputs import in_large_chunks, stream_table, write_temporary_files
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.session import BatchMap, Goal, Session
from bertsmith.options import DataOptions
from bertsmith.results import Answer, Predictions
from bertsmith.tasks.base import Dataset, Task, task_wording

log = logging.getLogger(__name__)

FIRST_CHUNK_ROWS = 256  # the other cores are idle until it is tokenized
IN_MEMORY = "data (in memory)"

Decode = Callable[[np.ndarray, Dataset, Sequence[Text]], Sequence[Any]]  # as `Task.decode`


class Runnable(Protocol):
    """A network of either backend."""

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Group rows of like length, in the size that runs fastest."""

    def logits(self, tokens: Tokens) -> np.ndarray:
        """Return the logits [answers, classes] of one batch."""


def run(
    network: Runnable, tokens: Tokens, keep: Callable[[np.ndarray], np.ndarray] = np.asarray, batch_map: BatchMap = map
) -> np.ndarray:
    """Run rows of like length together, and return their logits in the rows' own order.

    `keep` reduces each batch's logits: with many classes, those of a large file would not fit into memory.
    `batch_map` can deal the batches out to threads or processes. They stay the same, so the results do too.
    """
    batches = network.batches(tokens.lengths)
    return _restore_order(batch_map(lambda rows: keep(network.logits(tokens.take(rows))), batches), batches, tokens)


def _submit(network: Runnable, tokens: Tokens, batch_map: BatchMap) -> Callable[[], np.ndarray]:
    """Start to run a chunk of rows, and return a function that waits for their logits."""
    if not isinstance(network, Session):
        return lambda: run(network, tokens)
    if len(tokens) == 1:  # sorting would take longer than a small graph does
        return network.prepare(tokens)
    batches = network.batches(tokens.lengths)
    # Padded here: a worker would wait for the interpreter's lock after each numpy call, while the caller tokenizes.
    results = batch_map(call, [network.prepare(tokens.take(rows)) for rows in batches])
    return lambda: _restore_order(results, batches, tokens)


def _restore_order(results: Iterable[np.ndarray], batches: Sequence[np.ndarray], tokens: Tokens) -> np.ndarray:
    """Join the results of the batches in the order of the rows."""
    batched = np.concatenate(list(results))
    ordered = np.empty_like(batched)
    ordered[tokens.answer_indices(np.concatenate(batches))] = batched
    return ordered


def make_batch_map(network: Runnable) -> AbstractContextManager[BatchMap]:
    """Open the `map` that runs a network's batches. PyTorch stays in the caller's thread, whose settings it has."""
    return network.parallel_map() if isinstance(network, Session) else nullcontext(map)


class LoadedModel(NamedTuple):
    network: Runnable
    tokenizer: Tokenizer
    manifest: Manifest


def assemble_model(
    network: Runnable | Path | bytes, tokenizer: Tokenizer, manifest: Manifest, goal: Goal = "both"
) -> LoadedModel:
    """Make a network or an ONNX graph ready to predict. The tokenizer becomes the model's, and is set to its length."""
    limit_length(tokenizer, manifest.truncation, pair=manifest.takes_pairs)
    if isinstance(network, Path | bytes):
        network = Session(network, goal=goal, max_length=manifest.max_length)
    return LoadedModel(network, cast(Tokenizer, with_word_cache(tokenizer)), manifest)


def make_predictor(graph: Path | bytes, tokenizer: Tokenizer, manifest: Manifest) -> "Predictor":
    """Return the predictor that `load` would give for a folder with these contents. `tokenizer` is left unchanged.

    A predictor remembers the words that it has tokenized, so time it on texts that it has not seen.
    """
    return Predictor(assemble_model(graph, deepcopy(tokenizer), manifest))


class Chunk(NamedTuple):
    """Rows that are tokenized and sorted into batches together."""

    texts: Sequence[object]  # as `Predictor.predict` takes them
    place: Callable[[int], str]  # names a row in messages

    @classmethod
    def of(cls, rows: Sequence[TextRow]) -> "Chunk":
        texts = [text[0] if len(text) == 1 and not isinstance(text, Words) else text for text, _, _ in rows]
        return cls(texts, lambda index: rows[index].place)


def choose_answers(task: Task, top_k: int | None, *, for_file: bool = True) -> tuple[Decode, tuple[str, ...]]:
    """Return the function that makes predictions of logits, and the names of their fields.

    A file has the column `abstain` only if the model has a threshold, since programs may count on the columns' places.
    """
    abstains = bool(task.abstention) if for_file else task.can_abstain
    fields, with_top = task_wording(task.name).headings + ("abstain",) * abstains, task.with_top
    if top_k is None:
        return task.decode, fields
    if with_top is None:
        raise InputError(f"--top-k ranks a row's labels, and a model for {task.name} gives none. Leave it out.")
    if not isinstance(top_k, int | np.integer) or top_k < 1:
        raise InputError(f"--top-k {top_k!r:.80}: give a whole number from 1.")
    return lambda logits, *rest: with_top(task.decode(logits, *rest), logits, top_k), (*fields, "top")


@dataclass
class CutRows:
    """Counts the rows that were cut at the model's length, so that many chunks get one warning."""

    cut: int = 0
    rows: int = 0

    def report(self, source: str, manifest: Manifest) -> None:
        report_cut(source, self.cut, self.rows, manifest.truncation)
        self.cut = self.rows = 0


def predict_chunks(
    model: LoadedModel,
    task: Task,
    chunks: Iterable[Chunk],
    *,
    prefetch: bool,
    decode: Decode | None = None,
    cuts: CutRows | None = None,
) -> Iterator[list[Any]]:
    """Yield each chunk's predictions, or what another `decode` than the task's makes of its logits.

    With `prefetch`, the next chunk is read and tokenized while the model runs, so predictions wait for it to arrive.
    A caller that gives `cuts` reports them itself.
    """
    network, tokenizer, manifest = model
    tally = cuts or CutRows()

    def report_cuts() -> None:
        if not cuts:
            tally.report("The input", manifest)

    def submit(chunk: Chunk, batch_map: BatchMap) -> Callable[[], list[Answer]]:
        rows = _parse_rows(chunk, task, manifest)
        with locate_rows(chunk.place):
            data = task.unlabelled(tokenizer, rows)
        tally.cut += data.truncated
        tally.rows += len(rows)
        if not prefetch:  # a pipe may never end
            report_cuts()
        if not data.tokens.lengths.all():  # only a tokenizer that adds no special tokens leaves a row with none
            place = chunk.place(int(data.example_ids[data.tokens.lengths.argmin()]))
            raise InputError(f"{place} has no tokens, so this model cannot answer it. Leave it out.")
        logits = _submit(network, data.tokens, batch_map)
        return lambda: list((decode or task.decode)(check_classes(logits()), data, rows))

    def check_classes(logits: np.ndarray) -> np.ndarray:
        if not manifest.embedding and logits.shape[1] != len(manifest.labels):
            raise InputError(
                f"The model has {logits.shape[1]} classes. Name each of them in its config.json's id2label."
            )
        return logits

    with make_batch_map(network) as batch_map:
        submitted = (submit(chunk, batch_map) for chunk in chunks)
        for wait in prefetch_one(submitted) if prefetch else submitted:
            yield wait()
    report_cuts()


def _parse_rows(chunk: Chunk, task: Task, manifest: Manifest) -> list[Text]:
    """Check that the model takes each row, and return them as a file's rows are read."""
    sizes = [len(manifest.columns.text)] if manifest.columns else [1, 2]
    if (task.per_token or 1 in sizes) and set(map(type, chunk.texts)) == {str}:
        texts = cast(Sequence[str], chunk.texts)
        if not any(SURROGATE.search(text) for text in texts if not text.isascii()):
            return list(zip(texts if task.per_token else map(str.strip, texts)))

    def parse(index: int, text: object) -> Text:
        strings = tuple(text) if isinstance(text, list | tuple | np.ndarray) else (text,)
        if not (task.per_token or len(strings) in sizes) or not all(isinstance(each, str) for each in strings):
            kinds = " or ".join(("a string", "a pair of strings")[size - 1] for size in sizes)
            expected = "a string or a list of words" if task.per_token else kinds
            raise InputError(f"This model takes {expected} for each row, not {text!r:.80}.")
        if surrogate := SURROGATE.search("".join(strings)):
            raise InputError(
                f"{chunk.place(index)} holds {surrogate[0]!a}, which is half of a surrogate pair and no character. "
                "Remove it, or read the text again in the encoding that it was saved in."
            )
        if task.per_token:
            return strings if isinstance(text, str) else Words(strings)
        return tuple(map(str.strip, strings))

    if missing := [index for index, text in enumerate(chunk.texts) if is_missing(text)]:
        log.warning(f"{chunk.place(missing[0])} is missing. Such rows are answered as empty texts.")
    empty = ("",) * sizes[0] if not task.per_token else ""
    return [parse(index, empty if is_missing(text) else text) for index, text in enumerate(chunk.texts)]


class Predictor:
    """A loaded model."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._task, self._has_run = model, model.manifest.make_task(), False
        self._answers = choose_answers(self._task, None, for_file=False)

    @property
    def labels(self) -> list[str]:
        return list(self._model.manifest.labels)

    @property
    def task(self) -> str:
        return self._model.manifest.task

    def predict(
        self,
        texts: Iterable[Any] | os.PathLike[str],
        *,
        top_k: int | None = None,
        text: str | int | Sequence[str | int] | None = None,
        no_header: bool | None = None,
        encoding: str | None = None,
        layout: LayoutName | None = None,
    ) -> Predictions:
        """Return a prediction for each text, each (first, second) pair, or each list of words to tag.

        Dicts, a frame, a dataset or a `Path` are read as `bertsmith.predict` reads them. A string is always a text.
        """
        decode, fields = self._answers if top_k is None else choose_answers(self._task, top_k, for_file=False)
        rows: Any = [texts] if isinstance(texts, str) else texts
        if not isinstance(rows, list) and not _is_table(rows):
            rows = list(rows)
        reading = {"text": text, "no_header": no_header, "encoding": encoding, "layout": layout}
        given = {name: value for name, value in reading.items() if value is not None}
        if not isinstance(rows, list) or (rows and isinstance(rows[0], Mapping)):
            answers = self._answer_table(rows, validate(DataOptions, given) if given else DataOptions(), decode)
        elif given and rows:
            raise InputError(f"{', '.join(given)} is for a table, and these are texts. Give a file as a pathlib.Path.")
        else:
            answers = self._answer_texts(rows, decode)
        predictions = Predictions(answers, fields)
        if not isinstance(texts, list):
            predictions._keep_index(texts)
        return predictions

    def _answer_texts(self, rows: list[Any], decode: Decode) -> list[Answer]:
        def chunk(bounds: tuple[int, int]) -> Chunk:
            return Chunk(rows[slice(*bounds)], lambda index: f"Text {bounds[0] + index + 1}")

        ends = [*range(FIRST_CHUNK_ROWS, len(rows) - FIRST_CHUNK_ROWS // 2, CHUNK_ROWS), len(rows)] if rows else []
        # tokenizers reads its number of threads at first use.
        with nullcontext() if self._has_run else preserve_global_state():
            self._has_run |= bool(rows)
            return self._answer(map(chunk, pairwise([0, *ends])), decode)

    def _answer_table(self, data: Any, options: DataOptions, decode: Decode) -> list[Answer]:
        if isinstance(data, Sized) and not len(data):  # a batch may be empty
            return []
        path = Path(data).expanduser().absolute() if isinstance(data, os.PathLike) else None
        with preserve_global_state(), write_temporary_files({} if path else {IN_MEMORY: data}):
            _, rows = stream_table(path or IN_MEMORY, options, self._model.manifest.schema)
            return self._answer(map(Chunk.of, in_large_chunks(rows)), decode)

    def _answer(self, chunks: Iterable[Chunk], decode: Decode) -> list[Answer]:
        return list(chain.from_iterable(predict_chunks(self._model, self._task, chunks, prefetch=True, decode=decode)))


def _is_table(data: object) -> bool:
    """Tell a file, a frame or a dataset from rows. A Series has an attribute for each label of its index."""
    kind = type(data)
    return isinstance(data, os.PathLike | Mapping) or hasattr(kind, "columns") or hasattr(kind, "column_names")
