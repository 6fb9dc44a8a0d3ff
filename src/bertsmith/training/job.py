"""What a kind of training gives the loop, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn

from bertsmith.model.encoder import Encoder
from bertsmith.results import Metrics


class Batch(Protocol):
    @property
    def examples(self) -> int: ...

    @property
    def tokens(self) -> int: ...


B = TypeVar("B", bound=Batch)


@dataclass(frozen=True)
class Job(Generic[B]):
    network: nn.Module  # holds `encoder` under that name
    encoder: Encoder
    token_ids: np.ndarray  # every id that the batches or the evaluation will look up
    steps_per_epoch: int
    batches: Callable[[int], Sequence[B]]  # a step's micro-batches: a pure function of the step
    loss: Callable[[B], Tensor]  # divided by the targets of the whole step, so that micro-batches add up
    evaluate: Callable[[], Metrics]  # the first metric picks the best model; higher is better
    prepare: Callable[[], None]  # sets trainable weights in place; a run that resumes does not call it
    score_to_match: Callable[[], float]  # asked before training; below it, the starting weights are kept


@dataclass
class Outcome:
    planned_steps: int = 0
    steps: int = 0  # fewer than planned, if --patience ran out
    best_step: int = 0
    seconds: float = 0.0  # in optimizer steps only
    examples: int = 0
    tokens: int = 0
