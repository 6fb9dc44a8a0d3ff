"""A network in training, with what only training needs: a recipe's rules, and projections to the teacher's width."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bertsmith.compression.matches import MATCH_LOSSES, States
from bertsmith.compression.recipe import Match
from bertsmith.compression.rules import Rules
from bertsmith.model.classifier import Classifier

T = TypeVar("T")


class Student(nn.Module):
    def __init__(self, network: Classifier, rules: Rules, matches: Sequence[Match], width: int, seed: int) -> None:
        """`width` is the teacher's."""
        super().__init__()
        self.encoder, self.pooler, self.head = network.encoder, network.pooler, network.head  # under the same names
        self.rules, self.matches, self.projections = rules, matches, nn.ParameterDict()
        self._network = (network,)  # in a tuple, where nn.Module does not look for weights
        own, generator = network.spec.hidden_size, torch.Generator().manual_seed(seed)
        for index, match in enumerate(matches):
            loss = MATCH_LOSSES[match.loss]
            if own != width and loss.alike and loss.reads != "attention":
                self.projections[str(index)] = 0.02 * torch.randn(width, own, generator=generator)
        self.to(network.device).eval()

    @property
    def network(self) -> Classifier:
        return self._network[0]

    def projected(self, match: int, states: States) -> States:
        matrix: Tensor | None = self.projections.get(str(match))
        return states if matrix is None else tuple((each @ matrix.T).float() for each in states)

    def under_rules(self, work: Callable[[], T]) -> T:
        """While it works, the network has its weights as the rules round and mask them."""
        return functional_call(self, self.rules.weights(), (work,), tie_weights=False)

    def forward(self, work: Callable[[], T]) -> T:
        return work()
