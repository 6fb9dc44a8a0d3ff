"""The encoder: packed tokens in, hidden states out, with a head count and a feed-forward width per layer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bertsmith.kernels.attention.packed import attention, pooling_attention
from bertsmith.kernels.attention.relative_bias import BUCKETS, buckets
from bertsmith.kernels.attention.rotary import rotate
from bertsmith.kernels.dropout import dropout
from bertsmith.kernels.gelu import linear_gelu
from bertsmith.kernels.linear import linear
from bertsmith.kernels.residual import linear_add_norm
from bertsmith.kernels.runtime import operand_dtype
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Activation, Spec

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
}

FakeQuantizer = Callable[[Tensor], Tensor]
Norm = nn.LayerNorm | nn.Identity


def hidden_norm(spec: Spec, *, present: bool) -> Norm:
    """Make a LayerNorm over the hidden size, or an identity if none is `present`."""
    return nn.LayerNorm(spec.hidden_size, spec.norm_eps, bias=spec.norm_bias) if present else nn.Identity()


class Linear(nn.Linear):
    """A linear layer that can fake-quantize its input."""

    fake_quantizers: tuple[FakeQuantizer, ...] = ()  # applied in order

    def reset_parameters(self) -> None:
        """Skip initialization: weights are always assigned later, and torch's own warns about empty matrices."""

    def fake_quantize(self, x: Tensor) -> Tensor:
        """Apply the fake quantizers to an input."""
        for quantizer in self.fake_quantizers:
            x = quantizer(x)
        return x

    def project(self, x: Tensor) -> Tensor:
        """Apply the weight and bias to an input that is fake-quantized already."""
        return linear(x, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.fake_quantize(x))


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Skip initialization. On the meta device, torch's own would import its compiler, which takes seconds."""


class RelativeBias(nn.Module):
    """The relative position bias that MPNet's layers share. It is no `Embedding`, so that it is never quantized."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(BUCKETS, columns))


class Embeddings(nn.Module):
    """The sum of word, position and token type embeddings, normalized and projected to the hidden size."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.first_position = spec.first_position
        self.dropout_p = spec.hidden_dropout
        self.words: nn.Module = Embedding(spec.vocab_size, spec.embedding_size)
        self.positions = None if spec.rope_thetas else Embedding(spec.positions, spec.embedding_size)
        self.segments = Embedding(spec.type_vocab_size, spec.embedding_size) if spec.type_vocab_size else None
        self.norm = nn.LayerNorm(spec.embedding_size, spec.norm_eps, bias=spec.norm_bias)
        self.widen = Linear(spec.embedding_size, spec.hidden_size) if spec.embedding_size != spec.hidden_size else None
        # Attention applies it. It is here so that it freezes with the lowest layers, whose output depends on it.
        self.relative_bias = RelativeBias(spec.bias_columns) if spec.bias_columns else None

    def forward(self, batch: Packed, offset: Tensor | None = None) -> Tensor:
        x = self.words(batch.ids)  # [tokens, embedding]
        if self.positions is not None:
            x = x + self.positions(batch.positions + self.first_position)
        if offset is not None:
            x += offset
        if self.segments is not None:
            x += self.segments(batch.token_type_ids) if self.segments.num_embeddings > 1 else self.segments.weight
        x = dropout(self.norm(x), self.dropout_p * self.training)
        return x if self.widen is None else self.widen(x)


class Sublayer(nn.Module):
    """A residual block: norm(x + output(units(x))), or with pre-norm x + output(units(norm(x))).

    A unit is a head or a neuron. Pruning removes units and refits `output`.
    """

    def __init__(
        self, spec: Spec, units: int, unit_size: int, dropout_p: float, *, bias: bool, normed: bool = True
    ) -> None:
        super().__init__()
        self.units, self.unit_size, self.dropout_p, self.norm_first = units, unit_size, dropout_p, spec.norm_first
        self.output = Linear(units * unit_size, spec.hidden_size, bias)
        self.norm = hidden_norm(spec, present=normed)

    def pre_norm(self, hidden: Tensor) -> Tensor:
        """Normalize the sublayer's input, if it is a pre-norm one."""
        return self.norm(hidden) if self.norm_first else hidden

    def post_norm(self, total: Tensor) -> Tensor:
        """Normalize the residual sum, if the sublayer is a post-norm one."""
        return total if self.norm_first else self.norm(total)

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        """Return the residual [tokens, hidden] and the units' activations [tokens, units * unit size]."""
        raise NotImplementedError

    def sliced_buffers(self, units: Tensor) -> dict[str, Tensor]:
        """Return the buffers, by name, of a copy that has only these units, which are in ascending order."""
        return {}

    def merge(self, residual: Tensor, activations: Tensor) -> Tensor:
        """Project the activations to the hidden size, and add them to the residual."""
        output, dropout_p = self.output, self.dropout_p * self.training
        if self.norm_first:
            return residual + dropout(output(activations), dropout_p)
        assert isinstance(self.norm, nn.LayerNorm)
        return linear_add_norm(
            output.fake_quantize(activations), output.weight, output.bias, dropout_p, residual, self.norm
        )

    def forward(self, hidden: Tensor, batch: Packed, first_only: bool) -> Tensor:
        return self.merge(*self.expand(hidden, batch, first_only))


class Attention(Sublayer):
    # Once heads are pruned, each one's column of the relative bias: one-hot [heads, columns], and never trained.
    bias_columns: Tensor | None

    def __init__(self, spec: Spec, layer: int, relative_bias: RelativeBias | None) -> None:
        heads, bias, normed = spec.heads[layer], spec.attention_bias, layer > 0 or not spec.norm_first
        super().__init__(spec, heads, spec.head_size, spec.attention_output_dropout, bias=bias, normed=normed)
        self.attention_dropout = spec.attention_dropout
        self.rope_theta = spec.rope_thetas[layer] if spec.rope_thetas else None
        self.sliding_window = spec.sliding_windows[layer] if spec.sliding_windows else None
        self.query = Linear(spec.hidden_size, heads * spec.head_size, bias)
        self.key = Linear(spec.hidden_size, heads * spec.head_size, bias)
        self.value = Linear(spec.hidden_size, heads * spec.head_size, bias)
        self._relative_bias = (relative_bias,)  # in a tuple, where nn.Module does not look for weights
        is_pruned = spec.bias_columns not in (0, heads)
        self.register_buffer("bias_columns", torch.empty(heads, spec.bias_columns) if is_pruned else None)

    def bias_by_bucket(self) -> Tensor | None:
        """Return the relative position bias of this layer's heads [heads, buckets], if the model has one."""
        if (shared := self._relative_bias[0]) is None:
            return None
        if self.bias_columns is None:
            return shared.weight.T
        return (self.bias_columns[:, None] * shared.weight).sum(2)  # autocast would round a matrix product

    def bias_by_distance(self, batch: Packed) -> Tensor | None:
        bias = self.bias_by_bucket()
        return None if bias is None else bias.index_select(1, buckets(batch.layout.longest, bias.device))

    def sliced_buffers(self, units: Tensor) -> dict[str, Tensor]:
        if (shared := self._relative_bias[0]) is None or len(units) == shared.weight.shape[1]:
            return {}
        columns = torch.eye(self.units, device=shared.weight.device) if self.bias_columns is None else self.bias_columns
        return {"bias_columns": columns[units]}

    def apply_rotary(self, x: Tensor, batch: Packed) -> Tensor:
        """Rotate queries or keys [tokens, heads, head size] by their positions, if the layer has rotary positions."""
        return x if self.rope_theta is None else rotate(x, batch.rotary_angles(self.rope_theta, self.unit_size))

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        residual = hidden.index_select(0, batch.first) if first_only else hidden
        query_input, bias = self.pre_norm(residual), self.bias_by_distance(batch)
        if not self.units:  # through the norm and the bias, whose gradients DDP waits for
            return residual, query_input[:, :0] if bias is None else query_input[:, :0] + bias[:, 0]
        hidden = self.pre_norm(hidden) if first_only else query_input
        if not self.query.fake_quantizers == self.key.fake_quantizers == self.value.fake_quantizers:
            products = self.query(query_input), self.key(hidden), self.value(hidden)
        elif first_only and self.training and self.rope_theta is None and hidden.is_cpu:
            return residual, self._attend_from_first(query_input, self.key.fake_quantize(hidden), batch, bias)
        else:
            shared = self.key.fake_quantize(hidden).to(operand_dtype(hidden))  # or each product would convert it anew
            query = self.query(query_input) if first_only else self.query.project(shared)
            products = query, self.key.project(shared), self.value.project(shared)
        query, key, value = (x.unflatten(1, (self.units, -1)) for x in products)
        query = query if first_only else self.apply_rotary(query, batch)  # position 0 is not rotated
        key = self.apply_rotary(key, batch)
        dropout_p = self.attention_dropout * self.training
        mixed = attention(
            query,
            key,
            value,
            batch.layout,
            first_only=first_only,
            dropout_p=dropout_p,
            sliding_window=self.sliding_window,
            bias=bias,
        )
        return residual, mixed.flatten(1)

    def _attend_from_first(self, query_input: Tensor, hidden: Tensor, batch: Packed, bias: Tensor | None) -> Tensor:
        """Attend from each row's first token without computing any token's key or value.

        With one query per row, it is cheaper to take the query through the key matrix, and the mixed states through the
        value matrix, than to take every token through both. The key's bias cancels in the softmax.

        Only for training: otherwise the products must be those of the ONNX graph, which fake quantization follows. Only
        on a CPU: a GPU would launch more kernels, and DDP would make the host wait to ask about the key's bias.
        """
        heads = (self.units, self.unit_size)
        query = self.query(query_input).unflatten(1, heads) * self.unit_size**-0.5
        query = torch.einsum("rhs,hsx->rhx", query, self.key.weight.unflatten(0, heads))
        states, sums = pooling_attention(query, hidden, batch.layout, self.attention_dropout, bias)
        mixed = torch.einsum("rhx,hsx->rhs", states, self.value.weight.unflatten(0, heads))
        return (mixed + sums * self.value.bias.view(heads)).flatten(1)


class FeedForward(Sublayer):
    def __init__(self, spec: Spec, width: int) -> None:
        dropout_p = spec.hidden_dropout if spec.neuron_dropout is None else 0.0
        super().__init__(spec, width, 1, dropout_p, bias=spec.mlp_bias)
        self.activation, self.neuron_dropout = spec.activation, spec.neuron_dropout or 0.0
        self.input = Linear(spec.hidden_size, width, spec.mlp_bias)
        self.gate = Linear(spec.hidden_size, width, spec.mlp_bias) if spec.gated else None

    def expand(self, hidden: Tensor, batch: Packed, first_only: bool) -> tuple[Tensor, Tensor]:
        x = self.pre_norm(hidden)
        if self.activation == "gelu":
            neurons = linear_gelu(self.input.fake_quantize(x), self.input.weight, self.input.bias)
        else:
            neurons = ACTIVATIONS[self.activation](self.input(x))
        if self.gate is not None:
            neurons = neurons * self.gate(x)
        return hidden, dropout(neurons, self.neuron_dropout * self.training)


class Layer(nn.Module):
    def __init__(self, spec: Spec, layer: int, relative_bias: RelativeBias | None) -> None:
        super().__init__()
        self.attention = Attention(spec, layer, relative_bias)
        self.feed_forward = FeedForward(spec, spec.intermediate_sizes[layer])

    def forward(self, hidden: Tensor, batch: Packed, selected: Tensor | None) -> Tensor:
        """Return the layer's output for all tokens, or only for the `selected` ones."""
        residual, mixed = self.attention.expand(hidden, batch, False)
        if selected is not None:
            residual, mixed = residual.index_select(0, selected), mixed.index_select(0, selected)
        return self.feed_forward(self.attention.merge(residual, mixed), batch, False)


class Encoder(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.width, self._first_only = spec.hidden_size, spec.first_only
        self.embeddings = Embeddings(spec)
        self.layers = nn.ModuleList(
            Layer(spec, layer, self.embeddings.relative_bias) for layer in range(len(spec.heads))
        )
        self.final_norm = hidden_norm(spec, present=spec.norm_first)

    def sublayers(self) -> Iterator[tuple[Sublayer, bool]]:
        """Yield the sublayers from the bottom up, each with whether the head needs only its rows' first tokens."""
        for layer in self.layers:
            assert isinstance(layer, Layer)
            first_only = layer is self.layers[-1] and self._first_only
            yield layer.attention, first_only
            yield layer.feed_forward, first_only

    def forward(self, batch: Packed, *, first_only: bool = False) -> Tensor:
        """Return the last hidden states [tokens, hidden].

        With `first_only`, and a head that reads no more, they are [rows, hidden]. That saves most of the last layer.
        """
        hidden = self.embeddings(batch)
        for sublayer, last in self.sublayers():
            hidden = sublayer(hidden, batch, first_only and last)
        return self.final_norm(hidden)

    def states_at(self, hidden: Tensor, batch: Packed, selected: Tensor, *, recompute: bool = False) -> Tensor:
        """Run the layers on embeddings, and return the `selected` tokens' states. The last layer skips the others.

        With `recompute`, a layer keeps only its input, and runs again in the backward pass.
        """
        for layer in self.layers:
            arguments = hidden, batch, selected if layer is self.layers[-1] else None
            hidden = checkpoint(layer, *arguments, use_reentrant=False) if recompute else layer(*arguments)
        return self.final_norm(hidden)
