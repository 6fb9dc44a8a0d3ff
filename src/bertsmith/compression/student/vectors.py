"""The student's token vectors at the start, and each token's nearest neighbours, from the teacher's word embeddings."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

WIDTH = 128
MOST_ROWS = 36_000  # 4.6 MB in int8
MOST_STAND_INS = 8192
NEIGHBOURS = 8
BLOCK = 1024  # tokens whose similarities are held at once


class TokenVectorSource:
    def __init__(self, embeddings: Tensor, ids: np.ndarray) -> None:
        """`ids` are those of the training text. In a large vocabulary they decide which tokens get a row."""
        self._embeddings = embeddings.float().cpu()
        counts = np.bincount(ids, minlength=len(embeddings))
        self._by_count = np.argsort(-counts, kind="stable")  # then by id, which most vocabularies give by frequency
        self._used, self._kept = np.flatnonzero(counts), np.sort(self._by_count[:MOST_ROWS])

    @cached_property
    def _components(self) -> Tensor:
        """Project every token onto the kept ones' principal components [vocabulary, width], at unit variance."""
        mean = (kept := self._embeddings[self._kept]).mean(0)
        axes = torch.linalg.eigh(torch.cov(kept.double().T))[1][:, -WIDTH:].float()
        axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # a resumed run must get the same signs
        projected = self._embeddings @ axes - mean @ axes
        return projected / projected[self._kept].std().clamp(min=1e-12)

    @property
    def table(self) -> Tensor:
        return self._components[self._kept]

    @cached_property
    def row_of_id(self) -> Tensor:
        """Map each id to its row of `table`. One without a row takes that of the most similar common token."""
        ids = np.arange(len(self._embeddings))
        if len(left_out := np.setdiff1d(ids, self._kept)):
            ids[left_out] = _nearest(self._components, left_out, self._by_count[:MOST_STAND_INS], 1)[:, 0]
        return torch.from_numpy(np.searchsorted(self._kept, ids))

    def neighbours(self, special: np.ndarray) -> np.ndarray:
        """Return [vocabulary, NEIGHBOURS]: for a token of the text its most similar ones, and for others itself."""
        table = np.arange(len(self._embeddings), dtype=np.int32)[:, None].repeat(NEIGHBOURS, 1)
        words, candidates = np.setdiff1d(self._used, special), np.setdiff1d(self._kept, special)
        if len(words) and len(candidates) > NEIGHBOURS:
            centred = self._embeddings - self._embeddings.mean(0)
            table[words] = _nearest(centred, words, candidates, NEIGHBOURS + 1)[:, 1:]
        return table


def _nearest(vectors: Tensor, ids: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return [ids, count]: the candidates with the highest cosine."""
    keys = normalize(vectors[candidates], dim=1).T
    blocks = (ids[first : first + BLOCK] for first in range(0, len(ids), BLOCK))
    return candidates[torch.cat([(vectors[block] @ keys).topk(count).indices for block in blocks]).numpy()]
