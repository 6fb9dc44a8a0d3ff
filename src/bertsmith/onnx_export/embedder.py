"""The embedder as an ONNX graph. Pooling and the layers after it stay in fp32."""

import numpy as np
from onnx import TensorProto
from torch import nn

from bertsmith.data.tokens import PROMPT_LENGTHS
from bertsmith.model.embedder import LEAST_NORM, Dense, Embedder, LayerNorm
from bertsmith.onnx_export.encoder import add_encoder
from bertsmith.onnx_export.graph import Graph, Inputs
from bertsmith.onnx_export.indices import Indices
from bertsmith.tasks.embedding.settings import EmbeddingSettings, Mode


def add_embedder(network: Embedder, graph: Graph, inputs: Inputs) -> str:
    """Write the encoder, its pooling and its layers into the graph, and return the name of the vectors."""
    indices = Indices(graph, inputs.mask)
    vectors = add_encoder(network.encoder, graph, inputs, indices)
    if not network.spec.first_only:
        vectors = _pool(graph, vectors, indices, network.settings)
    for layer in network.head.children():
        vectors = _layer(graph, layer, vectors)
    return graph.node("Slice", vectors, [0], [network.outputs], [1])


def _pool(graph: Graph, hidden: str, indices: Indices, settings: EmbeddingSettings) -> str:
    node, columns, last = graph.node, indices.columns, indices.last
    skipped = [0] if settings.include_prompt else graph.optional_input(PROMPT_LENGTHS)
    first = node("Min", node("Unsqueeze", skipped, [1]), last)  # [rows, 1]; the last token always counts
    nearest = node("Min", node("Max", columns, first), last)  # [rows, longest]: each slot's nearest one that counts
    starts = node("Unsqueeze", indices.first, [1])

    def states_at(positions: str) -> str:
        return node("Gather", hidden, node("Add", starts, positions))  # [rows, positions, hidden]

    def reduce(mode: Mode) -> str:
        if mode in ("cls", "lasttoken"):
            return states_at(first if mode == "cls" else last)
        if mode == "max":
            return node("ReduceMax", states_at(nearest), [1])
        weights = node("Cast", node("Equal", nearest, columns), to=TensorProto.FLOAT)
        if mode == "weightedmean":
            weights = node("Mul", weights, node("Cast", node("Add", columns, 1), to=TensorProto.FLOAT))
        totals = node("ReduceSum", weights, [1])
        weights = node("Div", weights, node("Sqrt", totals) if mode == "mean_sqrt_len_tokens" else totals)
        return node("MatMul", node("Unsqueeze", weights, [1]), states_at(nearest))

    return node("Squeeze", node("Concat", *map(reduce, settings.modes), axis=2), [1])


def add_normalize(graph: Graph, x: str) -> str:
    return graph.node("Div", x, graph.node("Max", graph.node("ReduceL2", x, [1]), np.float32(LEAST_NORM)))


def _layer(graph: Graph, layer: nn.Module, x: str) -> str:
    node = graph.node
    if isinstance(layer, LayerNorm):
        return node("LayerNormalization", x, layer.norm.weight, layer.norm.bias, epsilon=layer.norm.eps)
    if not isinstance(layer, Dense):
        return add_normalize(graph, x)
    y = node("MatMul", x, layer.linear.weight.T)
    y = y if layer.linear.bias is None else node("Add", y, layer.linear.bias)
    activation = type(layer.activation).__name__
    y = node("Mul", y, node("Sigmoid", y)) if activation == "SiLU" else node(activation.capitalize(), y)
    if layer.residual is None:
        return y
    return node("Add", y, node("MatMul", x, layer.residual.weight.T) if isinstance(layer.residual, nn.Linear) else x)
