"""The weights that training changes: only the embedding rows in use, as they are now and at the best score."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.distributed.world import State
from bertsmith.errors import InputError
from bertsmith.model.network import WordEmbeddings
from bertsmith.training.optimizer import trainable

WORDS = "encoder.embeddings.words.weight"


class UsedRows(nn.Module):
    """The word embeddings' rows that the data uses. The others get no gradient, so AdamW would only decay them."""

    def __init__(self, embeddings: WordEmbeddings, token_ids: np.ndarray) -> None:
        super().__init__()
        table = embeddings.words.get_parameter("weight")
        self._rows = torch.from_numpy(np.unique(token_ids)).to(table.device, torch.int64)
        # An id that was not announced gets an index out of range: an error, not a wrong row.
        self._slots = torch.full((len(table),), len(self._rows), device=table.device)
        self._slots[self._rows] = torch.arange(len(self._rows), device=table.device)
        self.weight = nn.Parameter(table.detach()[self._rows], table.requires_grad)
        self._replaced = embeddings, embeddings.words  # in a tuple, where nn.Module does not look for weights
        embeddings.words = self

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(self._slots[ids], self.weight)

    @torch.no_grad()
    def restore(self, decay: float) -> None:
        """Put the whole table back. `decay` is the product of 1 - lr * weight decay over the steps taken."""
        embeddings, words = self._replaced
        embeddings.words = words
        if self.weight.requires_grad:
            words.get_parameter("weight").mul_(decay).index_copy_(0, self._rows, self.weight)


class Weights:
    """A network's trainable parameters and its buffers, as a component of a checkpoint."""

    def __init__(self, network: nn.Module) -> None:
        self._live = {name: each.detach() for name, each in [*trainable(network).items(), *network.named_buffers()]}

    def state_dict(self) -> State:
        return self._live

    def load_state_dict(self, state: State) -> None:
        if _shapes(state) != _shapes(self._live):
            raise InputError("The checkpoint holds weights of other shapes than --model has now.")
        for name, weight in self._live.items():
            weight.copy_(state[name])


class Best:
    """The weights that scored highest. Of equal scores the later wins, having seen more data."""

    def __init__(self, weights: Weights) -> None:
        self.step, self._score = 0, -math.inf
        self.misses = 0  # evaluations in a row without a strictly better score
        self._weights = weights
        self._copies: dict[str, Tensor] = {}

    def offer(self, step: int, score: float) -> None:
        """Keep a copy of the current weights, if their score is the best so far."""
        self.misses = 0 if score > self._score or not step else self.misses + 1
        if score >= self._score:
            self.step, self._score = step, score
            self._keep(self._weights.state_dict())

    def restore(self) -> None:
        """Load the best weights into the network, and free their copy."""
        if self._copies:
            self._weights.load_state_dict(self._copies)
            self._copies.clear()

    def state_dict(self) -> State:
        return {"step": self.step, "score": self._score, "misses": self.misses, **self._copies}

    def load_state_dict(self, state: State) -> None:
        self.step, self._score, self.misses = state["step"], state["score"], state["misses"]
        self._keep({name: value for name, value in state.items() if isinstance(value, Tensor)})

    def _keep(self, weights: State) -> None:
        self._copies.clear()  # first, so that two copies are never alive at once
        self._copies |= {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _shapes(weights: State) -> State:
    return {name: weight.shape for name, weight in weights.items()}
