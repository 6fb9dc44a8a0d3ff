"""The sample of the user's text on which units are scored and refitted."""

from collections.abc import Sequence

import numpy as np
import torch

from bertsmith.data.batching import by_length, take_within
from bertsmith.data.documents import SplitRows, Windows
from bertsmith.data.tokens import Tokens
from bertsmith.model.packed import Packed

Calibration = Sequence[Packed]

TOKENS = 40_000
TOKENS_BEFORE_TRAINING = 16_000  # training makes up for a noisier choice faster than more tokens would
MIN_ROWS = 200  # a classifier's last layer sees one token of each row, however long the rows are
BATCH_TOKENS = 1024  # a backward pass keeps every layer's activations


def split_calibration(
    texts: Tokens, seed: int, tokens: int = TOKENS, windows: Windows | None = None
) -> tuple[Tokens, Tokens]:
    """Draw random rows or windows to calibrate on, and other rows on which to compare a candidate with the original."""
    order = np.random.default_rng(seed).permutation(len(texts))
    held_out = len(order) // 4

    def sample(source: Tokens, rows: np.ndarray, budget: int) -> Tokens:
        return source.take(take_within(rows, source.lengths, budget, min_rows=MIN_ROWS))

    calibration = sample(texts, order[held_out:], tokens)
    if len(split := SplitRows.of(calibration, windows).windows) > len(calibration):
        calibration = sample(split, np.random.default_rng(seed).permutation(len(split)), tokens)
    return calibration, sample(texts, order[: held_out or 1], tokens // 2)


def calibration_batches(tokens: Tokens, device: torch.device) -> Calibration:
    return [Packed.of(tokens.take(rows), device) for rows in by_length(tokens.lengths, BATCH_TOKENS, BATCH_TOKENS)]
