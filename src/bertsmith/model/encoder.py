"""The encoder: packed tokens in, hidden states out, with a head count and a feed-forward width per layer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bertsmith.kernels.attention import attention, pooling_attention
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.gelu import linear_gelu
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Activation, Spec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
}

Rounder = Callable[[Tensor], Tensor]


class Linear(nn.Linear):
    rounders: tuple[Rounder, ...] = ()  # of its input, one after the other

    def reset_parameters(self) -> None:
        """Weights are always assigned after construction, and torch's own start warns about empty matrices."""

    def rounded(self, x: Tensor) -> Tensor:
        for rounder in self.rounders:
            x = rounder(x)
        return x

    def of_rounded(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.of_rounded(self.rounded(x))


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """As for Linear; on the meta device torch's own start would also import its compiler, which takes seconds."""


class Embeddings(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.first_position = spec.first_position
        self.rate = spec.hidden_dropout
        self.words: nn.Module = Embedding(spec.vocab_size, spec.embedding_size)
        self.positions = Embedding(spec.positions, spec.embedding_size)
        self.segments = Embedding(spec.segments, spec.embedding_size) if spec.segments else None
        self.norm = nn.LayerNorm(spec.embedding_size, spec.norm_eps)
        self.widen = Linear(spec.embedding_size, spec.hidden_size) if spec.embedding_size != spec.hidden_size else None

    def forward(self, batch: Packed, offset: Tensor | None = None) -> Tensor:
        x = self.words(batch.ids) + self.positions(batch.positions + self.first_position)  # [tokens, embedding]
        if offset is not None:
            x += offset
        if self.segments is not None:
            x += self.segments(batch.segments) if self.segments.num_embeddings > 1 else self.segments.weight
        x = dropout(self.norm(x), self.rate * self.training)
        return x if self.widen is None else self.widen(x)


class Sublayer(nn.Module):
    """norm(x + output(units)), where a unit is a head or a neuron. Pruning removes units and refits `output`."""

    def __init__(self, spec: Spec, units: int, unit_size: int, rate: float) -> None:
        super().__init__()
        self.units, self.unit_size, self.rate = units, unit_size, rate
        self.output = Linear(units * unit_size, spec.hidden_size)
        self.norm = nn.LayerNorm(spec.hidden_size, spec.norm_eps)

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        """The residual [tokens, hidden] and the units' activations [tokens, units * unit size]."""
        raise NotImplementedError

    def merge(self, residual: Tensor, activations: Tensor) -> Tensor:
        return self.norm(residual + dropout(self.output(activations), self.rate * self.training))

    def forward(self, hidden: Tensor, batch: Packed, first_only: bool) -> Tensor:
        return self.merge(*self.expand(hidden, batch, first_only))


class Attention(Sublayer):
    def __init__(self, spec: Spec, heads: int) -> None:
        super().__init__(spec, heads, spec.head_size, spec.attention_output_dropout)
        self.score_rate = spec.attention_dropout
        self.query = Linear(spec.hidden_size, heads * spec.head_size)
        self.key = Linear(spec.hidden_size, heads * spec.head_size)
        self.value = Linear(spec.hidden_size, heads * spec.head_size)

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        asking = hidden.index_select(0, batch.first) if first_only else hidden
        if not self.units:
            return asking, asking[:, :0]
        if not self.query.rounders == self.key.rounders == self.value.rounders:
            products = self.query(asking), self.key(hidden), self.value(hidden)
        elif first_only and self.training:
            return asking, self._reordered(asking, self.key.rounded(hidden), batch)
        else:
            shared = self.key.rounded(hidden)
            query = self.query(asking) if first_only else self.query.of_rounded(shared)
            products = query, self.key.of_rounded(shared), self.value.of_rounded(shared)
        query, key, value = (x.unflatten(1, (self.units, -1)) for x in products)
        mixed = attention(query, key, value, batch.layout, first_only=first_only, rate=self.score_rate * self.training)
        return asking, mixed.flatten(1)

    def _reordered(self, asking: Tensor, hidden: Tensor, batch: Packed) -> Tensor:
        """With one query per row, it is cheaper to take it through the key matrix, and the mixed states through the
        value matrix, than to take every token through both. The key's bias cancels in the softmax.

        Only for training: otherwise the products are those of the ONNX graph, which the int8 twin follows.
        """
        heads = (self.units, self.unit_size)
        query = self.query(asking).unflatten(1, heads) * self.unit_size**-0.5
        query = torch.einsum("rhs,hsx->rhx", query, self.key.weight.unflatten(0, heads))
        states, sums = pooling_attention(query, hidden, batch.layout, self.score_rate)
        mixed = torch.einsum("rhx,hsx->rhs", states, self.value.weight.unflatten(0, heads))
        return (mixed + sums * self.value.bias.view(heads)).flatten(1)


class FeedForward(Sublayer):
    def __init__(self, spec: Spec, width: int) -> None:
        super().__init__(spec, width, 1, spec.hidden_dropout)
        self.activation = spec.activation
        self.input = Linear(spec.hidden_size, width)

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        if self.activation == "gelu":
            return hidden, linear_gelu(self.input, self.input.rounded(hidden))
        return hidden, ACTIVATIONS[self.activation](self.input(hidden))


class Layer(nn.Module):
    def __init__(self, spec: Spec, heads: int, width: int) -> None:
        super().__init__()
        self.attention = Attention(spec, heads)
        self.feed_forward = FeedForward(spec, width)

    def forward(self, hidden: Tensor, batch: Packed, wanted: Tensor | None) -> Tensor:
        residual, mixed = self.attention.expand(hidden, batch, False)
        if wanted is not None:
            residual, mixed = residual.index_select(0, wanted), mixed.index_select(0, wanted)
        return self.feed_forward(self.attention.merge(residual, mixed), batch, False)


class Encoder(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.per_token = spec.per_token
        self.embeddings = Embeddings(spec)
        self.layers = nn.ModuleList(Layer(spec, *shape) for shape in zip(spec.heads, spec.widths, strict=True))

    def sublayers(self) -> Iterator[tuple[Sublayer, bool]]:
        """From the bottom up, each with whether the head needs only each row's first token from it."""
        for layer in self.layers:
            assert isinstance(layer, Layer)
            first_only = layer is self.layers[-1] and not self.per_token
            yield layer.attention, first_only
            yield layer.feed_forward, first_only

    def forward(self, batch: Packed, *, first_only: bool = False) -> Tensor:
        """[tokens, hidden]; or with `first_only` [rows, hidden], which saves most of the last layer's work."""
        hidden = self.embeddings(batch)
        for sublayer, last in self.sublayers():
            hidden = sublayer(hidden, batch, first_only and last)
        return hidden

    def states_at(self, hidden: Tensor, batch: Packed, wanted: Tensor, *, recompute: bool = False) -> Tensor:
        """From the embeddings to the top states of the `wanted` tokens. The last layer skips the others.

        With `recompute`, a layer keeps only its input, and runs again in the backward pass.
        """
        for layer in self.layers:
            arguments = hidden, batch, wanted if layer is self.layers[-1] else None
            hidden = checkpoint(layer, *arguments, use_reentrant=False) if recompute else layer(*arguments)
        return hidden
