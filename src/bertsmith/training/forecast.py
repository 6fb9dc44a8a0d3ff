"""The cost model, fitted to a job: from steps that exchange nothing, a probe of the link, and dry runs of codecs."""

from dataclasses import dataclass, field
from statistics import median

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from bertsmith.distributed.clock import Moment
from bertsmith.distributed.cost import Computation, Link, step_seconds
from bertsmith.distributed.exchanges.local_steps import LocalSteps
from bertsmith.distributed.exchanges.registry import dry_run
from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.exchanges.wire import DryWire
from bertsmith.distributed.probes import measure_contention, measure_link
from bertsmith.distributed.timing import BucketCost, timed
from bertsmith.training.job import TrainingState
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import Bucketed, TrainingSetup

PROBE_STEPS = 4
NO_LINK = Link(latency=1e-4, bandwidth=1e9)  # for one process, whose forecasts must assume some latency

Gradients = list[list[tuple[str, Tensor]]]  # by bucket


class _Watched(Bucketed):
    """DDP fills its buckets, and nothing is sent."""

    def _connect(self) -> None:
        super()._connect()
        self.arrivals: list[Moment] = []
        self.gradients: Gradients = []
        names = {parameter: name for name, parameter in self._model.module.named_parameters()}

        def watch(_: None, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
            self.arrivals.append(Moment(self._setting.device))
            self.gradients.append(
                list(zip(map(names.__getitem__, bucket.parameters()), bucket.gradients(), strict=True))
            )
            future: Future[Tensor] = Future()
            future.set_result(bucket.buffer())
            return future

        self._model.register_comm_hook(None, watch)

    def step(self, rate: float) -> None:
        self.last_arrivals, self.last_gradients, self.arrivals, self.gradients = self.arrivals, self.gradients, [], []
        super().step(rate)


@dataclass(frozen=True)
class Forecaster:
    work: Computation
    optimizer: float  # the part of a step that a vote replaces
    link: Link
    gradients: Gradients
    _costs: dict[tuple[str, int], list[BucketCost]] = field(default_factory=dict)

    @staticmethod
    def fit(setting: TrainingSetup) -> "Forecaster":
        world, steps, leads = setting.world, [], []
        with StepRunner(setting, TrainingState(), _Watched) as stepper:
            watched = stepper.update
            assert isinstance(watched, _Watched)
            stepper.trial()  # loads the kernels and touches the memory
            for _ in range(PROBE_STEPS):
                steps.append(stepper.trial())
                leads.append([watched.last_arrivals[-1] - arrival for arrival in watched.last_arrivals])
        lead = [median(each) for each in zip(*leads, strict=True)]
        work = Computation(
            step=median(world.largest(step["step"]) for step in steps),
            ready=[lead[0] - each for each in lead],
            contention=measure_contention(world) if stepper.device.type == "cpu" else None,
        )
        link = measure_link(world, stepper.device) if world.size > 1 else NO_LINK
        return Forecaster(work, median(step["optimizer"] for step in steps), link, watched.last_gradients)

    def seconds(self, exchange: str, overlap: bool, processes: int, link: Link | None = None) -> float:
        kind, _, argument = exchange.partition(":")
        if kind == "none":
            return self.work.step
        if (exchange, processes) not in self._costs:
            self._costs[exchange, processes] = self._dry_run(exchange, processes)
        whole = step_seconds(self.work, self._costs[exchange, processes], link or self.link, processes, overlap=overlap)
        if kind == "local":
            return self.work.step + (whole - self.work.step) / int(argument)
        return whole - self.optimizer * (kind == "signsgd")

    def _dry_run(self, exchange: str, processes: int) -> list[BucketCost]:
        if not exchange.startswith(("signsgd", "local")):
            return dry_run(exchange, self.gradients, processes)
        wire, weights = DryWire(processes), {}
        for name, gradient in (each for bucket in self.gradients for each in bucket):
            weights[name] = nn.Parameter(gradient.clone())
            weights[name].grad = gradient
        part = SignVote(weights, wire) if exchange == "signsgd" else LocalSteps(weights, wire)
        zeros = dict.fromkeys(weights, 0.0)
        for _ in range(2):  # the first loads the kernels
            with timed(wire, gradient.device) as work:
                part.step(zeros, zeros) if isinstance(part, SignVote) else part.synchronize()
        return [work.cost()]
