"""The objectives' heads. Each takes states [labels, states per label, hidden] and returns its summed loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.kernels.decoding import decoder_loss
from bertsmith.model.encoder import Linear
from bertsmith.model.language_head import Transform
from bertsmith.model.spec import Spec

GROUP_PAIRS = 16
PROJECTION_SIZE = 128


class SharedLayers(NamedTuple):
    """What the heads of one network have in common."""

    pool: Callable[[Tensor], Tensor]
    transform: Callable[[Tensor], Tensor] | None  # the MLM head's
    decoder: tuple[Tensor, Tensor] | None  # the MLM head's weight and bias
    temperature: float


class Head(nn.Module):
    decodes = pools = False  # whether it needs the shared decoder, and the pooler


class MaskedLMHead(Head):
    """Predicts a masked token from its own state."""

    decodes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        assert shared.transform and shared.decoder
        return decoder_loss(shared.transform(states[:, 0]), *shared.decoder, labels.long())


class SpanBoundaryHead(Head):
    """Predicts a masked token from its two neighbours' states."""

    decodes = True

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.transform = Transform(2 * spec.hidden_size, spec.embedding_size, spec.norm_eps)

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        assert shared.decoder
        return decoder_loss(self.transform(states.flatten(1)), *shared.decoder, labels.long())


class TokenHead(Head):
    """Classifies tokens or, with one output, regresses on them."""

    def __init__(self, spec: Spec, outputs: int, states: int = 1) -> None:
        super().__init__()
        self.transform = Transform(states * spec.hidden_size, spec.hidden_size, spec.norm_eps)
        self.output = Linear(spec.hidden_size, outputs)

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        predicted = self.output(self.transform(states.flatten(1))).float()
        if predicted.shape[1] == 1:
            return functional.mse_loss(predicted[:, 0], labels, reduction="sum")
        return functional.cross_entropy(predicted, labels.long(), reduction="sum")


class SequenceHead(Head):
    """Classifies rows from their pooled first token."""

    pools = True

    def __init__(self, spec: Spec, classes: int) -> None:
        super().__init__()
        self.output = Linear(spec.hidden_size, classes)

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        return functional.cross_entropy(self.output(shared.pool(states[:, 0])).float(), labels.long(), reduction="sum")


class QuickThoughtsHead(Head):
    """Finds each row's partner in its group. Partners are adjacent, and a label is the pair's index in the group."""

    pools = True

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.projection = Linear(spec.hidden_size, PROJECTION_SIZE)

    def project(self, pooled: Tensor) -> Tensor:
        return torch.tanh(self.projection(pooled))

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        vectors = functional.normalize(self.project(shared.pool(states[:, 0])).float())
        earlier, later = vectors.view(-1, GROUP_PAIRS, 2, PROJECTION_SIZE).unbind(2)
        cosines = (earlier @ later.mT).float()  # [groups, pairs, pairs]
        logits = torch.stack([cosines, cosines.mT], 2).flatten(0, 2) / shared.temperature  # [rows, pairs]
        return functional.cross_entropy(logits, labels.long(), reduction="sum")


class FastSentHead(Head):
    """Pulls each token's state towards the first token of the partner row."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.token, self.sentence = (Transform(spec.hidden_size, spec.hidden_size, spec.norm_eps) for _ in range(2))

    def forward(self, states: Tensor, labels: Tensor, shared: SharedLayers) -> Tensor:
        cosines = functional.cosine_similarity(self.token(states[:, 0]).float(), self.sentence(states[:, 1]).float())
        return (1 - cosines).square().sum()
