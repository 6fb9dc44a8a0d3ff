"""This process's part of a step's rows, in micro-batches."""

import math

import numpy as np
import torch

from bertsmith.data.order import PASS_TOKENS, dealt
from bertsmith.distributed.world import World

GPU_PASS_TOKENS = 16_384


def micro_batches(
    rows: np.ndarray, lengths: np.ndarray, accumulate: int | None, world: World, device: torch.device
) -> tuple[list[np.ndarray], bool]:
    """And whether they count. The others wait for the gradient of a process without rows, so it makes one of zero."""
    own = dealt(rows, lengths, world.rank, world.size)
    if not len(own):
        return [rows[:1]], False
    pass_tokens = PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS
    return np.array_split(own, min(len(own), accumulate or math.ceil(lengths[own].sum() / pass_tokens))), True
