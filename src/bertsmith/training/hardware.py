"""--device and --precision."""

import os
import re

import torch

from bertsmith.errors import InputError
from bertsmith.kernels.linear import BF16_IS_FASTER
from bertsmith.options import Precision

LEAST_BF16_WIDTH = 256  # on a CPU, narrower models lose more in converting than they gain in products


def choose_device(name: str) -> torch.device:
    """Under torchrun, each process of a machine takes a GPU of its own."""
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
    """Without the model's `width`, auto is fp32 on every CPU: processes agree on that, whatever their processors."""
    if precision == "auto" and device.type == "cpu" and BF16_IS_FASTER and width >= LEAST_BF16_WIDTH:
        return torch.bfloat16
    if precision == "auto" and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if precision == "fp16" and device.type == "cpu":
        raise InputError("--precision fp16 needs a GPU. On a CPU, use fp32 or bf16.")
    return {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
