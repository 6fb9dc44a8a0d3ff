"""--device, --precision and --compile."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from bertsmith.choices import Precision
from bertsmith.errors import InputError
from bertsmith.kernels.attention import varlen
from bertsmith.kernels.linear import BF16_IS_FASTER
from bertsmith.model.encoder import Attention, Encoder

log = logging.getLogger(__name__)

MIN_BF16_WIDTH = 256  # on a CPU, narrower models lose more in converting than they gain in products


def choose_device(name: str) -> torch.device:
    """Resolve --device. Under torchrun, each process of a machine takes a GPU of its own."""
    is_auto = name == "auto"
    if is_auto:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"--device {name} is unknown. Use auto, cpu, cuda or cuda:N.")
    if (device := torch.device(name)).type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here. Use --device cpu.")
    if _has_kernels(torch.cuda.get_device_capability(device)):
        return device
    gpu = torch.cuda.get_device_name(device)
    cause = f"This build of PyTorch, for CUDA {torch.version.cuda}, has no kernels for the {gpu}"
    if not is_auto or "LOCAL_RANK" in os.environ:  # the other processes may have GPUs that work
        raise InputError(f"{cause}. Install a build that has, or use --device cpu.")
    _warn_once(f"{cause}, so the CPU is used. To use the GPU, install a build that has.")
    return torch.device("cpu")


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Tell whether PyTorch was compiled for a GPU of this compute capability.

    Machine code (sm_80) runs on later GPUs of the same major version, and PTX (compute_80) on all later ones. The
    suffix a binds either to one version, and f to one major version.
    """
    if torch.version.cuda is None:  # ROCm names its targets in another way
        return True
    for kind, major, minor, suffix in re.findall(
        r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list())
    ):
        built = int(major), int(minor)
        same_major = built[0] == capability[0] or (kind == "compute" and not suffix)
        if capability == built or (capability > built and same_major and suffix != "a"):
            return True
    return False


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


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
        if encoder.embeddings.relative_bias is not None:
            log.warning("--compile is ignored: it needs FlashAttention, which takes no relative position bias.")
            return None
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
