"""What a checkpoint is made of: the states of a few named parts."""

from typing import Protocol

from bertsmith.distributed.messages import State

DIVERGENCE_ADVICE = "Lower --lr, or use --precision fp32."


class Part(Protocol):
    def state_dict(self) -> State:
        """The live tensors, not copies of them."""

    def load_state_dict(self, state: State) -> None:
        """Copies what it keeps: the tensors are mapped from a file that will be removed."""
