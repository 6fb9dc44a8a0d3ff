"""Pretraining, as a Job for the training loop."""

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
from bertsmith.kernels.attention import send
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.memory import pass_tokens
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.pretraining.objectives.batches import Batch, Rows, Sampler, labelled
from bertsmith.pretraining.objectives.mix import Mix, Tasks
from bertsmith.report.summary import describe
from bertsmith.results import Metrics
from bertsmith.training.checkpoints import DIVERGENCE_ADVICE
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

log = logging.getLogger(__name__)

SCORED_TOKENS = 32_768  # for each objective
DRAWN_PER_WINDOW = 8  # more rows than this from a short text would only repeat each other
MOST_DRAWN = 512
MOST_EVALUATIONS = 20
TRAINED_PER_SCORED = 8  # tokens, at least
RUINED = 1.1  # times the start's loss: a model that never does better is not kept


@dataclass(frozen=True)
class _Pass:
    batch: Batch
    factors: dict[str, float]  # an objective's weight, over its labels in the whole step
    task_shares: Tensor | None


@dataclass(frozen=True)
class Pretraining:
    network: PretrainingNetwork
    mix: Mix
    training: Sampler
    options: PretrainOptions
    length: int
    world: World

    def job(self, validation: Sampler, planned_tokens: int) -> Job[_Pass]:
        return Job(
            network=self.network,
            encoder=self.network.encoder,
            token_ids=None,
            steps_per_epoch=self._shuffle.steps_per_epoch,
            step=self.step,
            loss=self._loss,
            evaluate=lambda: self.losses_on(validation),
            prepare=lambda: None,
            score_to_match=lambda: self._score_to_match(validation),
            terms=self.mix.trained,
            score=self._score,
            planned_tokens=planned_tokens,
            between_evaluations=self._between_evaluations,
        )

    def rows(self, so_far: TrainingState) -> tuple[list[str], Rows]:
        """Every process makes all of a step's rows, so each knows how many labels the step has."""
        rng = np.random.default_rng([self.options.seed, so_far.steps, 1])  # two numbers are Shuffle's
        tasks = self.mix.tasks(so_far, rng)
        examples = self.training.examples(tasks, self._shuffle.batch(so_far.steps), self.options.batch_size, rng)
        return tasks, labelled(examples, [name for name in tasks if name in self.mix.trained])

    def step(self, so_far: TrainingState) -> Step[_Pass]:
        (tasks, rows), device = self.rows(so_far), self.network.device
        lengths = rows.group_lengths
        groups = np.arange(len(lengths))
        parts, counts = micro_batches(groups, lengths, self.options.accumulate, self.world, device, self._pass_tokens)
        factors = {name: counts * self.mix.weights[name] / max(1, rows.count(name)) for name in rows.labels}
        passes = [_Pass(rows.batch(part, device), factors, self._shares(tasks)) for part in parts]
        return Step(passes, len(rows.tokens), int(lengths.sum()), tasks)

    def losses_on(self, held_out: Sampler) -> Metrics:
        """Each objective by itself, on rows and masks that are the same every time and in every mix."""
        metrics = {f"{name}_loss": self._held_out_loss(name, held_out) for name in self.mix.trained}
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"Training has diverged: a held-out loss is not finite. {DIVERGENCE_ADVICE}")
        return metrics

    @cached_property
    def _shuffle(self) -> Shuffle:
        return Shuffle(len(self.training.passages.windows.starts), self.options.batch_size, self.options.seed)

    @cached_property
    def _pass_tokens(self) -> int:
        """The least of all processes', since they share out the passes of an evaluation."""
        own = pass_tokens(self.network, self.length, recompute=self.options.checkpoint_activations)
        return int(-self.world.largest(-own))

    def _score(self, metrics: Metrics) -> float:
        return -sum(self.mix.weights[name] * metrics[f"{name}_loss"] for name in self.mix.trained)

    def _score_to_match(self, validation: Sampler) -> float:
        if self.options.size:
            return -math.inf
        losses = self.losses_on(validation)
        log.info(f"Before training: {describe(losses)}")
        return RUINED * self._score(losses)

    def _between_evaluations(self, plan: TrainingState) -> int:
        tokens = TRAINED_PER_SCORED * SCORED_TOKENS * len(self.mix.trained)
        unit = 1 if plan.planned_tokens else self.options.batch_size * self._row_length
        return max(plan.planned // MOST_EVALUATIONS, math.ceil(tokens / unit))

    @cached_property
    def _row_length(self) -> float:
        return float(self.training.passages.windows.lengths.mean())

    def _loss(self, each: _Pass) -> Tensor:
        """[terms]"""
        states = self.network.states(each.batch, each.task_shares, recompute=self.options.checkpoint_activations)
        totals = self.network.losses(states, each.batch, self.options.rg_temperature)
        idle = torch.zeros((), device=states.device)
        return torch.stack([totals[name] * each.factors[name] if name in totals else idle for name in self.mix.trained])

    def _shares(self, tasks: Tasks) -> Tensor | None:
        present = np.isin(self.mix.scheduled, tasks).astype(np.float32)
        if not self.options.task_embeddings or not present.any():
            return None
        return send(present / present.sum(), self.network.device)

    @torch.no_grad()
    def _held_out_loss(self, name: str, held_out: Sampler) -> float:
        rng, lengths = np.random.default_rng(self.options.seed), held_out.passages.windows.lengths
        windows = rng.choice(len(lengths), min(len(lengths), math.ceil(SCORED_TOKENS / lengths.mean())), replace=False)
        drawn = min(MOST_DRAWN, DRAWN_PER_WINDOW * len(lengths), math.ceil(SCORED_TOKENS / self.length))
        rows = labelled(held_out.examples([name], windows, drawn, rng), [name])
        # mlm is scored as the saved model runs, and under sum that is how all of them were trained.
        shares = self._shares([name]) if name != "mlm" and self.mix.schedule in ("alternating", "continual") else None

        def total(groups: np.ndarray) -> np.ndarray:
            batch = rows.batch(groups, self.network.device)
            states = self.network.states(batch, shares)
            return self.network.losses(states, batch, self.options.rg_temperature)[name].cpu().numpy()[None]

        groups = len(rows.group_lengths)
        parts = np.array_split(np.arange(groups), min(groups, math.ceil(len(rows.tokens.ids) / self._pass_tokens)))
        return float(np.sum(list(self.world.map(total, parts)), dtype=np.float64)) / max(1, rows.count(name))
