"""MPNet's relative position bias in the graph, for rows whose length is known only as it runs."""

from torch import Tensor

from bertsmith.kernels.attention.relative_bias import FARTHEST, buckets
from bertsmith.onnx_export.graph import Graph
from bertsmith.onnx_export.indices import Indices


class BiasMatrices:
    """The names of the layers' biases. Layers with the same heads share one."""

    def __init__(self, graph: Graph, indices: Indices) -> None:
        self._node, self._slots = graph.node, indices.rows.keys
        self._written: dict[tuple[bytes, bool], str] = {}

    def of(self, by_bucket: Tensor, *, first_only: bool) -> str:
        """Return a bias [heads, buckets] as attention adds it: [1, heads, queries, keys]."""
        if (key := (by_bucket.detach().cpu().numpy().tobytes(), first_only)) not in self._written:
            self._written[key] = self._write(by_bucket, first_only)
        return self._written[key]

    def _write(self, by_bucket: Tensor, first_only: bool) -> str:
        node = self._node
        length = node("Shape", self._slots, start=1)  # [1]
        longest = node("Squeeze", length)
        distances = node("Range", 0 if first_only else longest, node("Neg", longest), -1)
        columns = node("Add", node("Clip", distances, -FARTHEST, FARTHEST), FARTHEST)
        by_distance = node("Gather", by_bucket[None], node("Gather", buckets(FARTHEST + 1), columns), axis=2)
        if first_only:
            return node("Unsqueeze", by_distance, [2])
        # Repeated, and cut into rows that are one shorter, it moves on by one key for each query. That copies whole
        # rows, where a Gather would copy each number by itself.
        repeated = node("Tile", by_distance, node("Concat", [1, 1], length, axis=0))
        shifted = node("Slice", repeated, length, [2**62], [2])
        rows = node("Reshape", shifted, node("Concat", [0, 0], length, [-1], axis=0))
        return node("Slice", rows, [0], length, [3])
