"""Long documents in the graph: their rows are split as in `data.documents`, and their windows' logits are pooled.

Both happen in branches that a batch of short rows skips. Between them, the encoder runs in a loop.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from bertsmith.data.batching import PASS_TOKENS
from bertsmith.data.documents import Windows
from bertsmith.model.classifier import Classifier
from bertsmith.onnx_export.graph import Graph, Inputs
from bertsmith.tasks.head import head_class


def read_in_windows(
    graph: Graph, inputs: Inputs, windows: Windows, network: Classifier, encode: Callable[[Inputs], str]
) -> str:
    """Return the logits [rows, outputs]. `encode` writes the network that gives each window's."""
    is_long = graph.node("Greater", graph.node("Shape", inputs.mask, start=1), windows.size)
    names = list(filter(None, inputs))
    ids, mask, *token_types = graph.replace_if(
        is_long, names, lambda: _split(graph, inputs, windows), TensorProto.INT64
    )
    logits = _in_passes(graph, Inputs(ids, mask, token_types[0] if token_types else None), network.outputs, encode)
    return graph.replace_if(is_long, [logits], lambda: [_pool(graph, logits, inputs.mask, windows, network)])[0]


def _in_passes(graph: Graph, inputs: Inputs, outputs: int, encode: Callable[[Inputs], str]) -> str:
    """Encode a few windows at a time, so that memory does not grow with a document. A usual batch takes one pass."""
    node = graph.node
    size = node("Max", node("Div", PASS_TOKENS, node("Shape", inputs.mask, start=1)), 1)  # [1]: the rows of a pass

    def write(turn: str, earlier: str) -> str:
        first = node("Mul", turn, size)
        end = node("Add", first, size)
        ids, mask = (node("Slice", each, first, end) for each in (inputs.ids, inputs.mask))
        token_types = inputs.token_types and node("Slice", inputs.token_types, first, end)
        return node("Concat", earlier, encode(Inputs(ids, mask, token_types)), axis=0)

    passes = node("Div", node("Add", node("Shape", inputs.mask, end=1), node("Sub", size, 1)), size)
    return graph.loop(node("Squeeze", passes), np.zeros((0, outputs), np.float32), write)


def _count(graph: Graph, mask: str, windows: Windows) -> tuple[str, str, str]:
    """Return each row's length and its number of windows, both [rows, 1], and which ones it has [rows, most]."""
    node, stride = graph.node, windows.room - windows.overlap
    lengths = node("ReduceSum", mask, [1])
    counts = node("Max", node("Div", node("Add", lengths, stride - 1 - windows.special - windows.overlap), stride), 1)
    return lengths, counts, node("Less", _up_to_largest(graph, counts), counts)


def _up_to_largest(graph: Graph, values: str) -> str:
    return graph.node("Range", 0, graph.node("ReduceMax", values, keepdims=0), 1)


def _split(graph: Graph, inputs: Inputs, windows: Windows) -> list[str]:
    """Return the inputs again, as [windows, longest]."""
    node = graph.node
    lengths, counts, present = _count(graph, inputs.mask, windows)
    pairs = node("NonZero", present)
    row, number = node("Gather", pairs, 0), node("Unsqueeze", node("Gather", pairs, 1), [1])
    first = node("CumSum", lengths, 0, exclusive=1)
    first, length, count = (node("Gather", each, row) for each in (first, lengths, counts))  # [windows, 1]
    text, joints = node("Sub", length, windows.special), node("Sub", count, 1)
    width = node("Div", node("Add", text, node("Mul", joints, windows.overlap + 1)), count)  # rounded up
    spare, size = node("Sub", text, width), node("Add", width, windows.special)
    skipped = node("Div", node("Mul", number, spare), node("Max", joints, 1))

    columns = _up_to_largest(graph, size)
    shifts = node("Where", node("Less", columns, node("Add", width, windows.opening)), skipped, spare)
    shifts = node("Where", node("Less", columns, windows.opening), 0, shifts)
    tokens = node("Add", first, node("Min", node("Add", columns, shifts), node("Sub", length, 1)))
    real = node("Reshape", node("NonZero", node("Reshape", inputs.mask, [-1])), [-1])
    places = node("Gather", real, tokens)
    mask = node("Cast", node("Less", columns, size), to=TensorProto.INT64)
    return [
        mask if name == inputs.mask else node("Gather", node("Reshape", name, [-1]), places)
        for name in filter(None, inputs)
    ]


def _pool(graph: Graph, logits: str, mask: str, windows: Windows, network: Classifier) -> str:
    node = graph.node
    _, counts, present = _count(graph, mask, windows)
    numbers = node("Min", _up_to_largest(graph, counts), node("Sub", counts, 1))
    padded = node("Gather", logits, node("Add", node("CumSum", counts, 0, exclusive=1), numbers))
    present = node("Unsqueeze", node("Cast", present, to=TensorProto.FLOAT), [2])
    scale = np.float32(network.spec.logit_scale)
    return node("Mul", head_class(network.task).write_pool_windows(graph, node("Div", padded, scale), present), scale)
