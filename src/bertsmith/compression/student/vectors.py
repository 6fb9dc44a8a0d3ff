"""The student's token vectors at the start, and each token's nearest neighbours, from the teacher's word embeddings."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from bertsmith.inference.manifest import StudentSpec
from bertsmith.model.student import TokenVectors

WIDTH = 128
MOST_ROWS = 36_000  # 4.6 MB in int8
MOST_STAND_INS = 8192
NEIGHBOURS = 8
PROJECTION_SCALE = 0.3  # every step changes the projection, so it learns more slowly than a row of the table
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
    def ids(self) -> np.ndarray:
        """Return the token of each row of `table`."""
        return self._kept

    @property
    def table(self) -> Tensor:
        return self._components[self._kept]

    @property
    def features(self) -> Tensor:
        """Return all of the teacher's embedding for each row of `table`, standardized."""
        kept = self._embeddings[self._kept]
        return (kept - kept.mean(0)) / kept.std().clamp(min=1e-12)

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


class ProjectedVectors(TokenVectors):
    """Token vectors in training: a table, plus a learned projection of the teacher's embeddings.

    PCA keeps what varies most, not what the task needs. The projection recovers that, for tokens that training never
    sees too, and costs nothing once it is folded into the table.
    """

    def __init__(self, spec: StudentSpec, source: TokenVectorSource) -> None:
        super().__init__(spec)
        self.load_state_dict({"words.weight": source.table, "row_of_id": source.row_of_id})
        self.features = nn.Parameter(PROJECTION_SCALE * source.features, requires_grad=False)
        self.projection = nn.Parameter(torch.zeros(self.features.shape[1], spec.width))
        self._spec = spec

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids) + self.features[self.row_of_id[ids]] @ self.projection

    @torch.no_grad()
    def fold(self) -> TokenVectors:
        table, plain = self.words.get_parameter("weight") + self.features @ self.projection, TokenVectors(self._spec)
        plain.load_state_dict({"words.weight": table, "row_of_id": self.row_of_id})
        return plain


def _nearest(vectors: Tensor, ids: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return [ids, count]: the candidates with the highest cosine."""
    keys = normalize(vectors[candidates], dim=1).T
    blocks = (ids[first : first + BLOCK] for first in range(0, len(ids), BLOCK))
    return candidates[torch.cat([(vectors[block] @ keys).topk(count).indices for block in blocks]).numpy()]
