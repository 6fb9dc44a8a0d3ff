"""The encoder with a head on each row's first token, or in tagging on each word's."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.tokens import Tokens
from bertsmith.model.encoder import ACTIVATIONS, Encoder, Linear
from bertsmith.model.packed import Packed
from bertsmith.model.spec import Spec


class Classifier(nn.Module):
    def __init__(self, spec: Spec, classes: int) -> None:
        """The weights have shapes but no values until `assign`."""
        super().__init__()
        self.spec = spec
        with torch.device("meta"):
            self.encoder = Encoder(spec)
            self.pooler = None if spec.per_token else Linear(spec.hidden_size, spec.hidden_size)
            self.head = Linear(spec.hidden_size, classes)

    def assign(self, weights: Mapping[str, Tensor]) -> "Classifier":
        self.load_state_dict(weights, assign=True)
        return self.eval()

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def states(self, batch: Packed) -> Tensor:
        """[answers, hidden]"""
        return self.answering(self.encoder(batch, first_only=True), batch)

    @staticmethod
    def answering(hidden: Tensor, batch: Packed) -> Tensor:
        return hidden if batch.marked is None else hidden.index_select(0, batch.marked)

    def pool(self, states: Tensor) -> Tensor:
        return states if self.pooler is None else ACTIVATIONS[self.spec.pooler_activation](self.pooler(states))

    def forward(self, batch: Packed) -> Tensor:
        """[answers, classes]"""
        return self.top(self.states(batch))

    def top(self, states: Tensor) -> Tensor:
        """There is no dropout before the head: a probe's large weights would amplify it."""
        # For the same reason, and because it costs nothing, the head never runs in 16 bits.
        with torch.autocast("cuda" if states.is_cuda else "cpu", enabled=False):
            return self.head(self.pool(states.float()))

    @torch.no_grad()
    def logits(self, tokens: Tokens) -> np.ndarray:
        return self(Packed.of(tokens, self.device)).cpu().numpy()
