"""Text that the teacher was not trained on.

On its own training rows a teacher is sure and right, and its logits say little more than the labels. With some tokens
replaced, they show how it weighs words, and the student sees rare ones often.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bertsmith.data.tokens import Tokens


@dataclass(frozen=True)
class Noise:
    tokens: Tokens  # of all training rows
    share: float
    seed: int

    def applied(self, tokens: Tokens, rows: np.ndarray, step: int) -> Tokens:
        """Those rows of `tokens`, which are ours or the same places in another vocabulary.

        What happens to a row depends on the step alone, and not on the rows beside it.
        """
        taken = tokens.take(rows)
        if not self.share or not len(self._donors):
            return taken
        draws = np.concatenate(
            [np.random.default_rng([self.seed, step, row]).random((tokens.lengths[row], 2)) for row in rows]
        )
        replaced = (draws[:, 0] < self.share) & ~np.isin(self.tokens.ids[tokens.places_of(rows)], self._frame)
        donors = self._donors[(draws[:, 1] * len(self._donors)).astype(np.int64)]
        return replace(taken, ids=np.where(replaced, tokens.ids[donors], taken.ids))

    @cached_property
    def _frame(self) -> np.ndarray:
        """The special tokens around every text."""
        return self.tokens.ids[[0, -1]]

    @cached_property
    def _donors(self) -> np.ndarray:
        """One place for each distinct piece."""
        pieces, places = np.unique(self.tokens.ids, return_index=True)
        return places[~np.isin(pieces, self._frame)]
