"""A batch as the encoder takes it: the tokens of all rows end to end."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.tokens import Tokens
from bertsmith.kernels.attention import Layout, send


@dataclass(frozen=True)
class Packed:
    ids: Tensor  # [tokens]
    segments: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    first: Tensor  # [rows]: where each row starts
    layout: Layout
    marked: Tensor | None  # [words]: in tagging, the tokens that answer

    @staticmethod
    def of(tokens: Tokens, device: torch.device) -> "Packed":
        arrays = np.stack([tokens.ids, tokens.segments, tokens.positions], dtype=np.int64)
        ids, segments, positions = send(arrays, device)
        marked = None if tokens.marks is None else send(np.flatnonzero(tokens.marks), device)
        return Packed(ids, segments, positions, send(tokens.starts, device), Layout.of(tokens.lengths, device), marked)
