"""The student while it trains, with what only training needs: fake quantizers, masks and projections."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn
from torch.func import functional_call

from bertsmith.compression.distill.matches import MATCH_LOSSES, States
from bertsmith.compression.qat.apply import QatController
from bertsmith.compression.recipe.schema import Match
from bertsmith.model.classifier import Classifier
from bertsmith.model.encoder import Linear

T = TypeVar("T")


class StudentWrapper(nn.Module):
    """Wraps a student with its recipe's rules, and with projections of its hidden states to the teacher's width."""

    def __init__(self, network: Classifier, rules: QatController, matches: Sequence[Match], teacher_width: int) -> None:
        super().__init__()
        self.encoder, self.pooler, self.head = network.encoder, network.pooler, network.head  # same weight names
        self.pooler_norm = network.pooler_norm
        self.rules, self.matches, self.projections = rules, matches, nn.ModuleDict()
        self._network = (network,)  # in a tuple, where nn.Module does not look for weights
        for index, match in enumerate(matches):
            loss = MATCH_LOSSES[match.loss]
            if network.spec.hidden_size != teacher_width and loss.same_shape and loss.reads != "attention":
                self.projections[str(index)] = Linear(network.spec.hidden_size, teacher_width)
        for weight in self.projections.parameters():  # until they are fitted
            nn.init.zeros_(weight)
        self.to(network.device).eval()

    @property
    def network(self) -> Classifier:
        return self._network[0]

    def project(self, match: int, states: States) -> States:
        if str(match) not in self.projections:
            return states
        return tuple(self.projections[str(match)](each).float() for each in states)

    def run_compressed(self, work: Callable[[], T]) -> T:
        """Call `work` while the network's weights are replaced by their quantized and masked versions."""
        return functional_call(self, self.rules.weights(), (work,), tie_weights=False)

    def forward(self, work: Callable[[], T]) -> T:
        return work()
