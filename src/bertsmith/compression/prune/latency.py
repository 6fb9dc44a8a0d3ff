"""The latency of a sublayer at each size, measured in ONNX Runtime on this machine and on the user's text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bertsmith.compression.benchmark import pass_seconds
from bertsmith.data.tokens import Tokens
from bertsmith.inference.session import Session
from bertsmith.model.classifier import Classifier
from bertsmith.model.spec import Spec
from bertsmith.onnx_export.export import build_graph

WIDTH_STEP = 16  # ONNX Runtime's int8 kernels compute 16 columns at once
MIN_GROWTH = 0.02  # of the emptied model's time, from no units to all: noise must not make any unit free

Curve = tuple[list[int], list[float]]  # numbers of units from 0 up, and their seconds


@dataclass(frozen=True)
class LatencyTable:
    """Latency curves, from which the time of any pruned model is interpolated."""

    # Attention and feed-forward; then the same in the last layer, which in a classifier runs for first tokens only.
    curves: list[Curve]

    def seconds(self, sublayer: int, sublayers: int, units: np.ndarray | int) -> np.ndarray:
        return np.asarray(np.interp(units, *self.curves[sublayer % 2 + 2 * (sublayer >= sublayers - 2)]))

    def total(self, sizes: Sequence[int]) -> float:
        return float(sum(self.seconds(index, len(sizes), units) for index, units in enumerate(sizes)))

    @staticmethod
    def measure(spec: Spec, texts: Tokens) -> "LatencyTable":
        """Time each point as a two-layer model with one non-empty sublayer, minus a model with none."""
        heads, width = max(spec.heads), max(spec.intermediate_sizes)
        grids = [_grid(heads, 1), _grid(width, WIDTH_STEP)] * 2
        shapes = [[units * (at == kind) for at in range(4)] for kind, grid in enumerate(grids) for units in grid]
        sessions = [_session(spec, shape) for shape in [[0] * 4, *shapes]]
        empty, *times = pass_seconds(sessions, replace(texts, ids=np.zeros_like(texts.ids)))
        curves = []
        for grid in grids:
            extra, times = np.array(times[: len(grid)]) - empty, times[len(grid) :]
            rising = np.maximum.accumulate(extra.clip(0)) + MIN_GROWTH * empty * np.array(grid) / max(grid, default=1)
            curves.append(([0, *grid], [0.0, *rising.tolist()]))
        return LatencyTable(curves)


def _grid(largest: int, step: int) -> list[int]:
    """Choose the sizes to time. The smallest shows a sublayer's fixed cost."""
    return sorted({min(step, largest), largest // (3 * step) * step, largest} - {0})


def _session(spec: Spec, sizes: Sequence[int]) -> Session:
    """Build an int8 session for a two-layer model of these sizes, with random weights."""
    last = len(spec.heads) - 1
    spec = spec.of_layers([min(1, last), last])  # where some layers are local, most are, but not the lowest
    spec = replace(spec, vocab_size=1, heads=tuple(sizes[0::2]), intermediate_sizes=tuple(sizes[1::2]))
    network, generator = Classifier(spec, 1), torch.Generator().manual_seed(0)
    weights = {name: 0.05 * torch.randn(each.shape, generator=generator) for name, each in network.state_dict().items()}
    return Session(build_graph(network.assign(weights), int8=True))
