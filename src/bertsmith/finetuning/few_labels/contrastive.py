"""Supervised contrastive tuning (Khosla et al., 2020): rows of one class are drawn together, and others apart.

From a few rows it reshapes the encoder far more than cross-entropy does, which a fitted head satisfies already. Each
row is compared with the latest vectors of all others, so a batch needs no pairs, and micro-batches add up.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bertsmith.data.batching import Shuffle
from bertsmith.distributed.world import World
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.tasks.base import Dataset
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

TEMPERATURE = 0.1
MASKED = -1e4
MEMORY = "memory"


@dataclass(frozen=True)
class _Batch:
    rows: np.ndarray
    windows: np.ndarray  # one of each row: a long one shows another at each step
    step_rows: float  # the loss's divisor


def contrastive_job(
    network: Classifier, training: Dataset, states: Tensor, options: FinetuneOptions, world: World
) -> Job[_Batch]:
    """Build the Job that tunes the encoder alone. `states` are those of the training rows at the start.

    The network gets the rows' vectors as a buffer, so that checkpoints hold them and its saved weights do not.
    """
    device, split = network.device, network.split(training.tokens)
    shuffle = Shuffle(len(training.tokens), options.batch_size, options.seed)
    classes, ids = send(training.truth, device), send(training.example_ids, device)
    network.register_buffer(MEMORY, memory := normalize(states), persistent=False)
    for name, weight in network.named_parameters():
        weight.requires_grad_(weight.requires_grad and name.startswith("encoder."))
    first_windows, latest = np.cumsum(split.counts) - split.counts, torch.zeros_like(memory)

    def step(state: TrainingState) -> Step[_Batch]:
        rows, windows = shuffle.batch(state.steps), first_windows + state.steps % split.counts
        lengths = split.windows.lengths[windows]
        parts, counts = micro_batches(rows, lengths, options.accumulate, world, device)
        batches = [_Batch(part, windows[part], len(rows) if counts else math.inf) for part in parts]
        latest.zero_()
        return Step(batches, len(rows), int(lengths[rows].sum()))

    def loss(batch: _Batch) -> Tensor:
        states = network.states(Packed.of(split.windows.take(batch.windows), device))
        vectors, rows = normalize(states.float()), send(batch.rows, device)
        latest.index_copy_(0, rows, vectors.detach() * math.isfinite(batch.step_rows))
        itself = ids[rows, None] == ids  # and its copies
        alike = (classes[rows, None] == classes) & (classes >= 0) & ~itself
        log_shares = ((vectors @ memory.T).float() / TEMPERATURE).masked_fill(itself, MASKED).log_softmax(1)
        return -((log_shares * alike).sum(1) / alike.sum(1).clamp(min=1)).sum() / batch.step_rows

    def remember() -> None:
        """Store the vectors that any process has computed in this step."""
        world.sum_on_device(latest)
        memory.copy_(torch.where(latest.any(1, keepdim=True), latest, memory))

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=training.tokens.ids,
        steps_per_epoch=shuffle.steps_per_epoch,
        step=step,
        loss=loss,
        before_update=remember,
        # The head is fitted afterwards, so there is nothing to score yet, and the last weights are kept.
        evaluate=dict,
        between_evaluations=lambda state: state.planned,
        score=lambda _: 0.0,
        prepare=lambda: None,
        score_to_match=lambda: -math.inf,
    )
