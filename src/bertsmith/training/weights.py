"""The weights that training changes: as they are now, and as they were at the best score."""

import math

from torch import Tensor, nn

from bertsmith.distributed.messages import State
from bertsmith.errors import InputError
from bertsmith.training.optimizer import trainable


class Weights:
    def __init__(self, network: nn.Module) -> None:
        self._live = {name: each.detach() for name, each in [*trainable(network).items(), *network.named_buffers()]}

    def state_dict(self) -> State:
        return self._live

    def load_state_dict(self, state: State) -> None:
        if _shapes(state) != _shapes(self._live):
            raise InputError("The checkpoint holds weights of other shapes than --model has now.")
        for name, weight in self._live.items():
            weight.copy_(state[name])


class Best:
    """The weights that scored highest. Of equal scores the later wins, having seen more data."""

    def __init__(self, weights: Weights) -> None:
        self.step, self._score = 0, -math.inf
        self.misses = 0  # evaluations in a row without a strictly better score
        self._weights = weights
        self._copies: dict[str, Tensor] = {}

    def offer(self, step: int, score: float) -> None:
        self.misses = 0 if score > self._score or not step else self.misses + 1
        if score >= self._score:
            self.step, self._score = step, score
            self._keep(self._weights.state_dict())

    def restore(self) -> None:
        """Makes the best weights the live ones, and lets go of their copy."""
        if self._copies:
            self._weights.load_state_dict(self._copies)
            self._copies.clear()

    def state_dict(self) -> State:
        return {"step": self.step, "score": self._score, "misses": self.misses, **self._copies}

    def load_state_dict(self, state: State) -> None:
        self.step, self._score, self.misses = state["step"], state["score"], state["misses"]
        self._keep({name: value for name, value in state.items() if isinstance(value, Tensor)})

    def _keep(self, weights: State) -> None:
        self._copies.clear()  # first, so that two copies are never alive at once
        self._copies |= {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _shapes(weights: State) -> State:
    return {name: weight.shape for name, weight in weights.items()}
