"""The gradient exchanges by name."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.base import AllReduce, Bucket, Cast, Exchange, ParameterServer
from bertsmith.distributed.exchanges.powersgd import PowerSGD
from bertsmith.distributed.exchanges.sparse import GlobalTopK, RandomK, TopK
from bertsmith.distributed.exchanges.wire import DryWire, Wire
from bertsmith.distributed.timing import BucketCost
from bertsmith.errors import InputError
from bertsmith.kernels.codecs.selection import take_by_bisection, take_largest

Arguments = tuple[float, ...]

HIGH_RANK, HIGH_FRACTION = 32, 0.25  # above these, little of a gradient waits for long


def _parse_nothing(text: str) -> Arguments:
    """Refuse any argument. Like the parsers below, it raises a ValueError that says what is expected."""
    raise ValueError("no argument")


def _parse_fraction(text: str) -> Arguments:
    try:
        if 0 < float(text) <= 1:
            return (float(text),)
    except ValueError:
        pass
    raise ValueError("the fraction of elements to send, above 0 and at most 1")


def _parse_rank(text: str) -> Arguments:
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in text.split(",")]
    if len(numbers) > 2 or numbers[0] < 1 or numbers[-1] < 0:
        raise ValueError("a rank of 1 or more, then optionally a comma and a number of dense steps to take first")
    return tuple(filter(None, numbers))  # no dense steps is the same exchange, so it gets the same name


def _is_sparse(fraction: float) -> bool:
    return fraction <= HIGH_FRACTION


@dataclass(frozen=True)
class Method:
    """An exchange's constructor, and the parser and default of its arguments."""

    build: Callable[..., Exchange]
    read: Callable[[str], Arguments] = _parse_nothing
    default: Arguments = ()
    overlaps: bool = True
    delays: Callable[..., bool] = lambda *_: False  # given the arguments: whether most of a gradient waits


EXCHANGES = {
    "allreduce": Method(AllReduce),
    "fp16": Method(partial(Cast, dtype=torch.float16)),
    "bf16": Method(partial(Cast, dtype=torch.bfloat16)),
    "ps": Method(ParameterServer),
    "powersgd": Method(PowerSGD, _parse_rank, (4,), delays=lambda rank, *_: rank <= HIGH_RANK),
    "topk": Method(partial(TopK, take=take_largest), _parse_fraction, (0.01,), delays=_is_sparse),
    "topk-global": Method(GlobalTopK, _parse_fraction, (0.01,), overlaps=False, delays=_is_sparse),
    "mstopk": Method(partial(TopK, take=take_by_bisection), _parse_fraction, (0.01,), delays=_is_sparse),
    "randomk": Method(RandomK, _parse_fraction, (0.1,), delays=_is_sparse),
}
NOT_FOR_THE_HOOK = {
    "signsgd": "replaces the optimizer",
    "local": "replaces the optimizer's step",
    "sparseloco": "replaces the optimizer's step",
    "auto": "times bertsmith's own training step",
}


@dataclass(frozen=True)
class Choice:
    """An exchange with its arguments."""

    kind: str
    arguments: Arguments

    @property
    def name(self) -> str:
        """The canonical name, with the arguments spelled out."""
        return f"{self.kind}:{','.join(map(str, self.arguments))}".removesuffix(":")

    @property
    def overlaps(self) -> bool:
        return EXCHANGES[self.kind].overlaps

    def build(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, exact: Set[str] = frozenset()) -> Exchange:
        exchange = EXCHANGES[self.kind].build(wire, parameters, seed, *self.arguments)
        exchange.exact = exact
        return exchange


def parse(name: str) -> Choice:
    """Parse a name such as powersgd:4. Refuse an unknown exchange or a wrong argument."""
    kind, colon, text = str(name).partition(":")
    choices = f"Choose from {', '.join(Choice(each, method.default).name for each, method in EXCHANGES.items())}."
    if kind in NOT_FOR_THE_HOOK:
        raise InputError(f"The exchange {kind} {NOT_FOR_THE_HOOK[kind]}, which a hook cannot do. {choices}")
    if kind not in EXCHANGES:
        raise InputError(f"There is no exchange {name!r}. {choices}")
    try:
        return Choice(kind, EXCHANGES[kind].read(text) if colon else EXCHANGES[kind].default)
    except ValueError as expected:
        raise InputError(f"The exchange {kind} takes {expected}; found {text!r}. {choices}") from None


def dry_run(
    name: str, buckets: Sequence[Sequence[tuple[str, Tensor]]], size: int, exact: Set[str] = frozenset()
) -> list[BucketCost]:
    """Measure what each bucket of named gradients costs one of `size` ranks in a long run. Nothing is sent."""
    choice = parse(name)
    choice = replace(choice, arguments=choice.arguments[:1])  # without PowerSGD's dense steps
    gradients = {key: each for bucket in buckets for key, each in bucket if each.numel()}
    exchange = choice.build(DryWire(size), gradients, 0, exact)

    def step() -> list[BucketCost]:
        copies = [_copy(bucket, last=number == len(buckets)) for number, bucket in enumerate(buckets, 1)]
        return [exchange.run(bucket, 1.0).cost() for bucket in copies]

    step()  # loads the kernels and touches the memory
    return step()


def _copy(gradients: Sequence[tuple[str, Tensor]], *, last: bool) -> Bucket:
    buffer = torch.cat([gradient.detach().flatten() for _, gradient in gradients])
    parts = buffer.split([gradient.numel() for _, gradient in gradients])
    views = {name: part.view(each.shape) for (name, each), part in zip(gradients, parts, strict=True) if len(part)}
    return Bucket(buffer, views, views.keys(), last)
