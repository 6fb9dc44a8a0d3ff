"""Caches the output of frozen layers, which never changes, where that saves time."""

import logging
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.batching import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30


class FrozenLayerCache:
    """Runs a classifier whose embeddings and lowest `layers` are frozen, and so have no dropout."""

    def __init__(self, network: Classifier, layers: int, tokens: Tokens) -> None:
        sublayers = list(network.encoder.sublayers())
        self._network, self._tokens = network, tokens
        self._lower, self._upper = sublayers[: 2 * layers], sublayers[2 * layers :]
        _, self._first_only = self._lower[-1]
        self._shape = len(tokens) if self._first_only else len(tokens.ids), network.spec.hidden_size

    def logits(self, batch: Packed, rows: np.ndarray, *, repeats: bool) -> Tensor:
        """Compute the logits of `batch`, which holds `rows`. The cache is used only if the data `repeats`."""
        if repeats and 4 * np.prod(self._shape) <= MOST_BYTES:
            hidden = self._cache.index_select(0, self._cache_indices(rows))
        else:
            hidden = self._run_frozen(batch)
        for sublayer, first_only in self._upper:
            hidden = sublayer(hidden, batch, first_only)
        return self._network.after_layers(hidden, batch)

    @cached_property
    def _cache(self) -> Tensor:
        """The states of all rows, computed in batches that no step decides, so that a resumed run rounds alike."""
        cache = torch.empty(self._shape, device=self._network.device)
        log.info(f"Keeping the frozen layers' states, {cache.nbytes / 1e6:,.0f} MB")
        for rows in by_length(self._tokens.lengths, max_rows=256, max_tokens=1024):
            cache[self._cache_indices(rows)] = self._run_frozen(
                Packed.of(self._tokens.take(rows), cache.device)
            ).float()
        return cache

    def _cache_indices(self, rows: np.ndarray) -> Tensor:
        return send(rows if self._first_only else self._tokens.token_indices(rows), self._network.device)

    @torch.no_grad()
    def _run_frozen(self, batch: Packed) -> Tensor:
        hidden = self._network.encoder.embeddings.eval()(batch)
        for sublayer, first_only in self._lower:
            hidden = sublayer.eval()(hidden, batch, first_only)
        return hidden
