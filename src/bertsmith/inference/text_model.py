"""What `bertsmith.load` returns: a predictor that also embeds and reranks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertsmith.errors import InputError
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.embedding.vectors import embed_texts
from bertsmith.inference.predictor import Predictor
from bertsmith.inference.ranking import can_rerank

# By the classes of torch.nn that a cross-encoder names.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Tanh": np.tanh,
}


@dataclass(frozen=True, slots=True)
class Rank:
    index: int  # of the text, among those that were given
    score: float


class TextModel(Predictor):
    """A loaded model. Its task decides which of `predict`, `embed` and `rerank` it can answer."""

    def embed(self, texts: Iterable[str], query: bool = False) -> np.ndarray:
        """Return a float32 array with a vector for each text: as a document to be found, or as a `query`."""
        rows = _as_list(texts)
        # tokenizers reads its number of threads at first use.
        with nullcontext() if self._has_run else preserve_global_state():
            self._has_run |= bool(rows)
            return embed_texts(self._model, rows, query=query)

    def rerank(self, query: str, texts: Iterable[str]) -> list[Rank]:
        """Score each text as an answer to the query, and return their indices and scores, best first."""
        manifest = self._model.manifest
        if not can_rerank(manifest):
            raise InputError(
                f"This model is for {manifest.task}, and cannot rerank: that takes one that gives a pair of texts "
                "one score, such as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        named = manifest.rerank_activation or "torch.nn.Sigmoid"
        if not (named.startswith("torch.") and (activation := ACTIVATIONS.get(named.rpartition(".")[2]))):
            raise InputError(
                f"The model's scores pass through {named:.80}, which bertsmith cannot run. predict gives its logits."
            )
        return rank(self.predict([(query, text) for text in _as_list(texts)]), activation)


def rank(predictions: Sequence[Any], activation: Callable[[np.ndarray], np.ndarray]) -> list[Rank]:
    """Order the texts by their values, since a sigmoid rounds to 0 and 1. Equal ones keep their order."""
    logits = np.array([each.value for each in predictions])
    order = np.argsort(-logits, kind="stable")
    return list(map(Rank, order.tolist(), activation(logits[order]).tolist()))


def _as_list(texts: Iterable[str]) -> list[str]:
    """List texts. A table is refused, which would give the names of its columns."""
    is_table = isinstance(texts, os.PathLike | Mapping) or {"columns", "column_names"} & set(dir(type(texts)))
    if is_table or not isinstance(texts, Iterable):
        raise InputError(f"Give a list of texts or one column, not a {type(texts).__name__}.")
    return [texts] if isinstance(texts, str) else list(texts)
