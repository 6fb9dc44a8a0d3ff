"""From texts to answers, through either backend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Text, Words
from bertsmith.data.order import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.runtime.manifest import Manifest


class Network(Protocol):
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[answers, classes] for one batch."""


def run(
    network: Network,
    tokens: Tokens,
    keep: Callable[[np.ndarray], np.ndarray] = np.asarray,
    spread: Callable[..., Iterable[np.ndarray]] = map,
) -> np.ndarray:
    """Runs rows of like length together, and answers in the rows' own order, with the logits or what `keep` makes
    of them: with many classes, all the logits of a large file would not fit into memory.

    `spread` can deal the batches out to processes. They stay the same batches, so the answers do too.
    """
    batches = by_length(tokens.lengths)
    kept = np.concatenate(list(spread(lambda rows: keep(network.logits(tokens.take(rows))), batches)))
    return kept[np.argsort(tokens.answers_of(np.concatenate(batches)))]


class Parts(NamedTuple):
    network: Network
    tokenizer: Tokenizer
    manifest: Manifest


class Predictor:
    """A loaded model."""

    def __init__(self, parts: Parts) -> None:
        self._network, self._tokenizer, self._manifest = parts
        self._task = parts.manifest.its_task()

    @property
    def labels(self) -> list[str]:
        return list(self._manifest.labels)

    @property
    def task(self) -> str:
        return self._task.name

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[Any]:
        """One answer, of the task's kind, for each text, each (first, second) pair, or each list of words to tag."""
        if hasattr(texts, "columns") or isinstance(texts, Mapping):  # these iterate over their columns' names
            raise InputError('predict takes the texts themselves. Give it one column, such as table["text"].')
        rows = [self._row(text) for text in ([texts] if isinstance(texts, str) else texts)]
        if not rows:
            return []
        data = self._task.unlabelled(self._tokenizer, rows)
        logits = run(self._network, data.tokens)
        if logits.shape[1] != len(self._manifest.labels):
            raise InputError(
                f"The model has {logits.shape[1]} classes. Name each of them in its config.json's id2label."
            )
        return list(self._task.predictions(logits, data, rows))

    def _row(self, text: object) -> Text:
        row = tuple(text) if isinstance(text, list | tuple) else (text,)
        if self._task.per_token:
            sizes, wanted = [len(row)], "a string or a list of words"
        else:
            sizes = [len(self._manifest.columns.text)] if self._manifest.columns else [1, 2]
            wanted = " or ".join(("a string", "a pair of strings")[size - 1] for size in sizes)
        if len(row) not in sizes or not all(isinstance(part, str) for part in row):
            raise InputError(f"This model takes {wanted} for each row, not {text!r:.80}.")
        if self._task.per_token:
            return row if isinstance(text, str) else Words(row)
        return tuple(part.strip() for part in row)  # as files are read
