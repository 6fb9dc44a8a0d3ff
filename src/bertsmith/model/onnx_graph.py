"""The classifier as an ONNX graph, operator by operator.

ONNX Runtime's optimizer does not fuse attention in traced exports, and makes a head-pruned model one that runs and
is wrong, so the fused operators are written directly. As in the encoder, tokens are packed and only attention pads.
"""

from dataclasses import dataclass

from onnx import TensorProto
from torch import nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Attention, Embeddings, FeedForward, Sublayer
from bertsmith.model.graph import FUSED, Graph
from bertsmith.model.spec import Activation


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
    at = _indices(graph, graph.input("attention_mask"))
    hidden = _embeddings(graph, network.encoder.embeddings, ids, at)
    for sublayer, last in network.encoder.sublayers():
        if isinstance(sublayer, Attention):
            hidden = _attention(graph, sublayer, hidden, at, first_only=last)
        elif isinstance(sublayer, FeedForward):
            hidden = _feed_forward(graph, sublayer, hidden)
    # Pooler and head stay in fp32: they run once per row, and their errors go straight into the logits.
    pooler, head = network.pooler, network.head
    pooled = graph.node("Gemm", hidden, pooler.weight, pooler.bias, transB=1)
    pooled = _activate(graph, pooled, network.spec.pooler_activation)
    return graph.finish(graph.node("Gemm", pooled, head.weight, head.bias, transB=1), head.out_features)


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

    words, positions = (
        embeddings.get_parameter("words.weight"),
        embeddings.positions.weight[embeddings.first_position :],
    )
    x = graph.lookup(words, packed(ids))  # [tokens, embedding]
    if (segments := embeddings.segments) is not None:
        segment = packed(graph.input("token_type_ids")) if segments.num_embeddings > 1 else 0
        x = graph.node("Add", x, graph.node("Gather", segments.weight, segment))
    x = _add_and_norm(graph, x, graph.lookup(positions, at.positions), embeddings.norm)
    if embeddings.widen is not None:
        x = graph.linear(x, embeddings.widen)
    return x


def _attention(graph: Graph, sublayer: Attention, hidden: str, at: _Indices, *, first_only: bool) -> str:
    asking = graph.node("Gather", hidden, at.first) if first_only else hidden
    if not sublayer.units:
        return _merge(graph, sublayer, asking, None)
    query = graph.linear(asking, sublayer.query)
    query = graph.node("Unsqueeze", query, [1]) if first_only else graph.node("Gather", query, at.token_of_slot)
    key, value = (
        graph.node("Gather", graph.linear(hidden, linear), at.token_of_slot)
        for linear in (sublayer.key, sublayer.value)
    )
    mixed = graph.node(  # [rows, longest or 1, heads * head size]; a mask of one dimension holds lengths
        "MultiHeadAttention", query, key, value, "", at.lengths,
        num_heads=sublayer.units, mask_filter_value=-1e30, domain=FUSED,
    )  # fmt: skip
    mixed = graph.node("Flatten", mixed, axis=2)
    return _merge(graph, sublayer, asking, mixed if first_only else graph.node("Gather", mixed, at.slot_of_token))


def _feed_forward(graph: Graph, sublayer: FeedForward, hidden: str) -> str:
    if not sublayer.units:
        return _merge(graph, sublayer, hidden, None)
    return _merge(graph, sublayer, hidden, _activate(graph, graph.linear(hidden, sublayer.input), sublayer.activation))


def _merge(graph: Graph, sublayer: Sublayer, residual: str, activations: str | None) -> str:
    if activations is None:
        norm, x = sublayer.norm, graph.node("Add", residual, sublayer.output.bias)
        return graph.node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)
    return _add_and_norm(graph, graph.linear(activations, sublayer.output), residual, sublayer.norm)


def _add_and_norm(graph: Graph, x: str, residual: str, norm: nn.LayerNorm) -> str:
    return graph.node("SkipLayerNormalization", x, residual, norm.weight, norm.bias, epsilon=norm.eps, domain=FUSED)


def _activate(graph: Graph, x: str, activation: Activation) -> str:
    if activation in ("gelu", "gelu_tanh"):
        return graph.node("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")
    return graph.node(activation.capitalize(), x)
