"""From texts to answers, through either backend."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.batching import CHUNK_ROWS, by_length, one_ahead
from bertsmith.data.examples import Text, Words
from bertsmith.data.formats.json_records import SURROGATE
from bertsmith.data.tokens import Tokens, naming_rows
from bertsmith.errors import InputError
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.session import Session
from bertsmith.results import Answer
from bertsmith.tasks.base import Task

Spread = Callable[..., Iterable[np.ndarray]]  # as `map`


class Runnable(Protocol):
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[answers, classes] for one batch."""


def run(
    network: Runnable,
    tokens: Tokens,
    keep: Callable[[np.ndarray], np.ndarray] = np.asarray,
    spread: Spread = map,
) -> np.ndarray:
    """Runs rows of like length together, and answers in the rows' own order, with the logits or what `keep` makes
    of them: with many classes, all the logits of a large file would not fit into memory.

    `spread` can deal the batches out to threads or processes. They stay the same batches, so the answers do too.
    """
    return _start(network, tokens, keep, spread)()


def _start(
    network: Runnable, tokens: Tokens, keep: Callable[[np.ndarray], np.ndarray], spread: Spread
) -> Callable[[], np.ndarray]:
    """Hands out the batches. The function that it returns waits for them."""
    batches = (network.batches if isinstance(network, Session) else by_length)(tokens.lengths)
    kept = spread(lambda rows: keep(network.logits(tokens.take(rows))), batches)
    return lambda: np.concatenate(list(kept))[np.argsort(tokens.answers_of(np.concatenate(batches)))]


@contextmanager
def spreading(network: Runnable) -> Iterator[Spread]:
    """Over a session's lanes. PyTorch stays in the caller's thread, whose settings and device it has."""
    with network.lanes() if isinstance(network, Session) else nullcontext() as lanes:
        yield lanes.map if lanes else map


class LoadedModel(NamedTuple):
    network: Runnable
    tokenizer: Tokenizer
    manifest: Manifest


class Chunk(NamedTuple):
    texts: Sequence[object]  # as `Predictor.predict` takes them
    place: Callable[[int], str]  # of each, for messages


def answer(parts: LoadedModel, chunks: Iterable[Chunk], *, ahead: bool) -> Iterator[list[Answer]]:
    """With `ahead`, the next chunk is read and tokenized while the model runs, so answers wait for it to arrive."""
    network, tokenizer, manifest = parts
    task = manifest.make_task()

    def start(chunk: Chunk, spread: Spread) -> Callable[[], list[Answer]]:
        rows = _rows(chunk, task, manifest)
        with naming_rows(chunk.place):
            data = task.unlabelled(tokenizer, rows)
        logits = _start(network, data.tokens, checked, spread)
        return lambda: list(task.decode(logits(), data, rows))

    def checked(logits: np.ndarray) -> np.ndarray:
        if logits.shape[1] != len(manifest.labels):
            raise InputError(
                f"The model has {logits.shape[1]} classes. Name each of them in its config.json's id2label."
            )
        return logits

    with spreading(network) if ahead else nullcontext(map) as spread:
        started = (start(chunk, spread) for chunk in chunks)
        for finish in one_ahead(started) if ahead else started:
            yield finish()


def _rows(chunk: Chunk, task: Task, manifest: Manifest) -> list[Text]:
    sizes = [len(manifest.columns.text)] if manifest.columns else [1, 2]
    wanted = " or ".join(("a string", "a pair of strings")[size - 1] for size in sizes)

    def row(index: int, text: object) -> Text:
        parts = tuple(text) if isinstance(text, list | tuple) else (text,)
        if not (task.per_token or len(parts) in sizes) or not all(isinstance(part, str) for part in parts):
            takes = "a string or a list of words" if task.per_token else wanted
            raise InputError(f"This model takes {takes} for each row, not {text!r:.80}.")
        if found := SURROGATE.search("".join(parts)):
            raise InputError(
                f"{chunk.place(index)} holds {found[0]!a}, which is half of a surrogate pair and no character. "
                "Remove it, or read the text again in the encoding that it was saved in."
            )
        if task.per_token:
            return parts if isinstance(text, str) else Words(parts)
        return tuple(map(str.strip, parts))  # as files are read

    return [row(index, text) for index, text in enumerate(chunk.texts)]


class Predictor:
    """A loaded model."""

    def __init__(self, parts: LoadedModel) -> None:
        self._parts, self._has_run = parts, False

    @property
    def labels(self) -> list[str]:
        return list(self._parts.manifest.labels)

    @property
    def task(self) -> str:
        return self._parts.manifest.task

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[Any]:
        """One answer, of the task's kind, for each text, each (first, second) pair, or each list of words to tag."""
        if hasattr(texts, "columns") or isinstance(texts, Mapping):  # these iterate over their columns' names
            raise InputError('predict takes the texts themselves. Give it one column, such as table["text"].')
        given = [texts] if isinstance(texts, str) else list(texts)

        def chunk(first: int) -> Chunk:
            return Chunk(given[first : first + CHUNK_ROWS], lambda index: f"Text {first + index + 1}")

        chunks = map(chunk, range(0, len(given), CHUNK_ROWS))
        with (
            nullcontext() if self._has_run else preserve_global_state()
        ):  # tokenizers reads its number of threads at first use
            self._has_run |= bool(given)
            return [each for answers in answer(self._parts, chunks, ahead=len(given) > CHUNK_ROWS) for each in answers]
