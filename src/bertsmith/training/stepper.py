"""One optimizer step: micro-batches, precision, dropout's seed and the counts."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.options import TrainingOptions
from bertsmith.training.hardware import choose_dtype
from bertsmith.training.job import B, Job, Outcome
from bertsmith.training.optimizer import Optimizer
from bertsmith.training.state import DIVERGENCE_ADVICE, State


class Stepper(Generic[B]):
    """Takes optimizer steps, and keeps count of them."""

    def __init__(self, job: Job[B], options: TrainingOptions, seed: int) -> None:
        self.outcome = Outcome()
        self._job, self._seed = job, seed
        self._device = job.encoder.embeddings.norm.weight.device
        self._dtype = choose_dtype(options.precision, self._device)
        layers = len(job.encoder.layers)
        self.optimizer = Optimizer(job.network, layers, options, scale_loss=self._dtype == torch.float16)
        self._losses: list[Tensor] = []

    def step(self, rate: float) -> None:
        loss = torch.zeros((), device=self._device)
        with self._timed(), self._training():
            for batch in self._job.batches(self.outcome.steps):
                with torch.autocast("cuda" if loss.is_cuda else "cpu", self._dtype, self._dtype != torch.float32):
                    part = self._job.loss(batch)
                self.optimizer.backward(part)
                loss += part.detach()
                self.outcome.examples += batch.examples
                self.outcome.tokens += batch.tokens
            self.optimizer.step(rate)
        self._losses.append(loss)
        self.outcome.steps += 1

    def mean_loss(self) -> float:
        """Of the steps since the last call. Only here does the host wait for a GPU."""
        with self._timed():
            loss = float(torch.stack(self._losses).mean())
        self._losses.clear()
        if not math.isfinite(loss):
            raise InputError(f"The loss is {loss} at step {self.outcome.steps}. {DIVERGENCE_ADVICE}")
        return loss

    def state_dict(self) -> State:
        return {"outcome": asdict(self.outcome), "losses": torch.tensor([float(loss) for loss in self._losses])}

    def load_state_dict(self, state: State) -> None:
        self.outcome = Outcome(**state["outcome"])
        self._losses = list(state["losses"].to(self._device, copy=True))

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
