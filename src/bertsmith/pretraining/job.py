"""The pretraining loss and its evaluation, as a Job for the training loop."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.batching import Shuffle
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.kernels.runtime import send
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.memory import pass_tokens
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.pretraining.objectives.batches import Batch, ExampleSampler, LabelledRows, label_examples
from bertsmith.pretraining.objectives.mix import ObjectiveMix, Tasks
from bertsmith.report.summary import describe
from bertsmith.results import Metrics
from bertsmith.training.checkpoints import DIVERGENCE_ADVICE
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

log = logging.getLogger(__name__)

EVAL_TOKENS = 32_768  # for each objective
EVAL_ROWS_PER_WINDOW = 8  # more rows than this from a short text would only repeat each other
MAX_EVAL_ROWS = 512
MAX_EVALUATIONS = 20
TRAIN_TO_EVAL_RATIO = 8  # the fewest tokens to train on for each that is evaluated
MAX_LOSS_RATIO = 1.1  # times the start's loss: a model that never does better is not kept


@dataclass(frozen=True)
class _MicroBatch:
    batch: Batch
    factors: dict[str, float]  # each objective's weight, divided by its number of labels in the whole step
    task_shares: Tensor | None


@dataclass(frozen=True)
class PretrainingJob:
    """Draws each step's examples, computes the objectives' losses, and evaluates them on held-out text."""

    network: PretrainingNetwork
    mix: ObjectiveMix
    training: ExampleSampler
    options: PretrainOptions
    length: int
    world: World

    def job(self, validation: ExampleSampler, planned_tokens: int) -> Job[_MicroBatch]:
        return Job(
            network=self.network,
            encoder=self.network.encoder,
            token_ids=None,
            steps_per_epoch=self._shuffle.steps_per_epoch,
            step=self.step,
            loss=self._loss,
            evaluate=lambda: self.evaluate_losses(validation),
            prepare=lambda: None,
            score_to_match=lambda: self._score_to_match(validation),
            terms=self.mix.trained,
            score=self._score,
            planned_tokens=planned_tokens,
            between_evaluations=self._between_evaluations,
        )

    def rows(self, state: TrainingState) -> tuple[list[str], LabelledRows]:
        """Draw a step's objectives and rows. Every process makes all rows, so each knows the step's label counts."""
        rng = np.random.default_rng([self.options.seed, state.steps, 1])  # two numbers are Shuffle's
        tasks = self.mix.tasks(state, rng)
        examples = self.training.examples(tasks, self._shuffle.batch(state.steps), self.options.batch_size, rng)
        return tasks, label_examples(examples, [name for name in tasks if name in self.mix.trained])

    def step(self, state: TrainingState) -> Step[_MicroBatch]:
        (tasks, rows), device = self.rows(state), self.network.device
        lengths = rows.group_lengths
        groups = np.arange(len(lengths))
        splits, counts = micro_batches(groups, lengths, self.options.accumulate, self.world, device, self._pass_tokens)
        factors = {name: counts * self.mix.weights[name] / max(1, rows.count(name)) for name in rows.labels}
        batches = [_MicroBatch(rows.batch(split, device), factors, self._task_shares(tasks)) for split in splits]
        return Step(batches, len(rows.tokens), int(lengths.sum()), tasks)

    def evaluate_losses(self, held_out: ExampleSampler) -> Metrics:
        """Compute each objective's loss alone, on rows and masks that are the same every time and in every mix."""
        metrics = {f"{name}_loss": self._held_out_loss(name, held_out) for name in self.mix.trained}
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"Training has diverged: a held-out loss is not finite. {DIVERGENCE_ADVICE}")
        return metrics

    @cached_property
    def _shuffle(self) -> Shuffle:
        return Shuffle(len(self.training.passages.windows.starts), self.options.batch_size, self.options.seed)

    @cached_property
    def _pass_tokens(self) -> int:
        """The tokens of a micro-batch: the minimum over the processes, since they share an evaluation's batches."""
        local = pass_tokens(self.network, self.length, recompute=self.options.checkpoint_activations)
        return int(-self.world.max(-local))

    def _score(self, metrics: Metrics) -> float:
        return -sum(self.mix.weights[name] * metrics[f"{name}_loss"] for name in self.mix.trained)

    def _score_to_match(self, validation: ExampleSampler) -> float:
        if self.options.size:
            return -math.inf
        losses = self.evaluate_losses(validation)
        log.info(f"Before training: {describe(losses)}")
        return MAX_LOSS_RATIO * self._score(losses)

    def _between_evaluations(self, plan: TrainingState) -> int:
        tokens = TRAIN_TO_EVAL_RATIO * EVAL_TOKENS * len(self.mix.trained)
        unit = 1 if plan.planned_tokens else self.options.batch_size * self._row_length
        return max(plan.planned // MAX_EVALUATIONS, math.ceil(tokens / unit))

    @cached_property
    def _row_length(self) -> float:
        return float(self.training.passages.windows.lengths.mean())

    def _loss(self, micro: _MicroBatch) -> Tensor:
        """Return the weighted loss of each objective, [terms]."""
        states = self.network.states(micro.batch, micro.task_shares, recompute=self.options.checkpoint_activations)
        totals = self.network.losses(states, micro.batch, self.options.rg_temperature)
        zero = torch.zeros((), device=states.device)
        return torch.stack(
            [totals[name] * micro.factors[name] if name in totals else zero for name in self.mix.trained]
        )

    def _task_shares(self, tasks: Tasks) -> Tensor | None:
        """Weight the task embeddings of a step's objectives equally, [tasks]."""
        present = np.isin(self.mix.scheduled, tasks).astype(np.float32)
        if not self.options.task_embeddings or not present.any():
            return None
        return send(present / present.sum(), self.network.device)

    @torch.no_grad()
    def _held_out_loss(self, name: str, held_out: ExampleSampler) -> float:
        rng, lengths = np.random.default_rng(self.options.seed), held_out.passages.windows.lengths
        windows = rng.choice(len(lengths), min(len(lengths), math.ceil(EVAL_TOKENS / lengths.mean())), replace=False)
        count = min(MAX_EVAL_ROWS, EVAL_ROWS_PER_WINDOW * len(lengths), math.ceil(EVAL_TOKENS / self.length))
        rows = label_examples(held_out.examples([name], windows, count, rng), [name])
        # mlm is scored as the saved model runs, and under sum that is how all of them were trained.
        shares = (
            self._task_shares([name]) if name != "mlm" and self.mix.schedule in ("alternating", "continual") else None
        )

        def total(groups: np.ndarray) -> np.ndarray:
            batch = rows.batch(groups, self.network.device)
            states = self.network.states(batch, shares)
            return self.network.losses(states, batch, self.options.rg_temperature)[name].cpu().numpy()[None]

        groups = len(rows.group_lengths)
        splits = np.array_split(np.arange(groups), min(groups, math.ceil(len(rows.tokens.ids) / self._pass_tokens)))
        return float(np.sum(list(self.world.map(total, splits)), dtype=np.float64)) / max(1, rows.count(name))
