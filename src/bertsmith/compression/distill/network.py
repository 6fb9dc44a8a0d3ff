"""A network in training, with what only training needs: a recipe's rules, and projections to the teacher's width."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn
from torch.func import functional_call

from bertsmith.compression.distill.matches import MATCH_LOSSES, States
from bertsmith.compression.qat.apply import Rules
from bertsmith.compression.recipe.schema import Match
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Linear

T = TypeVar("T")


class Student(nn.Module):
    def __init__(self, network: Classifier, rules: Rules, matches: Sequence[Match], width: int) -> None:
        """`width` is the teacher's. The projections to it are zero until they are fitted."""
        super().__init__()
        self.encoder, self.pooler, self.head = network.encoder, network.pooler, network.head  # under the same names
        self.pooler_norm = network.pooler_norm
        self.rules, self.matches, self.projections = rules, matches, nn.ModuleDict()
        self._network = (network,)  # in a tuple, where nn.Module does not look for weights
        for index, match in enumerate(matches):
            loss = MATCH_LOSSES[match.loss]
            if network.spec.hidden_size != width and loss.alike and loss.reads != "attention":
                self.projections[str(index)] = Linear(network.spec.hidden_size, width)
        for weight in self.projections.parameters():
            nn.init.zeros_(weight)
        self.to(network.device).eval()

    @property
    def network(self) -> Classifier:
        return self._network[0]

    def projected(self, match: int, states: States) -> States:
        if str(match) not in self.projections:
            return states
        return tuple(self.projections[str(match)](each).float() for each in states)

    def under_rules(self, work: Callable[[], T]) -> T:
        """While it works, the network has its weights as the rules round and mask them."""
        return functional_call(self, self.rules.weights(), (work,), tie_weights=False)

    def forward(self, work: Callable[[], T]) -> T:
        return work()
