"""The classifier as an ONNX graph, operator by operator.

ONNX Runtime's optimizer does not fuse attention in traced exports, and makes a head-pruned model one that runs and
is wrong, so the fused operators are written directly. As in the encoder, tokens are packed and only attention pads.

SkipLayerNormalization is avoided: on the CPU it is scalar code, and takes six times as long as two Adds and a norm.
"""

from functools import partial

import torch
from torch import nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention, Embeddings, Encoder, FeedForward, Linear, Norm, Sublayer
from bertsmith.model.rounding import saved_quantizers
from bertsmith.model.spec import Activation
from bertsmith.onnx_export.graph import FUSED, Graph, Inputs
from bertsmith.onnx_export.indices import Indices
from bertsmith.onnx_export.int8 import neuron_range
from bertsmith.onnx_export.relative_bias import BiasMatrices
from bertsmith.onnx_export.windows import read_in_windows

FUSED_ACTIVATIONS = {"gelu": "BiasGelu", "gelu_tanh": "FastGelu"}
ABSENT = ""  # ONNX's name for an optional input that is left out


def add_classifier(network: Classifier, graph: Graph, inputs: Inputs) -> str:
    """Write the encoder and its head into the graph, and return the name of the logits."""
    encode, windows = partial(_classifier, network, graph), network.spec.windows
    if windows is None:
        return encode(inputs)
    return read_in_windows(graph, inputs, windows, network, encode)


def add_encoder(encoder: Encoder, graph: Graph, inputs: Inputs, indices: Indices) -> str:
    """Write the encoder into the graph, and return the name of its last states."""
    hidden = _embeddings(graph, encoder.embeddings, inputs, indices)
    biases = BiasMatrices(graph, indices)
    for sublayer, first_only in encoder.sublayers():
        if isinstance(sublayer, Attention):
            hidden = _attention(graph, sublayer, hidden, indices, biases, first_only=first_only)
        elif isinstance(sublayer, FeedForward):
            hidden = _feed_forward(graph, sublayer, hidden)
    return _norm(graph, encoder.final_norm, hidden)


def _classifier(network: Classifier, graph: Graph, inputs: Inputs) -> str:
    indices = Indices(graph, inputs.mask)
    hidden = add_encoder(network.encoder, graph, inputs, indices)
    if network.spec.mean_pooling and not network.spec.per_token:
        means = graph.node(
            "MatMul", indices.mean_weights(), graph.node("Gather", hidden, indices.rows.keys)
        )  # [rows, 1, hidden]
        hidden = graph.node("Squeeze", means, [1])
    # Pooler and head stay in fp32: they are small, and their errors go straight into the logits.
    pooler, head = network.pooler, network.head
    if pooler is not None:
        product = graph.node("MatMul", graph.rounded(hidden, saved_quantizers(pooler)), pooler.weight.T)
        hidden = _norm(graph, network.pooler_norm, _activate(graph, product, pooler, network.spec.pooler_activation))
    return graph.node("Gemm", graph.rounded(hidden, saved_quantizers(head)), head.weight, head.bias, transB=1)


def _embeddings(graph: Graph, embeddings: Embeddings, inputs: Inputs, indices: Indices) -> str:
    def pack(padded: str) -> str:
        return graph.node("Gather", graph.node("Reshape", padded, [-1]), indices.real)

    x = graph.lookup(embeddings.get_parameter("words.weight"), pack(inputs.ids))  # [tokens, embedding]
    if (segments := embeddings.segments) is not None:
        segment = pack(inputs.token_types) if inputs.token_types else 0
        x = graph.node("Add", x, graph.node("Gather", segments.weight, segment))
    if embeddings.positions is not None:
        positions = embeddings.positions.weight[embeddings.first_position :]
        x = graph.node("Add", x, graph.lookup(positions, indices.positions))
    x = _norm(graph, embeddings.norm, x)
    return x if embeddings.widen is None else _linear(graph, x, embeddings.widen)


def _attention(
    graph: Graph, sublayer: Attention, hidden: str, indices: Indices, biases: BiasMatrices, *, first_only: bool
) -> str:
    node = graph.node
    residual = query_input = node("Gather", hidden, indices.first) if first_only else hidden
    if not sublayer.units:
        return _finish_sublayer(graph, sublayer, residual)
    if sublayer.norm_first:
        hidden = _norm(graph, sublayer.norm, hidden)
        query_input = node("Gather", hidden, indices.first) if first_only else hidden
    theta, slots = sublayer.rope_theta, indices.slots(sublayer.sliding_window, first_only=first_only)

    def product(x: str, linear: Linear) -> str:
        """Apply a weight, and its bias too if a rotation follows. Otherwise the fused operator adds the bias."""
        return graph.product(x, linear) if theta is None else _linear(graph, x, linear)

    def apply_rotary(x: str) -> str:
        if theta is None:
            return x
        # The operator wants rows no longer than its table, so each token is a row.
        rows = node(
            "RotaryEmbedding",
            node("Unsqueeze", x, [1]),
            *indices.rotary_angles(theta, sublayer.unit_size),
            domain=FUSED,
        )
        return node("Squeeze", rows, [1])

    query = product(query_input, sublayer.query)
    query = node("Unsqueeze", query, [1]) if first_only else node("Gather", apply_rotary(query), slots.queries)
    key = node("Gather", apply_rotary(product(hidden, sublayer.key)), slots.keys)
    value = node("Gather", product(hidden, sublayer.value), slots.keys)
    bias = torch.cat([sublayer.query.bias, sublayer.key.bias, sublayer.value.bias]) if theta is None else ABSENT
    settings = {"num_heads": sublayer.units, "mask_filter_value": -1e30, "domain": FUSED}
    by_bucket = sublayer.bias_by_bucket()
    relative_bias = () if by_bucket is None else (biases.of(by_bucket, first_only=first_only),)
    mixed = node("MultiHeadAttention", query, key, value, bias, slots.mask, *relative_bias, **settings)
    mixed = node("Flatten", mixed, axis=2)  # [slots, or rows; heads * head size]
    if not first_only:
        mixed = node("Gather", mixed, slots.of_token)
    return _finish_sublayer(graph, sublayer, node("Add", graph.product(mixed, sublayer.output), residual))


def _feed_forward(graph: Graph, sublayer: FeedForward, hidden: str) -> str:
    if not sublayer.units:
        return _finish_sublayer(graph, sublayer, hidden)
    x = _norm(graph, sublayer.norm, hidden) if sublayer.norm_first else hidden
    neurons = _activate(graph, graph.product(x, sublayer.input), sublayer.input, sublayer.activation)
    if sublayer.gate is not None:
        neurons = graph.node("Mul", neurons, _linear(graph, x, sublayer.gate))
    output = graph.product(neurons, sublayer.output, neuron_range(gated=sublayer.gate is not None))
    return _finish_sublayer(graph, sublayer, graph.node("Add", output, hidden))


def _finish_sublayer(graph: Graph, sublayer: Sublayer, total: str) -> str:
    """End a sublayer: add the output bias to `total`, the residual sum, and apply a post-norm."""
    total = _add_bias(graph, total, sublayer.output)
    return total if sublayer.norm_first else _norm(graph, sublayer.norm, total)


def _linear(graph: Graph, x: str, linear: Linear) -> str:
    return _add_bias(graph, graph.product(x, linear), linear)


def _add_bias(graph: Graph, x: str, linear: Linear) -> str:
    return x if linear.bias is None else graph.node("Add", x, linear.bias)


def _norm(graph: Graph, norm: Norm, x: str) -> str:
    if isinstance(norm, nn.Identity):
        return x
    bias = () if norm.bias is None else (norm.bias,)
    return graph.node("LayerNormalization", x, norm.weight, *bias, epsilon=norm.eps)


def _activate(graph: Graph, product: str, linear: Linear, activation: Activation) -> str:
    if activation in FUSED_ACTIVATIONS:
        bias = torch.zeros(linear.out_features) if linear.bias is None else linear.bias
        return graph.node(FUSED_ACTIVATIONS[activation], product, bias, domain=FUSED)
    return graph.node(activation.capitalize(), _add_bias(graph, product, linear))
