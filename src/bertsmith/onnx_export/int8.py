"""The int8 scheme of model.onnx, and the same rounding as fake quantization in PyTorch.

Weights have a scale per output, embeddings per row, and activations per token. ONNX Runtime's own dynamic
quantization takes one scale for the whole batch: it is a little faster, but has up to twice the error, and a row's
answer then depends on its neighbours.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from bertsmith.choices import Processor
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import FakeQuantizer
from bertsmith.model.rounding import LEAST_SCALE, Rounding, linears, saved_quantizers, straight_through

# On x86 without VNNI, ONNX Runtime adds two products of a uint8 and a weight in 16 bits, which saturate above 64.
LARGEST_WEIGHT: dict[Processor, int] = {"any": 64, "vnni": 127}
LARGEST_EMBEDDING = 127
COARSE_BITS = 4  # rows that were quantized to this many bits or fewer keep their own levels
GRID_TOLERANCE = 1e-4  # of a step

R = TypeVar("R", bound=FakeQuantizer)


@dataclass(frozen=True)
class TokenRange:
    """A fake quantizer that maps each token's activations to 0..255."""

    zero: int
    lowest: float | None  # where it is known, the token's minimum need not be found
    shortfall: float = 0.0  # of the peak, below the highest integer

    @property
    def steps(self) -> float:
        return 255 - self.zero - self.shortfall

    @property
    def least_peak(self) -> float:
        return LEAST_SCALE if self.lowest is None else -self.lowest * self.steps / self.zero

    def __call__(self, x: Tensor) -> Tensor:
        return straight_through(self._nearest, x)

    def _nearest(self, x: Tensor) -> Tensor:
        peaks = _peaks(x) if self.lowest is None else x.amax(1, keepdim=True)
        scales = peaks.clamp(min=self.least_peak) / self.steps
        return (x / scales).round_().mul_(scales)


SIGNED = TokenRange(zero=128, lowest=None)
ACTIVATED = TokenRange(zero=32, lowest=-0.171)  # the minimum of GELU
# Values that were rounded before are often exactly half their peak. At 63.5, the last bit would decide for all of them.
ROUNDED_BEFORE = TokenRange(zero=128, lowest=None, shortfall=0.001)


def neuron_range(*, gated: bool) -> TokenRange:
    """Return the range of a feed-forward sublayer's activations."""
    return SIGNED if gated else ACTIVATED


def token_ranges(network: Classifier) -> dict[str, TokenRange]:
    """Return the input range of each linear layer that runs in int8, by name."""
    return {
        name: neuron_range(gated=network.spec.gated) if name.endswith("feed_forward.output") else SIGNED
        for name, linear in linears(network).items()
        if name.startswith("encoder.") and linear.weight.numel()
    }


def largest_integers(network: Classifier, processor: Processor) -> dict[str, int]:
    """Return the largest integer of each matrix that is stored in int8, by name."""
    looked_up = ("words",) if network.spec.rope_thetas else ("words", "positions")
    tables = {f"encoder.embeddings.{table}.weight": LARGEST_EMBEDDING for table in looked_up}
    return tables | {f"{name}.weight": LARGEST_WEIGHT[processor] for name in token_ranges(network)}


def int8_quantizers(fake_quantizers: Sequence[R], span: TokenRange) -> tuple[tuple[R, ...], TokenRange]:
    """Return the layer's own fake quantizers that int8 does not replace, and the int8 one that follows them."""
    left = tuple(each for each in fake_quantizers if each not in (Rounding(8, True), Rounding(8, False)))
    return left, ROUNDED_BEFORE if left else span  # a rounded GELU can lie below its minimum


def fake_quantize_rows(matrix: Tensor, largest: int) -> Tensor:
    """Fake-quantize a matrix for training, as `quantize_rows` rounds one of floats."""

    def nearest(x: Tensor) -> Tensor:
        scales = _peaks(x).clamp(min=LEAST_SCALE) / largest
        return (x / scales).round_().mul_(scales)

    return straight_through(nearest, matrix)


def quantize_rows(matrix: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Quantize each row symmetrically. Return the integers, and their scales [rows, 1]."""
    matrix = matrix.detach()
    peaks = _peaks(matrix)
    scales = peaks.clamp(min=LEAST_SCALE) / _steps_to_peak(matrix, peaks, largest)
    integers = (matrix / scales).round_().to(torch.int8)
    # A row of zeros, such as the padding token's, must not give a binary matrix a third value.
    return integers.masked_fill_(peaks == 0, 1), scales.masked_fill_(peaks == 0, 0)


def _steps_to_peak(matrix: Tensor, peaks: Tensor, largest: int) -> Tensor:
    """Return the levels above 0 for each row [rows, 1]: the fewest that hold a coarse row exactly, or `largest`."""
    steps = torch.full_like(peaks, largest)
    if len(matrix[peaks.argmax()].abs().unique()) > 2 * 2**COARSE_BITS:  # spares ordinary matrices the search
        return steps
    rows = peaks[:, 0].nonzero()[:, 0]
    fractions = matrix[rows] / peaks[rows]
    for count in range(1, 2**COARSE_BITS + 1):
        levels = fractions * count
        exact = _peaks(levels.sub_(levels.round()))[:, 0] < GRID_TOLERANCE
        if exact.any():
            steps[rows[exact]] = count
            rows, fractions = rows[~exact], fractions[~exact]
    return steps


def _peaks(x: Tensor) -> Tensor:
    """Return each row's largest magnitude. Reading twice is quicker than writing out the magnitudes."""
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))


@torch.no_grad()
def fake_quantize_network(network: Classifier, processor: Processor = "any") -> Classifier:
    """Return a copy of the network that is fake-quantized wherever the int8 graph quantizes."""
    quantized = copy.deepcopy(network)
    for name, largest in largest_integers(quantized, processor).items():
        matrix = quantized.get_parameter(name)
        matrix.copy_(torch.mul(*quantize_rows(matrix, largest)))
    layers = linears(quantized)
    for name, span in token_ranges(quantized).items():
        own, span = int8_quantizers(saved_quantizers(layers[name]), span)
        layers[name].fake_quantizers = (*own, span)
    return quantized
