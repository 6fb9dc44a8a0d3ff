"""The one DDP communication hook, which puts any exchange on any model."""

# No `from __future__ import annotations`: DDP compares the hook's annotations with the classes themselves.

import atexit
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from bertsmith.distributed.clock import Timestamp
from bertsmith.distributed.exchanges.base import Bucket, Scale
from bertsmith.distributed.exchanges.feedback import digest
from bertsmith.distributed.exchanges.registry import parse
from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.distributed.timing import StepCost, Timed, step_cost
from bertsmith.errors import InputError


class GradientExchange:
    """Make `model` average its gradients by the exchange `name`. Every process calls it, before the first backward.

    `loss_scale` returns what the loss is multiplied by, as `GradScaler.get_scale` does. `timeout` is how many seconds
    a collective waits for the other processes. `exact` names parameters of which every element is sent.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        name: str = "allreduce",
        *,
        overlap: bool = True,
        seed: int = 0,
        loss_scale: Callable[[], float | Tensor] | None = None,
        timeout: float = 600,
        exact: Iterable[str] = (),
    ) -> None:
        choice = parse(name)
        if overlap and not choice.overlaps:
            raise InputError(f"{choice.kind} needs all gradients at once, so it cannot overlap. Pass overlap=False.")
        if loss_scale is not None and not callable(loss_scale):
            raise InputError(f"loss_scale must be a function, such as scaler.get_scale; found {loss_scale!r}.")
        if not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds; found {timeout!r}.")
        parameters = _bucketed_parameters(model)
        exact = frozenset([exact] if isinstance(exact, str) else exact)
        if unknown := sorted(exact - set(parameters)):
            raise InputError(f"exact must list trained parameters of model.module by name; found {unknown[0]!r}.")
        device = next(iter(parameters.values())).device
        self.name, self.overlap = choice.name, overlap
        self._last_step: Callable[[], StepCost] = StepCost

        # Its own group: DDP starts collectives on the model's from another thread, in no fixed order with these.
        self._wire = Wire.beside(model.process_group, timeout)
        try:
            fingerprint = digest(self.name, int(seed), sorted(exact))
            fingerprints = self._wire.all_gather(torch.tensor([fingerprint], device=device))
            if len({int(each) for each in fingerprints}) > 1:
                own = f"this one has {self.name} and {seed}"
                raise InputError(f"All processes need the same exchange and seed, and the same `exact`; {own}.")
            self._wire.take_transfers()
            self._exchange = choice.build(self._wire, parameters, int(seed), exact)
            model.register_comm_hook(None, self._on_bucket)
        except BaseException:
            self._wire.close()
            raise

        # These belong to the thread of the backward pass,
        self._names = {id(parameter): key for key, parameter in parameters.items()}
        self._used: set[str] = set()
        self._seen = 0  # parameters in this step's buckets so far
        self._waiting: list[tuple[Bucket, Future[Tensor]]] = []
        self._grad_hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, key))
            for key, parameter in parameters.items()
        ]
        # and these to the worker. It is the only one, so collectives start in DDP's order of buckets everywhere.
        self._loss_scale = loss_scale
        self._scale: Scale = 1.0
        self._timings: list[Timed] = []
        self._failure: Exception | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "bertsmith-exchange", torch.init_num_threads)
        atexit.register(self.close)  # gloo's threads abort the process if they outlive the interpreter

    @property
    def last_step(self) -> StepCost:
        """The cost of the last step's exchange. Reading it waits for a GPU."""
        return self._last_step()

    def state_dict(self) -> dict[str, Any]:
        """Return this process's state. The tensors are live: save or copy them before the next backward pass."""
        return {"exchange": self.name, "steps": self._exchange.steps} | self._exchange.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore this process's state. Refuse that of another exchange or model."""
        if state.get("exchange") != self.name:
            raise InputError(
                f"This state is of the exchange {state.get('exchange')}, not {self.name}. "
                "Resume with that exchange, or go on without its state."
            )
        expected, actual = (
            {key: tuple(getattr(value, "shape", ())) for key, value in each.items()}
            for each in (self.state_dict(), state)
        )
        for key in expected | actual:
            if expected.get(key) != actual.get(key):
                raise InputError(
                    f"This state is of another model: for {key}, expected {expected.get(key, 'nothing')} "
                    f"and found {actual.get(key, 'nothing')}."
                )
        self._exchange.steps = int(state["steps"])
        for key, tensor in self._exchange.state.items():
            tensor.copy_(state[key].detach())

    def close(self) -> None:
        """Release the thread and the process group. DDP cannot drop a hook: to train on, wrap the module anew."""
        atexit.unregister(self.close)
        self._worker.shutdown()
        self._wire.close()
        while self._grad_hooks:
            self._grad_hooks.pop().remove()

    def _on_gradient(self, name: str, _: Tensor) -> None:
        self._used.add(name)  # and stays, through the passes under `no_sync`, until its bucket leaves

    def _on_bucket(self, _: None, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
        """Queue a bucket for the worker thread: at once with overlap, or else with the step's last one."""
        arrived = Timestamp(bucket.buffer().device)
        if not self._grad_hooks:
            raise RuntimeError("This model's GradientExchange is closed. Wrap the module in DDP anew.")
        gradients = {}
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if id(parameter) in self._names:
                gradients[self._names[id(parameter)]] = _restore_strides(gradient, parameter)
            elif parameter.numel():
                raise InputError("A parameter was frozen after DDP wrapped the model. Freeze it before.")
        used = self._used & gradients.keys()
        self._used -= used
        self._seen += len(gradients)
        # In the first step of a static graph, DDP calls every bucket the first.
        last = bucket.is_last() or (bool(gradients) and self._seen == len(self._names))
        if last:
            self._seen = 0
        future: Future[Tensor] = Future()
        self._waiting.append((Bucket(bucket.buffer(), gradients, used, last), future))
        if self.overlap or last:
            work = self._worker.submit(self._work, self._waiting, arrived)
            self._waiting = []
            if last and self._stream:
                # The host waits until all is queued, and the backward pass's stream until all is done. DDP's own
                # all-reduce comes next on that stream: two NCCL groups at once can deadlock.
                work.result()
                torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        # DDP would take an exception set on `future` for its value. Raised in a callback, it reaches backward().
        return future.then(lambda done: done.wait())

    def _work(self, jobs: list[tuple[Bucket, Future[Tensor]]], arrived: Timestamp) -> None:
        """Exchange buckets on the worker thread, and complete their futures."""
        try:
            if self._failure is None:  # after one, the processes are out of step for good
                if self._stream and arrived.event:
                    torch.cuda.set_stream(self._stream)  # and with it this thread's device
                    self._stream.wait_event(arrived.event)
                for bucket, _ in jobs:
                    self._reduce(bucket, arrived)
        except Exception as error:
            self._failure = RuntimeError(f"The gradient exchange {self.name} failed: {type(error).__name__}: {error}")
            self._failure.__cause__ = error
        for bucket, future in jobs:
            if self._failure is None:
                future.set_result(bucket.buffer)
            else:
                future.set_exception(self._failure)  # type: ignore[arg-type]

    def _reduce(self, bucket: Bucket, arrived: Timestamp) -> None:
        if self._loss_scale and not self._timings:
            scale = self._loss_scale()
            self._scale = scale.reshape(()) if isinstance(scale, Tensor) and not scale.is_cpu else float(scale)
        self._timings.append(self._exchange.run(bucket, self._scale))
        if bucket.last:
            self._last_step, self._timings = partial(step_cost, self._wire, self._timings, arrived), []


def _bucketed_parameters(model: DistributedDataParallel) -> dict[str, nn.Parameter]:
    """Return the parameters that DDP puts in buckets. Refuse a model that the exchanges cannot handle."""
    if not isinstance(model, DistributedDataParallel):
        raise InputError(f"Expected a DistributedDataParallel, found a {type(model).__name__}. Wrap the model first.")
    if model.skip_all_reduce_unused_params:
        raise InputError("The exchange needs every bucket in every step. Turn off skip_all_reduce_unused_params.")
    parameters = {
        name: parameter
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and parameter.numel() and name not in model.parameters_to_ignore
    }
    for name, parameter in parameters.items():
        owner = model.module.get_submodule(name.rpartition(".")[0])
        if parameter.is_complex() or (isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse):
            raise InputError(f"{name} has complex or sparse gradients; the exchanges take real, dense ones.")
    if len(devices := {str(parameter.device) for parameter in parameters.values()}) != 1:
        raise InputError(f"The trained parameters must be on one device; found {sorted(devices)}.")
    return parameters


def _restore_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """View a bucket's gradient with its parameter's strides.

    DDP stores it with those strides, if they leave no gaps, but shows it as if contiguous.
    """
    if parameter.is_contiguous():
        return gradient
    gapless = parameter.permute(sorted(range(parameter.ndim), key=parameter.stride, reverse=True)).is_contiguous()
    return gradient.as_strided(parameter.shape, parameter.stride()) if gapless else gradient
