"""What a kind of training gives the loop, and what it gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from bertsmith.model.encoder import Encoder
from bertsmith.results import Metrics

B = TypeVar("B")


@dataclass(frozen=True)
class Step(Generic[B]):
    batches: Sequence[B]  # this process's micro-batches: at least one, if need be one that counts for nothing
    examples: int  # of all processes, and likewise:
    tokens: int


@dataclass(frozen=True)
class Job(Generic[B]):
    network: nn.Module  # holds `encoder` under that name
    encoder: Encoder
    token_ids: np.ndarray  # every id that the batches or the evaluation will look up
    steps_per_epoch: int
    step: Callable[[int], Step[B]]  # a pure function of the step's number
    # Divided by the targets of the whole step, so that micro-batches and processes add up. With `terms`, one for each.
    loss: Callable[[B], Tensor]
    evaluate: Callable[[], Metrics]  # the first metric picks the best model; higher is better
    prepare: Callable[[], None]  # sets trainable weights in place; a run that resumes does not call it
    score_to_match: Callable[[], float]  # asked before training; below it, the starting weights are kept
    terms: Sequence[str] = ()  # the names under which the loss's parts are logged
    before_update: Callable[[], None] = lambda: None  # sees the step's gradients, and may change buffers in place
    unripe_steps: int = 0  # only weights that have had more steps than this can be the best


@dataclass
class Outcome:
    planned_steps: int = 0
    exchange: str = "allreduce"
    overlap: bool = True
    steps: int = 0  # fewer than planned, if --patience ran out
    best_step: int = 0
    seconds: float = 0.0  # in optimizer steps only
    examples: int = 0
    tokens: int = 0
