"""How the gradients of all processes become a change of the weights: one class for each way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.choices import EXCHANGE_NAMES
from bertsmith.distributed.exchanges import registry as exchanges
from bertsmith.distributed.exchanges.local_steps import LocalSteps
from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.exchanges.sparse_local_steps import SparseLocalSteps
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.distributed.hook import GradientExchange
from bertsmith.distributed.timing import StepCost, Timed, step_cost, timed
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.options import TrainingOptions
from bertsmith.training.checkpoints import Stateful
from bertsmith.training.job import Job, TrainingState
from bertsmith.training.optimizer import BETA1, Optimizer, SignOptimizer, trainable

MOST_WHOLE_ELEMENTS = 2**16  # of a head


@dataclass(frozen=True)
class TrainingSetup:
    job: Job[Any]
    options: TrainingOptions
    world: World
    seed: int
    beta1: Callable[[str, World], float] = lambda *_: BETA1  # the momentum, by the exchange that the plan has
    lr_factors: Callable[[str, World], Mapping[str, float]] = lambda *_: {}  # likewise, by the start of weights' names

    @property
    def device(self) -> torch.device:
        return next(self.job.network.parameters()).device


class Update:
    """The update of a single process, and the base of those that exchange gradients or weights."""

    optimizer_class = Optimizer
    in_backward = False  # whether the exchange is over when the backward pass returns
    meets_every_step = True
    per_rank = frozenset({"stepper", "exchange"})  # the checkpoint's components that differ between ranks

    def __init__(self, setup: TrainingSetup, plan: TrainingState, *, scale_loss: bool) -> None:
        job, self._setup, self._plan, self._scales_loss = setup.job, setup, plan, scale_loss
        self._beta1 = setup.beta1(plan.exchange, setup.world)
        self.optimizer = self.optimizer_class(
            job.network,
            len(job.encoder.layers),
            setup.options,
            scale_loss=scale_loss,
            beta1=self._beta1,
            lr_factors=setup.lr_factors(plan.exchange, setup.world),
        )
        self.loss: Callable[[Any], Tensor] = job.loss
        self.parts: dict[str, Stateful] = {"optimizer": self.optimizer}  # for checkpoints
        self.closing = ExitStack()
        self._connect()

    def _connect(self) -> None:
        """Set up the exchange with the other ranks."""

    @property
    def cost(self) -> StepCost:
        """The cost of the last step's exchange. Reading it waits for a GPU."""
        return StepCost()

    def accumulating(self) -> AbstractContextManager[None]:
        """Return the context for all of a step's micro-batches but the last."""
        return nullcontext()

    def step(self, lr: float) -> None:
        self.optimizer.step(lr)  # which clips: after any exchange, not before

    def sync_weights(self) -> None:
        """Make the weights equal on all ranks, if they can differ."""


class _Loss(nn.Module):
    """The job's loss as a module. DDP must see the forward pass, and only the job knows how to call its network."""

    def __init__(self, job: Job[Any]) -> None:
        super().__init__()
        self.network, self._loss = job.network, job.loss

    def forward(self, batch: object) -> Tensor:
        return self._loss(batch)


class DDPUpdate(Update):
    """An update through DDP. A subclass registers the communication hook."""

    in_backward = True

    def _connect(self) -> None:
        module = _Loss(self._setup.job)
        # The job keeps its buffers alike. DDP would send them before each pass, and its switch differs by release.
        buffers = [name for name, _ in module.named_buffers()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
        self._model = self.loss = DistributedDataParallel(
            module,
            process_group=self._setup.world.gradients,
            bucket_cap_mb=self._setup.options.bucket_mb,
            find_unused_parameters=True,  # also keeps DDP from rebuilding its buckets, which a resumed run would not
            gradient_as_bucket_view=True,
            init_sync=False,  # the loop has done it
        )
        self.closing.callback(self._model._remove_autograd_hooks)  # or they would fire beside the next wrapper's

    def accumulating(self) -> AbstractContextManager[None]:
        return self._model.no_sync()


def sent_whole(parameters: Mapping[str, Tensor]) -> set[str]:
    """Name the parameters that lossy exchanges leave exact: biases, norms, segment embeddings and a small head.

    Their gradients keep one direction for many steps. Sent seldom, they come in bursts, which AdamW scales down.
    """
    parts = "network.head.", "network.encoder.embeddings.segments."
    return {
        name
        for name, each in parameters.items()
        if each.ndim == 1 or (name.startswith(parts) and each.numel() <= MOST_WHOLE_ELEMENTS)
    }


class HookUpdate(DDPUpdate):
    """Averages gradients through `GradientExchange`, during the backward pass."""

    def _connect(self) -> None:
        super()._connect()
        self._exchange = self.parts["exchange"] = GradientExchange(
            self._model,
            self._plan.exchange,
            overlap=self._plan.overlap,
            seed=self._setup.seed,
            loss_scale=(lambda: self.optimizer.scale) if self._scales_loss else None,
            timeout=self._setup.options.timeout,
            exact=sent_whole(trainable(self._model.module)),
        )
        self.closing.callback(self._exchange.close)

    @property
    def cost(self) -> StepCost:
        return self._exchange.last_step


class _DirectUpdate(Update):
    """An update without DDP, which calls the collectives itself."""

    def _connect(self) -> None:
        assert self._setup.world.gradients
        self._wire = Wire(self._setup.world.gradients)
        self._timings: list[Timed] = []

    @property
    def cost(self) -> StepCost:
        return step_cost(self._wire, self._timings)

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        with timed(self._wire, self._setup.device) as timing:
            yield
        self._timings = [timing]


class SignVoteUpdate(_DirectUpdate):
    """signSGD with majority vote."""

    optimizer_class = SignOptimizer
    optimizer: SignOptimizer

    def _connect(self) -> None:
        super()._connect()
        self._vote = self.parts["exchange"] = SignVote(trainable(self._setup.job.network), self._wire, self._beta1)

    def step(self, lr: float) -> None:
        with self._exchanging():
            self.optimizer.step_by(self._vote, lr)


class LocalStepsUpdate(_DirectUpdate):
    """Each rank trains alone, and the ranks exchange the change of their weights every few steps."""

    default_steps = 16
    meets_every_step = False
    per_rank = frozenset({"stepper", "weights", "optimizer"})

    @staticmethod
    def outer(parameters: Mapping[str, nn.Parameter], wire: Wire, *, overlap: bool) -> LocalSteps | SparseLocalSteps:
        return LocalSteps(parameters, wire)

    def _connect(self) -> None:
        super()._connect()
        self.every = int(self._plan.exchange.partition(":")[2])
        parameters = trainable(self._setup.job.network)
        self._outer = self.parts["exchange"] = self.outer(parameters, self._wire, overlap=self._plan.overlap)

    @property
    def cost(self) -> StepCost:
        """The cost of the last exchange, all of whose computing counts as decoding."""
        cost = super().cost
        return replace(cost, encode=0.0, decode=cost.encode + cost.decode)

    def step(self, lr: float) -> None:
        super().step(lr)
        self._timings = []
        if (self._plan.steps + 1) % self.every == 0:
            with self._exchanging():
                self._outer.exchange()

    def sync_weights(self) -> None:
        if self._plan.steps % self.every:
            self._synchronize()

    def measure_exchange(self, step: float) -> StepCost:
        """Time one exchange. Return what it adds to each of its steps, which take `step` seconds by themselves."""
        self._outer.wait()
        self._wire.take_transfers()
        self._setup.world.sum(0)
        with self._exchanging():
            self._outer.exchange()
            self._outer.wait()
        cost, every = self.cost, self.every
        waited = max(0.0, cost.communicate / every - step * self._plan.overlap)
        return StepCost(decode=cost.decode / every, communicate=waited, bytes_sent=round(cost.bytes_sent / every))

    def _synchronize(self) -> None:
        with self._exchanging():
            self._outer.synchronize()


class SparseLocalStepsUpdate(LocalStepsUpdate):
    """Local steps that send only the largest changes. The ranks' weights differ until they are synchronized."""

    default_steps = 8

    @staticmethod
    def outer(parameters: Mapping[str, nn.Parameter], wire: Wire, *, overlap: bool) -> SparseLocalSteps:
        return SparseLocalSteps(parameters, wire, overlap=overlap)

    def sync_weights(self) -> None:
        self._synchronize()


LOCAL_UPDATES = {"local": LocalStepsUpdate, "sparseloco": SparseLocalStepsUpdate}
OWN_UPDATES: dict[str, type[Update]] = {"none": Update, "signsgd": SignVoteUpdate, **LOCAL_UPDATES}


def update_for(exchange: str, world: World) -> type[Update]:
    """Return the class of update for an exchange."""
    return OWN_UPDATES.get(exchange.partition(":")[0], HookUpdate) if world.gradients else Update


def full_name(exchange: str) -> str:
    """Return an exchange's name with its default argument spelled out. Refuse a wrong name or argument."""
    kind, colon, argument = exchange.strip().lower().partition(":")
    if kind in exchanges.EXCHANGES:
        return exchanges.parse(kind + colon + argument).name
    if kind in LOCAL_UPDATES and (not colon or (argument.isdecimal() and int(argument))):
        return f"{kind}:{int(argument or LOCAL_UPDATES[kind].default_steps)}"
    if kind in ("signsgd", "auto") and not colon:
        return kind
    raise InputError(
        f"There is no exchange {exchange!r}. Choose from {EXCHANGE_NAMES} and auto; "
        "local and sparseloco take a number of steps, as in local:16."
    )


def delays_gradients(name: str, world: World) -> bool:
    """Tell from an exchange's full name whether most of each gradient waits in a residual, for a later step."""
    method = exchanges.EXCHANGES.get(name.partition(":")[0])
    return bool(world.size > 1 and method and method.delays(*exchanges.parse(name).arguments))


def can_overlap(exchange: str) -> bool:
    """Tell whether an exchange can run during the backward pass, or during the next steps."""
    kind = exchange.partition(":")[0]
    return kind == "sparseloco" or (kind in exchanges.EXCHANGES and exchanges.parse(exchange).overlaps)
