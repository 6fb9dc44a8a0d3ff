"""Split the row of a long document into overlapping windows that fit the encoder.

A document is one row of tokens everywhere else. Only the classifier splits it, and pools its windows' logits.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer

from bertsmith.data.tokens import Tokens, concat_aranges, ranges, with_word_cache
from bertsmith.options.groups import StepOptions

OVERLAP = 32  # tokens, so that most sentences lie whole in some window
# Where most rows must be split anyway: one sentence stands out more in a short window, and attention costs less.
SHORT_WINDOW = 128
STEP_ROW_TOKENS = 512  # with longer rows than this, a step takes fewer of them
LEAST_STEP_ROWS = 4


@dataclass(frozen=True)
class Windows:
    """How a row is split: into the fewest windows of equal length, each within the row's own special tokens."""

    size: Annotated[int, Field(gt=0)]  # the most tokens in one, with the special ones
    opening: Annotated[int, Field(ge=0)]  # special tokens before the text
    closing: Annotated[int, Field(ge=0)]  # and after it

    def __post_init__(self) -> None:
        if self.room < 1:
            raise ValueError("a window has no room beside its special tokens")

    @staticmethod
    def of(tokenizer: Tokenizer, size: int) -> "Windows":
        return Windows(size, *map(len, with_word_cache(tokenizer).special_ids))

    @property
    def special(self) -> int:
        return self.opening + self.closing

    @property
    def room(self) -> int:
        return self.size - self.special

    @property
    def overlap(self) -> int:
        """The fewest tokens that a window shares with the next."""
        return min(OVERLAP, self.room // 4)

    def measure(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many windows each row has, and how many tokens of its text each of them holds."""
        text = lengths - self.special
        counts = np.maximum(1, -(-(text - self.overlap) // (self.room - self.overlap)))
        return counts, -(-(text + (counts - 1) * self.overlap) // counts)

    def cut_out(self, tokens: Tokens, rows: np.ndarray, skipped: np.ndarray, widths: np.ndarray) -> Tokens:
        """Return `widths` tokens of each row's text, after `skipped` ones, between the row's special tokens."""
        first, end = tokens.starts[rows], tokens.starts[rows] + tokens.lengths[rows]
        starts = np.stack([first, first + self.opening + skipped, end - self.closing], 1)  # [rows, 3]
        sizes = np.stack(np.broadcast_arrays(self.opening, widths, self.closing), 1)
        taken = ranges(starts.ravel(), sizes.ravel())
        return Tokens(tokens.ids[taken], tokens.token_type_ids[taken], sizes.sum(1))


@dataclass(frozen=True)
class SplitRows:
    """Rows as an encoder reads them."""

    windows: Tokens
    counts: np.ndarray  # [rows]: how many windows each has

    @staticmethod
    def of(tokens: Tokens, windows: Windows | None) -> "SplitRows":
        """Split the rows that are longer than a window. With None, all stay whole."""
        if windows is None or tokens.lengths.max(initial=0) <= windows.size:
            return SplitRows(tokens, np.ones_like(tokens.lengths))
        counts, widths = windows.measure(tokens.lengths)
        spare = tokens.lengths - windows.special - widths  # [rows]: the tokens of text that a window leaves out
        row = np.repeat(np.arange(len(tokens)), counts)  # [windows]
        skipped = concat_aranges(counts) * spare[row] // np.maximum(counts - 1, 1)[row]
        return SplitRows(windows.cut_out(tokens, row, skipped, widths[row]), counts)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def window_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of these rows' windows."""
        return ranges(self._starts[rows], self.counts[rows])


def window_lengths(lengths: np.ndarray, windows: Windows | None) -> np.ndarray:
    """Return the lengths of the windows that rows of these lengths are split into."""
    if windows is None:
        return lengths
    counts, widths = windows.measure(lengths)
    return np.repeat(widths + windows.special, counts)


def rows_per_step(batch_size: int, lengths: np.ndarray, windows: Windows | None) -> int:
    """Return --batch-size. Its default shrinks for long documents, to as many as have the tokens of that many rows."""
    if windows is None or batch_size != StepOptions.batch_size:
        return batch_size
    within_budget = round(batch_size * max(STEP_ROW_TOKENS, windows.size) / float(lengths.mean()))
    return min(batch_size, max(LEAST_STEP_ROWS, within_budget))
