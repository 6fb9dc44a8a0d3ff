"""This process's part of a step's rows, in micro-batches."""

import math

import numpy as np
import torch

from bertsmith.data.order import PASS_TOKENS, dealt
from bertsmith.distributed.world import World

GPU_PASS_TOKENS = 16_384


def usual_pass_tokens(device: torch.device) -> int:
    return PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS


def micro_batches(
    rows: np.ndarray,
    lengths: np.ndarray,
    accumulate: int | None,
    world: World,
    device: torch.device,
    pass_tokens: int | None = None,
) -> tuple[list[np.ndarray], bool]:
    """And whether they count. The others wait for the gradient of a process without rows, so it makes one of zero."""
    own = dealt(rows, lengths, world.rank, world.size)
    if not len(own):
        return [rows[:1]], False
    passes = accumulate or math.ceil(lengths[own].sum() / (pass_tokens or usual_pass_tokens(device)))
    return np.array_split(own, min(len(own), passes)), True
