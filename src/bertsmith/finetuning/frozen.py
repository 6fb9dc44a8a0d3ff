"""What frozen layers make of a row never changes, so it is computed once where that saves time."""

import logging
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.batching import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.kernels.attention import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30


class FrozenBelow:
    """A classifier whose embeddings and lowest `layers` are frozen. They run without dropout."""

    def __init__(self, network: Classifier, layers: int, tokens: Tokens) -> None:
        sublayers = list(network.encoder.sublayers())
        self._network, self._tokens = network, tokens
        self._lower, self._upper = sublayers[: 2 * layers], sublayers[2 * layers :]
        _, self._first_only = self._lower[-1]
        self._shape = len(tokens) if self._first_only else len(tokens.ids), network.spec.hidden_size

    def logits(self, batch: Packed, rows: np.ndarray, *, repeats: bool) -> Tensor:
        """`batch` has the `rows` of the tokens. `repeats`: whether this process will see the average row again."""
        if repeats and 4 * np.prod(self._shape) <= MOST_BYTES:
            hidden = self._stored.index_select(0, self._places(rows))
        else:
            hidden = self._computed(batch)
        for sublayer, first_only in self._upper:
            hidden = sublayer(hidden, batch, first_only)
        return self._network.after_layers(hidden, batch)

    @cached_property
    def _stored(self) -> Tensor:
        """All at once, in batches that no step decides: a resumed run then rounds them alike."""
        stored = torch.empty(self._shape, device=self._network.device)
        log.info(f"Keeping the frozen layers' states, {stored.nbytes / 1e6:,.0f} MB")
        for rows in by_length(self._tokens.lengths, most_rows=256, most_tokens=1024):
            stored[self._places(rows)] = self._computed(Packed.of(self._tokens.take(rows), stored.device)).float()
        return stored

    def _places(self, rows: np.ndarray) -> Tensor:
        return send(rows if self._first_only else self._tokens.places_of(rows), self._network.device)

    @torch.no_grad()
    def _computed(self, batch: Packed) -> Tensor:
        hidden = self._network.encoder.embeddings.eval()(batch)
        for sublayer, first_only in self._lower:
            hidden = sublayer.eval()(hidden, batch, first_only)
        return hidden
