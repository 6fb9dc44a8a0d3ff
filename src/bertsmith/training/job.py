"""What a kind of training gives the loop and gets back, and how a step's rows become micro-batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.batching import PASS_TOKENS, ListShuffle, Shuffle, deal_rows
from bertsmith.distributed.world import World
from bertsmith.model.network import Backbone
from bertsmith.results import Metrics
from bertsmith.training.weights import UsedRows

B = TypeVar("B")


@dataclass
class TrainingState:
    """A training's plan and progress. Checkpoints store it under these field names."""

    planned_steps: int = 0
    planned_tokens: int = 0  # if set, the run's length is in tokens instead of steps
    exchange: str = "allreduce"
    overlap: bool = True
    steps: int = 0  # fewer than planned, if --patience ran out
    best_step: int = 0
    seconds: float = 0.0  # in optimizer steps only
    examples: int = 0
    tokens: int = 0
    steps_by_task: dict[str, int] = field(default_factory=dict)
    tokens_by_task: dict[str, int] = field(default_factory=dict)

    @property
    def planned(self) -> int:
        """The run's length in its own unit, tokens or steps. `done` and `done_by_task` use the same unit."""
        return self.planned_tokens or self.planned_steps

    @property
    def done(self) -> int:
        return self.tokens if self.planned_tokens else self.steps

    @property
    def done_by_task(self) -> dict[str, int]:
        return self.tokens_by_task if self.planned_tokens else self.steps_by_task

    def figures(self) -> dict[str, Any]:
        """Return the counts and speeds, under the names that results give them."""
        seconds = self.seconds if self.steps else math.inf
        speeds = {"examples_per_second": self.examples / seconds, "tokens_per_second": self.tokens / seconds}
        counts = {"steps": self.steps, "best_step": self.best_step, "train_seconds": self.seconds}
        return counts | speeds | {"exchange": self.exchange}

    def count(self, step: "Step[B]") -> None:
        """Add a finished step to the counts."""
        self.steps += 1
        self.examples += step.examples
        self.tokens += step.tokens
        # New dicts, since the copy for a timing run shares the old ones.
        self.steps_by_task = _add_counts(self.steps_by_task, step.tasks, 1)
        self.tokens_by_task = _add_counts(self.tokens_by_task, step.tasks, step.tokens)


def _add_counts(counts: dict[str, int], names: Sequence[str], amount: int) -> dict[str, int]:
    return counts | {name: counts.get(name, 0) + amount for name in names}


@dataclass(frozen=True)
class Step(Generic[B]):
    """The data of one optimizer step."""

    batches: Sequence[B]  # this rank's micro-batches: at least one, if need be a dummy with zero loss
    examples: int  # over all ranks
    tokens: int  # over all ranks
    tasks: Sequence[str] = ()  # the loss terms that this step runs; empty for all


@dataclass(frozen=True)
class Job(Generic[B]):
    """What the loop needs for one kind of training: the network, its batches, its loss and its evaluation."""

    network: nn.Module  # holds `encoder` under that name
    encoder: Backbone
    token_ids: np.ndarray | None  # every id that the batches or the evaluation will look up; None for all
    steps_per_epoch: int
    step: Callable[[TrainingState], Step[B]]  # a pure function of the counts so far
    # Divided by the targets of the whole step, so that micro-batches and processes add up. With `terms`, one for each.
    loss: Callable[[B], Tensor]
    evaluate: Callable[[], Metrics]
    # Initializes trainable weights in place, and may return their score. A run that resumes does not call it.
    prepare: Callable[[], float | None]
    score_to_match: Callable[[], float]  # asked before training; below it, the starting weights are kept
    terms: Sequence[str] = ()  # the names under which the loss's parts are logged
    before_update: Callable[[], None] = lambda: None  # sees the step's gradients, and may change buffers in place
    when_best: Callable[[], None] = lambda: None  # called after an evaluation whose weights are now the best
    suits_local_steps: bool = False  # whether its steps hold no collective, and it is known to keep its accuracy
    ineligible_steps: int = 0  # only weights that have had more steps than this can be the best
    score: Callable[[Metrics], float] = lambda metrics: next(iter(metrics.values()))  # the highest is the best
    planned_tokens: int = 0  # the run's length, if the options give none in steps or minutes
    between_evaluations: Callable[[TrainingState], int] | None = None  # in the run's unit, in place of an epoch

    def keep_used_rows(self) -> UsedRows | None:
        """Replace the word embeddings by the rows that the data uses, so that only those are trained and exchanged."""
        return None if self.token_ids is None else UsedRows(self.encoder.embeddings, self.token_ids)


GPU_PASS_TOKENS = 16_384


def default_pass_tokens(device: torch.device) -> int:
    """Return the default number of tokens in a micro-batch."""
    return PASS_TOKENS if device.type == "cpu" else GPU_PASS_TOKENS


def split_step(
    shuffle: Shuffle, rows: np.ndarray, lengths: np.ndarray, accumulate: int | None, world: World, device: torch.device
) -> tuple[list[np.ndarray], bool]:
    """Return the `micro_batches` of a shuffle's batch. Rows that a loss compares stay together."""
    if not isinstance(shuffle, ListShuffle):
        return micro_batches(rows, lengths, accumulate, world, device)
    lists = shuffle.lists(rows)
    tokens = np.array([lengths[each].sum() for each in lists])
    parts, counts = micro_batches(np.arange(len(lists)), tokens, accumulate, world, device)
    return [np.concatenate([lists[at] for at in part]) for part in parts], counts


def micro_batches(
    rows: np.ndarray,
    lengths: np.ndarray,
    accumulate: int | None,
    world: World,
    device: torch.device,
    pass_tokens: int | None = None,
) -> tuple[list[np.ndarray], bool]:
    """Split this rank's share of a batch into micro-batches, and say whether their loss counts.

    A rank with no rows gets a dummy row with zero loss, so that DDP's all-reduce does not hang.
    """
    own = deal_rows(rows, lengths, world.rank, world.size)
    if not len(own):
        return [rows[:1]], False
    passes = accumulate or math.ceil(lengths[own].sum() / (pass_tokens or default_pass_tokens(device)))
    return np.array_split(own, min(len(own), passes)), True
