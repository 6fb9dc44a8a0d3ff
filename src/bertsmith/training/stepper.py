"""One optimizer step: micro-batches, precision, dropout's seed and the counts."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bertsmith.distributed.clock import Timestamp
from bertsmith.distributed.world import State
from bertsmith.errors import InputError
from bertsmith.kernels.runtime import autocast_to
from bertsmith.model.encoder import Encoder
from bertsmith.training.checkpoints import DIVERGENCE_ADVICE
from bertsmith.training.device import CompiledLayers, choose_dtype
from bertsmith.training.job import TrainingState
from bertsmith.training.updates import TrainingSetup, Update, update_for


class StepRunner:
    """Takes optimizer steps, and keeps count of them in `state`."""

    def __init__(self, setup: TrainingSetup, state: TrainingState, update: type[Update] | None = None) -> None:
        self.state, self._setup, self.device = state, setup, setup.device
        self._dtype = choose_dtype(setup.options.precision, self.device, setup.job.encoder.width)
        update = update or update_for(state.exchange, setup.world)
        self.update = update(setup, state, scale_loss=self._dtype == torch.float16)
        encoder, self._compiled = setup.job.encoder, None
        if setup.options.compile and isinstance(encoder, Encoder):
            self._compiled = CompiledLayers.if_possible(encoder, self.device, self._dtype)
        self._losses: list[Tensor] = []
        self._idle = Counter[str]()  # by term, in how many of those steps it did not run
        self._phases: list[tuple[str, Timestamp, Timestamp]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.update.closing.close()

    def step(self, lr: float) -> None:
        """Run the job's next batch forward and backward, and update the weights."""
        job, update = self._setup.job, self.update
        loss = torch.zeros([len(job.terms)] if job.terms else [], device=self.device)
        with self._timed(), self._training(), self._compiled.in_use() if self._compiled else nullcontext():
            step = job.step(self.state)
            for number, batch in enumerate(step.batches, start=1):
                with update.accumulating() if number < len(step.batches) else nullcontext():
                    with self._phase("forward"), autocast_to(self._dtype, self.device):
                        batch_loss = update.loss(batch) * self._setup.world.size  # exchanges take the mean, not the sum
                    with self._phase("backward"):
                        update.optimizer.backward(batch_loss.sum())
                loss += batch_loss.detach()
            with self._phase("optimizer"):
                job.before_update()
                update.step(lr)
        self._losses.append(loss)
        self._idle.update(name for name in job.terms if step.tasks and name not in step.tasks)
        self.state.count(step)

    def time_step(self) -> dict[str, float]:
        """Time a step with a learning rate of zero. Return this rank's seconds, in total and by phase."""
        self._setup.world.sum(0)  # all start together
        self._phases = []
        with self._phase("step"):
            self.step(0.0)
        phases, self._phases, seconds = self._phases, None, dict[str, float]()
        for name, started, ended in phases:
            seconds[name] = seconds.get(name, 0.0) + (ended - started)
        return seconds

    def sync_weights(self) -> None:
        """Make the weights equal on all ranks."""
        with self._timed():
            self.update.sync_weights()

    def mean_losses(self) -> dict[str, float]:
        """Return the mean loss since the last call, and each term's mean over the steps in which it ran.

        Only here does the host wait for a GPU.
        """
        world, steps, idle = self._setup.world, len(self._losses), self._idle
        with self._timed():
            terms = [each / world.size for each in world.sum(*torch.stack(self._losses).mean(0).flatten().tolist())]
        self._losses, self._idle = [], Counter()
        if not math.isfinite(loss := sum(terms)):
            raise InputError(f"The loss is {loss} at step {self.state.steps}. {DIVERGENCE_ADVICE}")
        ran = ((name, term) for name, term in zip(self._setup.job.terms, terms, strict=False) if idle[name] < steps)
        return {"loss": loss} | {f"loss/{name}": term * (steps / (steps - idle[name])) for name, term in ran}

    def state_dict(self) -> State:
        losses = torch.tensor([loss.tolist() for loss in self._losses])
        return {"outcome": asdict(self.state), "losses": losses, "idle": dict(self._idle)}

    def load_state_dict(self, saved: State) -> None:
        """Restore the running losses. The caller has read the counts already, to construct this runner."""
        self._losses, self._idle = list(saved["losses"].to(self.device, copy=True)), Counter(saved.get("idle", {}))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.state.seconds += time.perf_counter() - started

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        if self._phases is None:
            yield
            return
        started = Timestamp(self.device)
        yield
        self._phases.append((name, started, Timestamp(self.device)))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Turn dropout on, seeded by (seed, step, rank) alone. The caller's generators are left as they were."""
        setup = self._setup
        seeds = np.random.SeedSequence([setup.seed, self.state.steps]).generate_state(setup.world.rank + 1)
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        previous = generator.get_state()
        generator.manual_seed(int(seeds[-1]))
        setup.job.network.train()
        try:
            with torch.enable_grad():
                yield
        finally:
            setup.job.network.eval()
            generator.set_state(previous)
