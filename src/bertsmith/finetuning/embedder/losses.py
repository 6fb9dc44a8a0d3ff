"""An embedder's losses. Each is of a whole batch, since every row's part depends on the others."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from bertsmith.model.embedder import LEAST_NORM

COSINE_SCALE = 20.0  # the inverse of the temperature; sentence-transformers' for both losses


def for_similarity(vectors: Tensor, *, cosine: bool) -> Tensor:
    """Scale vectors so that their products are logits. A model that compares by the dot product has its own scale."""
    return normalize(vectors, dim=1, eps=LEAST_NORM) * COSINE_SCALE**0.5 if cosine else vectors


def info_nce(queries: Tensor, documents: Tensor, targets: Tensor, excluded: Tensor) -> Tensor:
    """Return the mean cross-entropy of finding each query's target among the documents that are not `excluded`."""
    return cross_entropy((queries @ documents.T).masked_fill(excluded, -torch.inf), targets)


def cosent(firsts: Tensor, seconds: Tensor, lower: Tensor) -> Tensor:
    """Return CoSENT (Su 2022), which needs only the scores' order. `lower[i, j]` says that pair i has the lower one."""
    similarities = (firsts * seconds).sum(1)
    excess = (similarities[:, None] - similarities).masked_fill(~lower, -torch.inf)
    return torch.cat([excess.new_zeros(1), excess.flatten()]).logsumexp(0)
