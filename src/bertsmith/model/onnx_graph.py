"""The classifier as an ONNX graph, operator by operator.

ONNX Runtime's optimizer does not fuse attention in traced exports, and makes a head-pruned model one that runs and
is wrong, so the fused operators are written directly. As in the encoder, tokens are packed and only attention pads.
"""

from dataclasses import dataclass

import torch
from onnx import TensorProto
from torch import Tensor, nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention, Embeddings, FeedForward, Sublayer
from bertsmith.model.graph import FUSED, Graph
from bertsmith.model.int8 import ACTIVATED
from bertsmith.model.rounding import recorded
from bertsmith.model.spec import Activation

FUSED_ACTIVATIONS = {"gelu": "BiasGelu", "gelu_tanh": "FastGelu"}


@dataclass(frozen=True)
class _Indices:
    """Names of the values that lead between the inputs, the packed tokens and rows padded on the right."""

    real: str  # [tokens]: where each token lies in the flattened inputs
    positions: str  # [tokens]
    lengths: str  # [rows]
    first: str  # [rows]
    token_of_slot: str  # [rows, longest]
    slot_of_token: str  # [tokens]


def build_graph(network: Classifier, *, int8: bool) -> bytes:
    graph = Graph(int8=int8)
    ids = graph.input("input_ids")
    mask = graph.input("attention_mask")
    at = _indices(graph, mask)
    hidden = _embeddings(graph, network.encoder.embeddings, ids, at)
    for sublayer, first_only in network.encoder.sublayers():
        if isinstance(sublayer, Attention):
            hidden = _attention(graph, sublayer, hidden, at, first_only=first_only)
        elif isinstance(sublayer, FeedForward):
            hidden = _feed_forward(graph, sublayer, hidden)
    # Pooler and head stay in fp32: they are small, and their errors go straight into the logits.
    pooler, head = network.pooler, network.head
    if pooler is not None:
        product = graph.node("MatMul", graph.rounded(hidden, recorded(pooler)), pooler.weight.T)
        hidden = _activate(graph, product, pooler.bias, network.spec.pooler_activation)
    logits = graph.node("Gemm", graph.rounded(hidden, recorded(head)), head.weight, head.bias, transB=1)
    if not network.spec.per_token:
        return graph.finish(logits, ["batch", head.out_features])
    return graph.finish(_unpacked(graph, logits, mask), ["batch", "sequence", head.out_features])


def _unpacked(graph: Graph, packed: str, mask: str) -> str:
    """Each token's values back at its place in the inputs. Padding gets those of some real token."""
    node = graph.node
    so_far = node("CumSum", node("Reshape", mask, [-1]), 0)
    return node("Gather", packed, node("Reshape", node("Sub", so_far, 1), node("Shape", mask)))


def _indices(graph: Graph, mask: str) -> _Indices:
    node = graph.node
    real = node("Reshape", node("NonZero", node("Reshape", mask, [-1])), [-1])
    # Counting real tokens gives the right positions whichever side is padded.
    positions = node("Gather", node("Reshape", node("CumSum", mask, 1, exclusive=1), [-1]), real)
    lengths = node("ReduceSum", mask, [1], keepdims=0)
    longest = node("ReduceMax", lengths, keepdims=0)
    first = node("CumSum", lengths, 0, exclusive=1)
    within_row = node("Min", node("Range", 0, longest, 1), node("Unsqueeze", node("Sub", lengths, 1), [1]))
    row = node("Div", real, node("Shape", mask, start=1))
    return _Indices(
        real=real,
        positions=positions,
        lengths=node("Cast", lengths, to=TensorProto.INT32),
        first=first,
        token_of_slot=node("Add", node("Unsqueeze", first, [1]), within_row),
        slot_of_token=node("Add", node("Mul", row, longest), positions),
    )


def _embeddings(graph: Graph, embeddings: Embeddings, ids: str, at: _Indices) -> str:
    def packed(padded: str) -> str:
        return graph.node("Gather", graph.node("Reshape", padded, [-1]), at.real)

    positions = embeddings.positions.weight[embeddings.first_position :]
    x = graph.lookup(embeddings.get_parameter("words.weight"), packed(ids))  # [tokens, embedding]
    if (segments := embeddings.segments) is not None:
        segment = packed(graph.input("token_type_ids")) if segments.num_embeddings > 1 else 0
        x = graph.node("Add", x, graph.node("Gather", segments.weight, segment))
    x = _add_and_norm(graph, embeddings.norm, x, graph.lookup(positions, at.positions))
    if embeddings.widen is not None:
        x = graph.node("Add", graph.product(x, embeddings.widen), embeddings.widen.bias)
    return x


def _attention(graph: Graph, sublayer: Attention, hidden: str, at: _Indices, *, first_only: bool) -> str:
    asking = graph.node("Gather", hidden, at.first) if first_only else hidden
    if not sublayer.units:
        return _bias_and_norm(graph, asking, sublayer)
    query = graph.product(asking, sublayer.query)
    query = graph.node("Unsqueeze", query, [1]) if first_only else graph.node("Gather", query, at.token_of_slot)
    key = graph.node("Gather", graph.product(hidden, sublayer.key), at.token_of_slot)
    value = graph.node("Gather", graph.product(hidden, sublayer.value), at.token_of_slot)
    bias = torch.cat([sublayer.query.bias, sublayer.key.bias, sublayer.value.bias])
    settings = {"num_heads": sublayer.units, "mask_filter_value": -1e30, "domain": FUSED}
    # A mask of one dimension holds the rows' lengths.
    mixed = graph.node("MultiHeadAttention", query, key, value, bias, at.lengths, **settings)
    mixed = graph.node("Flatten", mixed, axis=2)  # [rows * longest, or rows; heads * head size]
    if not first_only:
        mixed = graph.node("Gather", mixed, at.slot_of_token)
    return _add_and_norm(graph, sublayer.norm, graph.product(mixed, sublayer.output), asking, sublayer.output.bias)


def _feed_forward(graph: Graph, sublayer: FeedForward, hidden: str) -> str:
    if not sublayer.units:
        return _bias_and_norm(graph, hidden, sublayer)
    neurons = _activate(graph, graph.product(hidden, sublayer.input), sublayer.input.bias, sublayer.activation)
    output = graph.product(neurons, sublayer.output, ACTIVATED)
    return _add_and_norm(graph, sublayer.norm, output, hidden, sublayer.output.bias)


def _bias_and_norm(graph: Graph, x: str, emptied: Sublayer) -> str:
    norm, x = emptied.norm, graph.node("Add", x, emptied.output.bias)
    return graph.node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)


def _add_and_norm(graph: Graph, norm: nn.LayerNorm, x: str, residual: str, *bias: Tensor) -> str:
    return graph.node(
        "SkipLayerNormalization", x, residual, norm.weight, norm.bias, *bias, epsilon=norm.eps, domain=FUSED
    )


def _activate(graph: Graph, x: str, bias: Tensor, activation: Activation) -> str:
    if activation in FUSED_ACTIVATIONS:
        return graph.node(FUSED_ACTIVATIONS[activation], x, bias, domain=FUSED)
    return graph.node(activation.capitalize(), graph.node("Add", x, bias))
