"""The encoder with pooling and the layers after it. Its logits are a vector for each row."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Spec
from bertsmith.registry import VECTOR_TASK
from bertsmith.tasks.embedding.settings import EmbeddingSettings, Layer, Mode, layer_widths

LEAST_NORM = 1e-12


class Embedder(Classifier):
    """A classifier whose `head_inputs` are pooled states, and whose `head` is a sequence of layers, or of none."""

    def __init__(self, spec: Spec, settings: EmbeddingSettings) -> None:
        """Build the network on the meta device. Its weights have no values until `assign`."""
        first_only = settings.modes == ("cls",) and settings.include_prompt
        widths = layer_widths(spec.hidden_size, settings.modes, settings.layers)
        spec = replace(spec, task=VECTOR_TASK, windows=None, mean_pooling=not first_only)
        super().__init__(spec, min(settings.dimensions, widths[-1]))
        self.settings, self.pooler, self.pooler_norm = replace(settings, dimensions=self.outputs), None, nn.Identity()
        self.head = nn.Sequential(*map(make_layer, settings.layers, widths))  # type: ignore[assignment]

    def with_spec(self, spec: Spec) -> "Embedder":
        return Embedder(spec, self.settings)

    def head_inputs(self, hidden: Tensor, batch: Packed) -> Tensor:
        return batch.first_tokens(hidden) if self.spec.first_only else pool(hidden.float(), batch, self.settings.modes)

    def top(self, states: Tensor) -> Tensor:
        return super().top(states)[:, : self.outputs]


def pool(states: Tensor, batch: Packed, modes: Sequence[Mode]) -> Tensor:
    """Reduce states [tokens, hidden] to [rows, modes * hidden], without the tokens of the batch's prompts."""
    rows, firsts = batch.row_of_token, batch.first
    lasts = torch.cat([firsts[1:], firsts.new_full((1,), len(states))]) - 1
    if batch.prompt_lengths is not None:
        firsts = torch.minimum(firsts + batch.prompt_lengths, lasts)  # the last token always counts
    included = (torch.arange(len(states), device=states.device) >= firsts[rows])[:, None]  # [tokens, 1]

    def reduce(mode: Mode) -> Tensor:
        if mode in ("cls", "lasttoken"):
            return states.index_select(0, firsts if mode == "cls" else lasts)
        if mode == "max":
            candidates, index = states.masked_fill(~included, -torch.inf), rows[:, None].expand_as(states)
            lowest = states.new_full((len(firsts), states.shape[1]), -torch.inf)
            return lowest.scatter_reduce(0, index, candidates, "amax")
        weights = (included * (batch.positions[:, None] + 1) if mode == "weightedmean" else included).to(states.dtype)
        totals = batch.sums(weights)
        return batch.sums(states * weights) / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)

    return torch.cat(list(map(reduce, modes)), 1)


# These name their weights as sentence-transformers' modules do.


class Dense(nn.Module):
    def __init__(self, layer: Layer, inputs: int) -> None:
        super().__init__()
        width, self.activation = layer.width or inputs, getattr(nn, layer.activation)()
        self.linear = nn.Linear(inputs, width, layer.bias, device="meta")
        self.residual: nn.Module | None = None
        if layer.residual:
            self.residual = nn.Identity() if inputs == width else nn.Linear(inputs, width, False, device="meta")

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, device="meta")

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1, eps=LEAST_NORM)


def make_layer(layer: Layer, inputs: int) -> nn.Module:
    """Build a layer on the meta device."""
    if layer.kind == "Dense":
        return Dense(layer, inputs)
    return LayerNorm(inputs) if layer.kind == "LayerNorm" else Normalize()
