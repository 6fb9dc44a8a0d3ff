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

from bertsmith.distributed.clock import Moment
from bertsmith.distributed.world import State
from bertsmith.errors import InputError
from bertsmith.kernels.precision import computing_in
from bertsmith.model.encoder import Encoder
from bertsmith.training.checkpoints import DIVERGENCE_ADVICE
from bertsmith.training.device import CompiledLayers, choose_dtype
from bertsmith.training.job import TrainingState
from bertsmith.training.updates import TrainingSetup, Update, update_for


class StepRunner:
    """Takes optimizer steps, and keeps count of them in `outcome`."""

    def __init__(self, setting: TrainingSetup, outcome: TrainingState, update: type[Update] | None = None) -> None:
        self.outcome, self._setting, self.device = outcome, setting, setting.device
        self._dtype = choose_dtype(setting.options.precision, self.device, setting.job.encoder.width)
        update = update or update_for(outcome.exchange, setting.world)
        self.update = update(setting, outcome, scale_loss=self._dtype == torch.float16)
        encoder, self._compiled = setting.job.encoder, None
        if setting.options.compile and isinstance(encoder, Encoder):
            self._compiled = CompiledLayers.if_possible(encoder, self.device, self._dtype)
        self._losses: list[Tensor] = []
        self._idle = Counter[str]()  # of those steps, the ones in which a term did not run
        self._phases: list[tuple[str, Moment, Moment]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.update.closing.close()

    def step(self, rate: float) -> None:
        job, update = self._setting.job, self.update
        loss = torch.zeros([len(job.terms)] if job.terms else [], device=self.device)
        with self._timed(), self._training(), self._compiled.in_use() if self._compiled else nullcontext():
            step = job.step(self.outcome)
            for number, batch in enumerate(step.batches, start=1):
                with update.accumulating() if number < len(step.batches) else nullcontext():
                    with self._phase("forward"), computing_in(self._dtype, self.device):
                        part = update.loss(batch) * self._setting.world.size  # exchanges take the mean, not the sum
                    with self._phase("backward"):
                        update.optimizer.backward(part.sum())
                loss += part.detach()
            with self._phase("optimizer"):
                job.before_update()
                update.step(rate)
        self._losses.append(loss)
        self._idle.update(name for name in job.terms if step.tasks and name not in step.tasks)
        self.outcome.count(step)

    def trial(self) -> dict[str, float]:
        """A step at a rate of zero changes no weight. Its seconds in this process, as a whole and by phase."""
        self._setting.world.sum(0)  # all start together
        self._phases = []
        with self._phase("step"):
            self.step(0.0)
        phases, self._phases, seconds = self._phases, None, dict[str, float]()
        for name, started, ended in phases:
            seconds[name] = seconds.get(name, 0.0) + (ended - started)
        return seconds

    def settle(self) -> None:
        with self._timed():
            self.update.settle()

    def mean_losses(self) -> dict[str, float]:
        """Since the last call: the loss, and each term over the steps in which it ran.

        Only here does the host wait for a GPU.
        """
        world, steps, idle = self._setting.world, len(self._losses), self._idle
        with self._timed():
            terms = [each / world.size for each in world.sum(*torch.stack(self._losses).mean(0).flatten().tolist())]
        self._losses, self._idle = [], Counter()
        if not math.isfinite(loss := sum(terms)):
            raise InputError(f"The loss is {loss} at step {self.outcome.steps}. {DIVERGENCE_ADVICE}")
        ran = ((name, term) for name, term in zip(self._setting.job.terms, terms, strict=False) if idle[name] < steps)
        return {"loss": loss} | {f"loss/{name}": term * (steps / (steps - idle[name])) for name, term in ran}

    def state_dict(self) -> State:
        losses = torch.tensor([loss.tolist() for loss in self._losses])
        return {"outcome": asdict(self.outcome), "losses": losses, "idle": dict(self._idle)}

    def load_state_dict(self, state: State) -> None:
        """The outcome in it was needed earlier, to make this stepper."""
        self._losses, self._idle = list(state["losses"].to(self.device, copy=True)), Counter(state.get("idle", {}))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.outcome.seconds += time.perf_counter() - started

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        if self._phases is None:
            yield
            return
        started = Moment(self.device)
        yield
        self._phases.append((name, started, Moment(self.device)))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Dropout is on and depends on (seed, step, process) alone. The caller's generators are left as they were."""
        setting = self._setting
        seeds = np.random.SeedSequence([setting.seed, self.outcome.steps]).generate_state(setting.world.rank + 1)
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(int(seeds[-1]))
        setting.job.network.train()
        try:
            with torch.enable_grad():
                yield
        finally:
            setting.job.network.eval()
            generator.set_state(state)
