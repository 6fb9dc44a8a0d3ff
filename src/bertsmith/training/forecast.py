"""The cost model, fitted to a job: from steps that exchange nothing, a probe of the link, and dry runs of codecs."""

from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import median

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from bertsmith.distributed.clock import Timestamp
from bertsmith.distributed.cost import Computation, Link, local_step_seconds, step_seconds
from bertsmith.distributed.exchanges.registry import dry_run
from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.exchanges.wire import DryWire
from bertsmith.distributed.probes import measure_contention, measure_link
from bertsmith.distributed.timing import BucketCost, timed
from bertsmith.training.job import TrainingState
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import LOCAL_UPDATES, OWN_UPDATES, DDPUpdate, TrainingSetup, Update, sent_whole

PROBE_STEPS = 4
NO_LINK = Link(latency=1e-4, bandwidth=1e9)  # for one process, whose forecasts must assume some latency

Gradients = list[list[tuple[str, Tensor]]]  # by bucket


class _BucketRecorder(DDPUpdate):
    """An update that records when DDP's buckets are ready, and sends nothing."""

    def _connect(self) -> None:
        super()._connect()
        self.arrivals: list[Timestamp] = []
        self.gradients: Gradients = []
        names = {parameter: name for name, parameter in self._model.module.named_parameters()}

        def record(_: None, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
            self.arrivals.append(Timestamp(self._setup.device))
            self.gradients.append(
                list(zip(map(names.__getitem__, bucket.parameters()), bucket.gradients(), strict=True))
            )
            future: Future[Tensor] = Future()
            future.set_result(bucket.buffer())
            return future

        self._model.register_comm_hook(None, record)

    def step(self, lr: float) -> None:
        self.last_arrivals, self.last_gradients, self.arrivals, self.gradients = self.arrivals, self.gradients, [], []
        super().step(lr)


def _time_alone(setup: TrainingSetup) -> tuple[float, float]:
    """Return the seconds of a step without DDP, and of its optimizer."""
    with StepRunner(setup, TrainingState(), Update) as stepper:
        stepper.time_step()  # loads the kernels and touches the memory
        steps = [stepper.time_step() for _ in range(PROBE_STEPS)]
    return median(setup.world.max(step["step"]) for step in steps), median(step["optimizer"] for step in steps)


@dataclass(frozen=True)
class Forecaster:
    """Predicts a step's time under any exchange, link and number of processes."""

    work: Computation  # under DDP
    alone: float  # seconds of a step without DDP, which copies gradients and asks the other ranks for the unused ones
    optimizer: float  # seconds of a step, which signSGD's vote replaces
    link: Link
    gradients: Gradients
    _costs: dict[tuple[str, int], list[BucketCost]] = field(default_factory=dict)

    @staticmethod
    def fit(setup: TrainingSetup) -> "Forecaster":
        """Measure a few steps and the link. All processes must call it."""
        world, steps, leads = setup.world, [], []
        alone, optimizer = _time_alone(setup)
        with StepRunner(setup, TrainingState(), _BucketRecorder) as stepper:
            recorder = stepper.update
            assert isinstance(recorder, _BucketRecorder)
            stepper.time_step()  # touches the memory
            for _ in range(PROBE_STEPS):
                steps.append(stepper.time_step())
                leads.append([recorder.last_arrivals[-1] - arrival for arrival in recorder.last_arrivals])
        lead = [median(each) for each in zip(*leads, strict=True)]
        work = Computation(
            step=median(world.max(step["step"]) for step in steps),
            ready=[lead[0] - each for each in lead],
            contention=measure_contention(world) if stepper.device.type == "cpu" else None,
        )
        link = measure_link(world, stepper.device) if world.size > 1 else NO_LINK
        return Forecaster(work, alone, optimizer, link, recorder.last_gradients)

    def seconds(self, exchange: str, overlap: bool, processes: int, link: Link | None = None) -> float:
        """Predict the time of one step, on the measured link unless another is given."""
        kind, _, argument = exchange.partition(":")
        if kind == "none":
            return self.alone
        if (exchange, processes) not in self._costs:
            self._costs[exchange, processes] = self._dry_run(exchange, processes)
        costs, link = self._costs[exchange, processes], link or self.link
        work = replace(self.work, step=self.alone) if kind in OWN_UPDATES else self.work
        if kind in LOCAL_UPDATES:
            return local_step_seconds(work, costs[0], link, processes, int(argument), overlap=overlap)
        return step_seconds(work, costs, link, processes, overlap=overlap) - self.optimizer * (kind == "signsgd")

    def _dry_run(self, exchange: str, processes: int) -> list[BucketCost]:
        local = LOCAL_UPDATES.get(exchange.partition(":")[0])
        if not local and exchange != "signsgd":
            return dry_run(exchange, self.gradients, processes, sent_whole(dict(chain(*self.gradients))))
        wire, weights = DryWire(processes), {}
        for name, gradient in (each for bucket in self.gradients for each in bucket):
            weights[name] = nn.Parameter(gradient.clone())
            weights[name].grad = gradient
        method = local.outer(weights, wire, overlap=False) if local else SignVote(weights, wire)
        zeros = dict.fromkeys(weights, 0.0)
        for _ in range(2):  # the first loads the kernels
            with timed(wire, gradient.device) as work:
                method.step(zeros, zeros) if isinstance(method, SignVote) else method.exchange()
        return [work.cost()]
