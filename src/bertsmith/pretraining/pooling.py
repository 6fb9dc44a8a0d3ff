"""Pools token states into one vector for each row."""

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.choices import Pooling
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.kernels.attention import send
from bertsmith.model.io.folder import Model
from bertsmith.model.io.sentence_transformers import Mode, Pipeline
from bertsmith.model.packed import Packed
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.pretraining.objectives.heads import PROJECTION_SIZE, QuickThoughtsHead


def heads_for(pooling: Pooling) -> list[str]:
    """List the objectives whose heads a pooling needs."""
    return ["rg"] if pooling == "projection" else []


def dimensions(network: PretrainingNetwork, pooling: Pooling) -> int:
    return PROJECTION_SIZE if pooling == "projection" else network.spec.hidden_size


def pool(states: Tensor, tokens: Tokens, mode: Mode, skipped: int = 0) -> Tensor:
    """Reduce states [tokens, hidden] to [rows, hidden], without the first `skipped` tokens of each row."""
    device, positions = states.device, tokens.positions
    firsts = np.minimum(skipped, tokens.lengths - 1)  # [rows]; the last token always counts
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, send(tokens.starts + (firsts if mode == "cls" else tokens.lengths - 1), device))
    rows = np.arange(len(tokens)).repeat(tokens.lengths)  # [tokens]
    included = positions >= firsts[rows]
    zeros = states.new_zeros(len(tokens), states.shape[1])
    if mode == "max":
        index = send(rows[included], device)[:, None].expand(-1, states.shape[1])
        return zeros.scatter_reduce(
            0, index, states[send(np.flatnonzero(included), device)], "amax", include_self=False
        )
    weights = included * (positions + 1 if mode == "weightedmean" else 1)
    totals = send(np.add.reduceat(weights, tokens.starts), device)[:, None]  # [rows, 1]
    sums = zeros.index_add(0, send(rows, device), states * send(weights, device)[:, None])
    return sums / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


def pool_embeddings(network: PretrainingNetwork, states: Tensor, tokens: Tokens, pooling: Pooling) -> Tensor:
    """Pool to [rows, dimensions] as --pooling says. Except for the mean, the first tokens' states are enough."""
    device = states.device
    if pooling == "mean":
        return pool(states, tokens, "mean")
    first = states if len(states) == len(tokens) else states.index_select(0, send(tokens.starts, device))
    if pooling == "first":
        return first
    head = network.heads["rg"]
    assert isinstance(head, QuickThoughtsHead)
    return head.project(network.pool(first))


def embed_tokens(network: PretrainingNetwork, tokens: Tokens, pooling: Pooling) -> Tensor:
    """Encode and pool a batch, [rows, dimensions]."""
    states = network.encoder(Packed.of(tokens, network.device), first_only=pooling != "mean")
    return pool_embeddings(network, states, tokens, pooling)


class PooledEncoder(nn.Module):
    """Embeds texts with the pooling that --pooling names."""

    def __init__(self, model: Model, pooling: Pooling) -> None:
        super().__init__()
        self.network, self.pooling = PretrainingNetwork(model, heads_for(pooling)), pooling
        self.dimensions = dimensions(self.network, pooling)
        if self.network.new:
            raise InputError(
                f"{model.name} has no trained projection. Use --pooling mean or first, or pretrain it with rg."
            )

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> np.ndarray:
        """Return the embeddings, [rows, dimensions]. `run` calls any network by this name."""
        return embed_tokens(self.network, tokens, self.pooling).cpu().numpy()


class SentenceEncoder(nn.Module):
    """Embeds texts with a sentence-transformers model's own pooling and layers."""

    def __init__(self, model: Model, pipeline: Pipeline, prompt_tokens: int) -> None:
        super().__init__()
        self.network, self.layers = PretrainingNetwork(model, []), nn.Sequential(*pipeline.layers)
        self.dimensions, self._modes = pipeline.dimensions, pipeline.modes
        self.pooling = "+".join("first" if mode == "cls" else mode for mode in pipeline.modes)
        self._skipped = 0 if pipeline.include_prompt else prompt_tokens

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> np.ndarray:
        """Return the embeddings, [rows, dimensions]."""
        if self._modes == ("cls",) and not self._skipped:  # this saves most of the last layer
            embeddings = embed_tokens(self.network, tokens, "first")
        else:
            states = self.network.encoder(Packed.of(tokens, self.network.device))
            embeddings = torch.cat([pool(states, tokens, mode, self._skipped) for mode in self._modes], 1)
        return self.layers(embeddings)[:, : self.dimensions].cpu().numpy()
