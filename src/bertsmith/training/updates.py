"""How the gradients of all processes become a change of the weights: one class for each way."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.distributed.exchanges import registry as exchanges
from bertsmith.distributed.exchanges.local_steps import LocalSteps
from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.distributed.hook import GradientExchange
from bertsmith.distributed.timing import StepCost, Timed, step_cost, timed
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.options import EXCHANGE_NAMES, TrainingOptions
from bertsmith.training.checkpoints import Part
from bertsmith.training.job import Job, TrainingState
from bertsmith.training.optimizer import Optimizer, SignOptimizer, trainable

LOCAL_STEPS = 16


@dataclass(frozen=True)
class TrainingSetup:
    job: Job[Any]
    options: TrainingOptions
    world: World
    seed: int

    @property
    def device(self) -> torch.device:
        return next(self.job.network.parameters()).device


class Update:
    """By itself, that of a process that exchanges nothing."""

    optimizer_kind = Optimizer
    in_backward = False  # whether the exchange is over when the backward pass returns
    differing = frozenset({"stepper", "exchange"})  # the parts of a checkpoint that each process has of its own

    def __init__(self, setting: TrainingSetup, plan: TrainingState, *, scale_loss: bool) -> None:
        job, self._setting, self._plan, self._scales_loss = setting.job, setting, plan, scale_loss
        self.optimizer = self.optimizer_kind(
            job.network, len(job.encoder.layers), setting.options, scale_loss=scale_loss
        )
        self.loss: Callable[[Any], Tensor] = job.loss
        self.parts: dict[str, Part] = {"optimizer": self.optimizer}  # for checkpoints
        self.closing = ExitStack()
        self._connect()

    def _connect(self) -> None:
        pass

    @property
    def cost(self) -> StepCost:
        """Of the last step's exchange. Asking waits for a GPU."""
        return StepCost()

    def accumulating(self) -> AbstractContextManager[None]:
        """Around all micro-batches but a step's last."""
        return nullcontext()

    def step(self, rate: float) -> None:
        self.optimizer.step(rate)  # which clips: after any exchange, not before

    def settle(self) -> None:
        """Afterwards all processes have the same weights."""


class _Loss(nn.Module):
    """DDP must see the forward pass, and only the job knows how to call its network."""

    def __init__(self, job: Job[Any]) -> None:
        super().__init__()
        self.network, self._loss = job.network, job.loss

    def forward(self, batch: object) -> Tensor:
        return self._loss(batch)


class Bucketed(Update):
    """On DDP, for a subclass to give it a hook."""

    in_backward = True

    def _connect(self) -> None:
        module = _Loss(self._setting.job)
        # The job keeps its buffers alike. DDP would send them before each pass, and its switch differs by release.
        buffers = [name for name, _ in module.named_buffers()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
        self._model = self.loss = DistributedDataParallel(
            module,
            process_group=self._setting.world.gradients,
            bucket_cap_mb=self._setting.options.bucket_mb,
            find_unused_parameters=True,  # also keeps DDP from rebuilding its buckets, which a resumed run would not
            gradient_as_bucket_view=True,
            init_sync=False,  # the loop has done it
        )
        self.closing.callback(self._model._remove_autograd_hooks)  # or they would fire beside the next wrapper's

    def accumulating(self) -> AbstractContextManager[None]:
        return self._model.no_sync()


class Exchanged(Bucketed):
    def _connect(self) -> None:
        super()._connect()
        self._exchange = self.parts["exchange"] = GradientExchange(
            self._model,
            self._plan.exchange,
            overlap=self._plan.overlap,
            seed=self._setting.seed,
            loss_scale=(lambda: self.optimizer.scale) if self._scales_loss else None,
            timeout=self._setting.options.timeout,
        )
        self.closing.callback(self._exchange.close)

    @property
    def cost(self) -> StepCost:
        return self._exchange.last_step


class _Wired(Update):
    """Without DDP: a subclass has a wire of its own."""

    def _connect(self) -> None:
        assert self._setting.world.gradients
        self._wire = Wire(self._setting.world.gradients)
        self._works: list[Timed] = []

    @property
    def cost(self) -> StepCost:
        return step_cost(self._wire, self._works)

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        with timed(self._wire, self._setting.device) as work:
            yield
        self._works = [work]


class Voted(_Wired):
    optimizer_kind = SignOptimizer
    optimizer: SignOptimizer

    def _connect(self) -> None:
        super()._connect()
        self._vote = self.parts["exchange"] = SignVote(trainable(self._setting.job.network), self._wire)

    def step(self, rate: float) -> None:
        with self._exchanging():
            self.optimizer.step_by(self._vote, rate)


class Local(_Wired):
    differing = Update.differing | {"weights", "optimizer"}

    def _connect(self) -> None:
        super()._connect()
        self.every = int(self._plan.exchange.partition(":")[2])
        self._outer = self.parts["exchange"] = LocalSteps(trainable(self._setting.job.network), self._wire)

    @property
    def cost(self) -> StepCost:
        """All of a meeting's computing counts as decoding."""
        cost = super().cost
        return replace(cost, encode=0.0, decode=cost.encode + cost.decode)

    def step(self, rate: float) -> None:
        super().step(rate)
        self._works = []
        if (self._plan.steps + 1) % self.every == 0:
            self.meet()

    def settle(self) -> None:
        if self._plan.steps % self.every:
            self.meet()

    def meet(self) -> None:
        with self._exchanging():
            self._outer.synchronize()


OWN_UPDATES: dict[str, type[Update]] = {"none": Update, "signsgd": Voted, "local": Local}


def update_for(exchange: str, world: World) -> type[Update]:
    return OWN_UPDATES.get(exchange.partition(":")[0], Exchanged) if world.gradients else Update


def full_name(exchange: str) -> str:
    """With its argument spelled out. A wrong name or argument is refused."""
    kind, colon, argument = exchange.strip().lower().partition(":")
    if kind in exchanges.EXCHANGES:
        return exchanges.parse(kind + colon + argument).name
    if kind == "local" and (not colon or (argument.isdecimal() and int(argument))):
        return f"local:{int(argument or LOCAL_STEPS)}"
    if kind in ("signsgd", "auto") and not colon:
        return kind
    raise InputError(
        f"There is no exchange {exchange!r}. Choose from {EXCHANGE_NAMES} and auto; "
        "local takes a number of steps, as in local:16."
    )


def can_overlap(exchange: str) -> bool:
    return exchange.partition(":")[0] in exchanges.EXCHANGES and exchanges.parse(exchange).overlaps
