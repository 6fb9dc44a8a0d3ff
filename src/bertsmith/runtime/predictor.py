"""From texts to labels, through either backend."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.order import by_length
from bertsmith.data.tokens import Tokens, tokenize
from bertsmith.errors import InputError
from bertsmith.results import Prediction
from bertsmith.runtime.manifest import Manifest
from bertsmith.scoring.classification import probabilities


class Network(Protocol):
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[rows, classes] for one batch."""


def all_logits(network: Network, tokens: Tokens) -> np.ndarray:
    """Runs rows of like length together, and answers in the rows' own order."""
    batches = by_length(tokens.lengths)
    logits = np.concatenate([network.logits(tokens.take(rows)) for rows in batches])
    return logits[np.argsort(np.concatenate(batches))]


class Parts(NamedTuple):
    network: Network
    tokenizer: Tokenizer
    manifest: Manifest


class Predictor:
    """A loaded classifier."""

    def __init__(self, parts: Parts) -> None:
        self._network, self._tokenizer, self._manifest = parts

    @property
    def labels(self) -> list[str]:
        return list(self._manifest.labels)

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[Prediction]:
        """One prediction for each text, or for each (first, second) pair."""
        if hasattr(texts, "columns") or isinstance(texts, Mapping):  # these iterate over their columns' names
            raise InputError('predict takes the texts themselves. Give it one column, such as table["text"].')
        rows = [self._row(text) for text in ([texts] if isinstance(texts, str) else texts)]
        if not rows:
            return []
        scores = probabilities(all_logits(self._network, tokenize(self._tokenizer, rows)))
        if scores.shape[1] != len(self._manifest.labels):
            raise InputError(
                f"The model has {scores.shape[1]} classes. Name each of them in its config.json's id2label."
            )
        best = zip(scores.argmax(1).tolist(), scores.max(1).tolist(), strict=True)
        return [Prediction(self._manifest.labels[index], score) for index, score in best]

    def _row(self, text: object) -> tuple[str, ...]:
        row = tuple(text) if isinstance(text, list | tuple) else (text,)
        sizes = (len(self._manifest.columns.text),) if self._manifest.columns else (1, 2)
        if len(row) not in sizes or not all(isinstance(part, str) for part in row):
            wanted = " or ".join(("a string", "a pair of strings")[size - 1] for size in sizes)
            raise InputError(f"This model takes {wanted} for each row, not {text!r:.80}.")
        return tuple(part.strip() for part in row)  # as files are read
