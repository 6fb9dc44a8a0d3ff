"""Training only the embedding rows that the data uses: often a tenth of a table that is half of the model."""

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.model.encoder import Embeddings

WORDS = "encoder.embeddings.words.weight"


class UsedRows(nn.Module):
    """Stands in for the word embeddings. The other rows never have a gradient, so AdamW would only decay them."""

    def __init__(self, embeddings: Embeddings, token_ids: np.ndarray) -> None:
        super().__init__()
        table = embeddings.get_parameter("words.weight")
        self._rows = torch.from_numpy(np.unique(token_ids)).to(table.device, torch.int64)
        # An id that was not announced gets an index out of range: an error, not a wrong row.
        self._slots = torch.full((len(table),), len(self._rows), device=table.device)
        self._slots[self._rows] = torch.arange(len(self._rows), device=table.device)
        self.weight = nn.Parameter(table.detach()[self._rows], table.requires_grad)
        self._replaced = embeddings, embeddings.words  # in a tuple, where nn.Module does not look for weights
        embeddings.words = self

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(self._slots[ids], self.weight)

    @torch.no_grad()
    def restore(self, decay: float) -> None:
        """Puts the whole table back. `decay` is the product of 1 - rate * weight decay over the steps taken."""
        embeddings, words = self._replaced
        embeddings.words = words
        if self.weight.requires_grad:
            words.get_parameter("weight").mul_(decay).index_copy_(0, self._rows, self.weight)
