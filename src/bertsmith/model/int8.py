"""The int8 scheme of model.onnx, and its twin in PyTorch.

Weights have a scale per output, embeddings per row, and activations per token. ONNX Runtime's own dynamic
quantization takes one scale for the whole batch: it is a little faster, but has up to twice the error, and a row's
answer then depends on its neighbours.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import FeedForward

# Without VNNI, ONNX Runtime adds two products of a uint8 and a weight in 16 bits, which saturate above this.
LARGEST_WEIGHT = 64
LARGEST_EMBEDDING = 127
LEAST_SCALE = 1e-20


@dataclass(frozen=True)
class TokenRange:
    """How a token's activations map to 0..255."""

    zero: int
    lowest: float | None  # where it is known, the token's minimum need not be found

    @property
    def steps(self) -> int:
        return 255 - self.zero

    @property
    def least_peak(self) -> float:
        return LEAST_SCALE if self.lowest is None else -self.lowest * self.steps / self.zero

    def rounded(self, x: Tensor) -> Tensor:
        peak = (x.abs() if self.lowest is None else x).amax(1, keepdim=True).clamp(min=self.least_peak)
        return (x / (peak / self.steps)).round() * (peak / self.steps)


SIGNED = TokenRange(zero=128, lowest=None)
ACTIVATED = TokenRange(zero=32, lowest=-0.171)  # the minimum of GELU


def quantize_rows(matrix: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """The integers, and their scales [rows, 1]."""
    scales = matrix.detach().abs().amax(1, keepdim=True).clamp(min=LEAST_SCALE) / largest
    return (matrix.detach() / scales).round_().to(torch.int8), scales


@torch.no_grad()
def simulated(network: Classifier) -> Classifier:
    """A copy that rounds wherever the int8 graph does."""
    twin = copy.deepcopy(network)
    embeddings = twin.encoder.embeddings
    for table in (embeddings.get_parameter("words.weight"), embeddings.positions.weight):
        table.copy_(torch.mul(*quantize_rows(table, LARGEST_EMBEDDING)))
    activated = {module.output for module in twin.modules() if isinstance(module, FeedForward)}
    for linear in twin.encoder.modules():
        if isinstance(linear, nn.Linear) and linear.weight.numel():
            linear.weight.copy_(torch.mul(*quantize_rows(linear.weight, LARGEST_WEIGHT)))
            span = ACTIVATED if linear in activated else SIGNED
            linear.register_forward_pre_hook(lambda _, inputs, span=span: span.rounded(inputs[0]))
    return twin
