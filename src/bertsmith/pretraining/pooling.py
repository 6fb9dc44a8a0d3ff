"""One vector for each row."""

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.kernels.attention import send
from bertsmith.model.folder import Model
from bertsmith.model.packed import Packed
from bertsmith.options import Pooling
from bertsmith.pretraining.heads import PROJECTION_SIZE, QuickThoughts
from bertsmith.pretraining.network import Network


def heads_for(pooling: Pooling) -> list[str]:
    return ["rg"] if pooling == "projection" else []


def dimensions(network: Network, pooling: Pooling) -> int:
    return PROJECTION_SIZE if pooling == "projection" else network.spec.hidden_size


def pooled(network: Network, states: Tensor, tokens: Tokens, pooling: Pooling) -> Tensor:
    """[rows, dimensions], from the states of all tokens or, if that is all that `pooling` reads, of the first ones."""
    device = states.device
    if pooling == "mean":
        rows = send(np.arange(len(tokens)).repeat(tokens.lengths), device)
        sums = states.new_zeros(len(tokens), states.shape[1]).index_add(0, rows, states)
        return sums / send(tokens.lengths, device)[:, None]
    first = states if len(states) == len(tokens) else states.index_select(0, send(tokens.starts, device))
    if pooling == "first":
        return first
    head = network.heads["rg"]
    assert isinstance(head, QuickThoughts)
    return head.project(network.pool(first))


def vectors(network: Network, tokens: Tokens, pooling: Pooling) -> Tensor:
    states = network.encoder(Packed.of(tokens, network.device), first_only=pooling != "mean")
    return pooled(network, states, tokens, pooling)


class Pooled(nn.Module):
    def __init__(self, model: Model, pooling: Pooling) -> None:
        super().__init__()
        self.network, self._pooling = Network(model, heads_for(pooling)), pooling
        self.dimensions = dimensions(self.network, pooling)
        if self.network.new:
            raise InputError(
                f"{model.name} has no trained projection. Use --pooling mean or first, or pretrain it with rg."
            )

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[rows, dimensions], under the name by which `run` asks any network."""
        return vectors(self.network, tokens, self._pooling).cpu().numpy()
