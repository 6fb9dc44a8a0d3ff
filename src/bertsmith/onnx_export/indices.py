"""The graph's values that follow from the attention mask alone: indices between packed tokens and padded rows."""

from typing import NamedTuple

from onnx import TensorProto

from bertsmith.kernels.attention.band import WHOLE_ROW_WINDOWS
from bertsmith.kernels.attention.rotary import frequencies
from bertsmith.onnx_export.graph import Graph


class Slots(NamedTuple):
    """How attention pads: into rows, or into blocks of rows."""

    queries: str  # [rows or blocks, length]: the token in each slot
    keys: str  # the same for keys and values
    mask: str  # int32: the rows' lengths, or [blocks, queries, keys] with 1 where a query sees a key
    of_token: str  # [tokens]: each one's slot among the flattened queries


class Indices:
    """The names of those values. One that only some layers need is added when the first of them asks."""

    def __init__(self, graph: Graph, mask: str) -> None:
        node = self._node = graph.node
        self.real = node("Reshape", node("NonZero", node("Reshape", mask, [-1])), [-1])  # [tokens], in the inputs
        # Counting real tokens gives the right positions whichever side is padded.
        self.positions = node("Gather", node("Reshape", node("CumSum", mask, 1, exclusive=1), [-1]), self.real)
        self._lengths = node("ReduceSum", mask, [1], keepdims=0)  # [rows]
        self._longest = node("ReduceMax", self._lengths, keepdims=0)
        self.first = node("CumSum", self._lengths, 0, exclusive=1)  # [rows]
        self.columns = node("Range", 0, self._longest, 1)
        self.last = node("Unsqueeze", node("Sub", self._lengths, 1), [1])  # [rows, 1]
        within_row = node("Min", self.columns, self.last)
        self._row = node("Div", self.real, node("Shape", mask, start=1))  # [tokens]
        lengths = node("Cast", self._lengths, to=TensorProto.INT32)
        tokens = node("Add", node("Unsqueeze", self.first, [1]), within_row)
        self.rows = Slots(tokens, tokens, lengths, self._slot_of_token(self._longest))
        self._bands: dict[int, Slots] = {}
        self._angles: dict[float, tuple[str, str, str]] = {}

    def slots(self, window: int | None, *, first_only: bool) -> Slots:
        """Return how a layer with this sliding window pads its tokens."""
        if window is None:
            return self.rows
        if first_only:
            node = self._node
            lengths = node("Cast", node("Min", self._lengths, window + 1), to=TensorProto.INT32)
            return self.rows._replace(keys=node("Slice", self.rows.keys, [0], [window + 1], [1]), mask=lengths)
        if window not in self._bands:
            self._bands[window] = self._band(window)
        return self._bands[window]

    def rotary_angles(self, theta: float, head_size: int) -> tuple[str, str, str]:
        """Return the positions [tokens, 1], and the cosines and sines [longest, head size / 2]."""
        if theta not in self._angles:
            node = self._node
            columns = node("Unsqueeze", node("Cast", self.columns, to=TensorProto.FLOAT), [1])
            angles = node("Mul", columns, frequencies(theta, head_size))
            self._angles[theta] = node("Unsqueeze", self.positions, [1]), node("Cos", angles), node("Sin", angles)
        return self._angles[theta]

    def mean_weights(self) -> str:
        """Return each slot's weight in its row's mean [rows, 1, longest]."""
        node = self._node
        real = node("Cast", node("LessOrEqual", self.columns, self.last), to=TensorProto.FLOAT)
        return node("Unsqueeze", node("Div", real, node("ReduceSum", real, [1])), [1])

    def _band(self, window: int) -> Slots:
        """Build the blocks of `kernels.attention.band`, whose size is chosen as the graph runs."""
        node = self._node
        whole = node("LessOrEqual", self._longest, WHOLE_ROW_WINDOWS * window)
        block, margin = node("Where", whole, self._longest, window), node("Where", whole, 0, window)
        starts = node("Unsqueeze", node("Range", 0, self._longest, block), [1])  # [blocks, 1]
        first, last = node("Unsqueeze", self.first, [1, 2]), node("Unsqueeze", self.last, [2])  # [rows, 1, 1]

        def tokens_at(offsets: str) -> tuple[str, str]:
            """Return the nearest token, and whether the offset is within the row: both [rows * blocks, offsets]."""
            columns = node("Add", starts, offsets)
            nearest = node("Min", node("Max", columns, 0), last)
            tokens, inside = node("Add", first, nearest), node("Equal", nearest, columns)
            return node("Flatten", tokens, axis=2), node("Flatten", inside, axis=2)

        query_offsets, key_offsets = (
            node("Range", 0, block, 1),
            node("Range", node("Neg", margin), node("Add", block, margin), 1),
        )
        (queries, _), (keys, real) = tokens_at(query_offsets), tokens_at(key_offsets)
        near = node("LessOrEqual", node("Abs", node("Sub", node("Unsqueeze", query_offsets, [1]), key_offsets)), window)
        mask = node("Cast", node("And", node("Unsqueeze", real, [1]), near), to=TensorProto.INT32)
        return Slots(queries, keys, mask, self._slot_of_token(node("Mul", node("Size", starts), block)))

    def _slot_of_token(self, slots_of_a_row: str) -> str:
        return self._node("Add", self._node("Mul", self._row, slots_of_a_row), self.positions)
