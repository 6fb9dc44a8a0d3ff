"""The one training loop. Kinds of training differ only in their Job."""

import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.kernels.memory import reusing_memory
from bertsmith.options import TrainingOptions
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.training.hardware import choose_dtype
from bertsmith.training.job import B, Job, Outcome
from bertsmith.training.optimizer import Optimizer
from bertsmith.training.schedules import rate_share
from bertsmith.training.vocabulary import UsedRows

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"
LOG_EVERY = 10
MOST_STEPS_BETWEEN_EVALUATIONS = 500
TRIAL_STEPS = 8


def train(job: Job[B], options: TrainingOptions, out: Path, *, seed: int, peak_rate: float, epochs: float) -> Outcome:
    """Leaves the best weights in the network. `epochs` counts only if the options give no length of their own."""
    used_rows = UsedRows(job.encoder.embeddings, job.token_ids)
    job.prepare()
    steps = _length(job, options, seed, epochs)
    rates = [peak_rate * rate_share(options.schedule, options.warmup, step, steps) for step in range(steps)]
    eval_every = options.eval_every or min(job.steps_per_epoch, MOST_STEPS_BETWEEN_EVALUATIONS)
    log.info(f"Training for {steps:,} steps ({steps / job.steps_per_epoch:.3g} epochs) at a rate of {peak_rate:.2g}")

    stepper, best = Stepper(job, options, seed), Best(job.network)
    if steps:
        best.offer(0, job.score_to_match())
    with (
        (out / METRICS_FILE).open("w", encoding="utf-8") as lines,
        progress("Training", steps) as show,
        reusing_memory(),
    ):
        for step, rate in enumerate(rates, start=1):
            stepper.step(rate)
            evaluates = step % eval_every == 0 or step == steps
            if not evaluates and step % LOG_EVERY:
                continue
            loss, metrics = stepper.mean_loss(), {}
            if evaluates:
                metrics = job.evaluate()
                best.offer(step, next(iter(metrics.values())))
                log.info(f"Step {step:,}: loss {loss:.4f}; {describe(metrics)}")
            print(json.dumps({"step": step, "loss": loss, "lr": rate, **metrics}), file=lines, flush=True)
            show(step, f"loss {loss:.4f}")

    if steps and not best.step:
        log.warning("Training made the model worse, so its start is kept. Lower --lr, or train for longer.")
    best.restore()
    embedding_decay = options.weight_decay * options.layer_decay ** (len(job.encoder.layers) + 1)
    used_rows.restore(math.prod(1 - rate * embedding_decay for rate in rates[: best.step]))
    stepper.outcome.best_step = best.step
    return stepper.outcome


class Stepper(Generic[B]):
    """Takes optimizer steps, and keeps count of them."""

    def __init__(self, job: Job[B], options: TrainingOptions, seed: int) -> None:
        self.outcome = Outcome()
        self._job, self._seed = job, seed
        self._device = job.encoder.embeddings.norm.weight.device
        self._dtype = choose_dtype(options.precision, self._device)
        layers = len(job.encoder.layers)
        self._optimizer = Optimizer(job.network, layers, options, scale_loss=self._dtype == torch.float16)
        self._losses: list[Tensor] = []

    def step(self, rate: float) -> None:
        loss = torch.zeros((), device=self._device)
        with self._timed(), self._training():
            for batch in self._job.batches(self.outcome.steps):
                with torch.autocast("cuda" if loss.is_cuda else "cpu", self._dtype, self._dtype != torch.float32):
                    part = self._job.loss(batch)
                self._optimizer.backward(part)
                loss += part.detach()
                self.outcome.examples += batch.examples
                self.outcome.tokens += batch.tokens
            self._optimizer.step(rate)
        self._losses.append(loss)
        self.outcome.steps += 1

    def mean_loss(self) -> float:
        """Of the steps since the last call. Only here does the host wait for a GPU."""
        with self._timed():
            loss = float(torch.stack(self._losses).mean())
        self._losses.clear()
        if not math.isfinite(loss):
            raise InputError(f"The loss is {loss} at step {self.outcome.steps}. Lower --lr, or use --precision fp32.")
        return loss

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.outcome.seconds += time.perf_counter() - started

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Dropout is on and depends on (seed, step) alone. The caller's generators are left as they were."""
        seed = int(np.random.SeedSequence([self._seed, self.outcome.steps]).generate_state(1)[0])
        on_gpu = self._device.type == "cuda"
        generator = torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(seed)
        self._job.network.train()
        try:
            with torch.enable_grad():
                yield
        finally:
            self._job.network.eval()
            generator.set_state(state)


class Best:
    """The weights that scored highest. Of equal scores the later wins, having seen more data."""

    def __init__(self, network: torch.nn.Module) -> None:
        self.step, self._score = 0, -math.inf
        self._weights = [parameter.detach() for parameter in network.parameters() if parameter.requires_grad]
        self._copies: list[Tensor] = []

    def offer(self, step: int, score: float) -> None:
        if score >= self._score:
            self.step, self._score = step, score
            self._copies.clear()  # first, so that two copies are never alive at once
            self._copies += [weight.to("cpu", copy=True) for weight in self._weights]

    def restore(self) -> None:
        for weight, copy in zip(self._weights, self._copies, strict=False):
            weight.copy_(copy)


def _length(job: Job[B], options: TrainingOptions, seed: int, epochs: float) -> int:
    if options.steps is not None:
        return options.steps
    if options.minutes is None:
        return math.ceil((options.epochs or epochs) * job.steps_per_epoch)
    # The schedule needs a number of steps. Steps at a rate of zero tell their time and change no weight.
    trial, seconds = Stepper(job, options, seed), []
    for _ in range(TRIAL_STEPS):
        before = trial.outcome.seconds
        trial.step(0.0)
        trial.mean_loss()
        seconds.append(trial.outcome.seconds - before)
    return max(1, round(60 * options.minutes / float(np.median(seconds))))
