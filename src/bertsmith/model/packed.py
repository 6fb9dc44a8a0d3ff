"""A batch as the encoder takes it: the tokens of all rows end to end."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.tokens import Tokens
from bertsmith.kernels.attention.packed import AttentionLayout
from bertsmith.kernels.attention.rotary import RotaryAngles
from bertsmith.kernels.runtime import send


@dataclass(frozen=True)
class Packed:
    ids: Tensor  # [tokens]
    token_type_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    first: Tensor  # [rows]: where each row starts
    layout: AttentionLayout
    word_starts: Tensor | None  # [words]: in tagging, the index of each word's first token
    prompt_lengths: Tensor | None = None  # [rows]: the first tokens, which an embedder does not pool
    _angles: dict[tuple[float, int], RotaryAngles] = field(default_factory=dict, init=False)

    @property
    def row_of_token(self) -> Tensor:
        return (self.positions == 0).cumsum(0) - 1

    def rotary_angles(self, theta: float, head_size: int) -> RotaryAngles:
        """Return the tokens' rotary angles, which the layers share."""
        if torch.compiler.is_compiling():  # a layer that runs again for its backward pass must find the same graph
            return RotaryAngles.of(self.positions, theta, head_size)
        if (theta, head_size) not in self._angles:
            self._angles[theta, head_size] = RotaryAngles.of(self.positions, theta, head_size)
        return self._angles[theta, head_size]

    def first_tokens(self, states: Tensor) -> Tensor:
        """Select each row's first token [rows, width]. States that have one token per row pass unchanged."""
        return states if len(states) == len(self.first) else states.index_select(0, self.first)

    def sums(self, states: Tensor) -> Tensor:
        """Sum the states [tokens, width] of each row, to [rows, width]."""
        return states.new_zeros(len(self.first), states.shape[1]).index_add(0, self.row_of_token, states)

    def means(self, states: Tensor) -> Tensor:
        return self.sums(states) / self.sums(torch.ones_like(states[:, :1]))

    @staticmethod
    def of(tokens: Tokens, device: torch.device) -> "Packed":
        arrays = np.stack([tokens.ids, tokens.token_type_ids, tokens.positions], dtype=np.int64)
        ids, token_type_ids, positions = send(arrays, device)
        word_starts = None if tokens.word_starts is None else send(np.flatnonzero(tokens.word_starts), device)
        return Packed(
            ids,
            token_type_ids,
            positions,
            send(tokens.starts, device),
            AttentionLayout.of(tokens.lengths, device),
            word_starts,
            None if tokens.prompt_lengths is None else send(tokens.prompt_lengths, device),
        )
