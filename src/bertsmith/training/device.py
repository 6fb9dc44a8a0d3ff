"""--device, --precision and --compile."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bertsmith.choices import Precision
from bertsmith.errors import InputError
from bertsmith.kernels import varlen
from bertsmith.kernels.linear import BF16_IS_FASTER
from bertsmith.model.encoder import Attention, Encoder

log = logging.getLogger(__name__)

MIN_BF16_WIDTH = 256  # on a CPU, narrower models lose more in converting than they gain in products


def choose_device(name: str) -> torch.device:
    """Resolve --device. Under torchrun, each process of a machine takes a GPU of its own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"--device {name} is unknown. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here. Use --device cpu.")
    return device


def choose_dtype(precision: Precision, device: torch.device, width: int = 0) -> torch.dtype:
    """Resolve --precision. Without the model's `width`, auto is fp32 on every CPU, so that all hosts agree."""
    if precision == "auto" and device.type == "cpu" and BF16_IS_FASTER and width >= MIN_BF16_WIDTH:
        return torch.bfloat16
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if precision == "fp16" and device.type == "cpu":
        raise InputError("--precision fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    return {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


RECOMPILE_LIMIT = 64  # of one function; torch's own 8 are too few for a model whose layers are pruned differently


class CompiledLayers:
    """The encoder's layers under torch.compile. Layers of one shape share their code, so depth costs no time."""

    def __init__(self, encoder: Encoder) -> None:
        # Pretraining calls whole layers, and the other jobs call sublayers.
        modules = [*encoder.layers, *(sublayer for sublayer, _ in encoder.sublayers())]
        self._forwards = {module: torch.compile(module.forward, dynamic=True) for module in modules}

    @staticmethod
    def if_possible(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> "CompiledLayers | None":
        """Compile the layers if FlashAttention can run. Padded attention would be recompiled for every batch."""
        attention = next(each for each in encoder.modules() if isinstance(each, Attention))
        if varlen.supports(device, dtype, attention.unit_size):
            return CompiledLayers(encoder)
        log.warning("--compile is ignored: it needs FlashAttention, and so an Ampere or newer GPU and 16 bits.")
        return None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the compiled layers in the block. Evaluation, which is in fp32, runs outside it and compiles nothing."""
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            # DDP gets its gradients between the layers as it is, and need not cut them up.
            with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT, optimize_ddp=False):
                yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]
