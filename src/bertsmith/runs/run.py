"""What the verbs that train share: they run alone, as one of torchrun's processes, or start --workers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import torch
from pydantic import TypeAdapter

from bertsmith.distributed.environment import launched_processes
from bertsmith.distributed.joining import joined
from bertsmith.inference.hub import pinned_commits
from bertsmith.options import (
    CompressOptions,
    ExchangeOptions,
    FinetuneOptions,
    PretrainOptions,
    ProfileOptions,
    Tracker,
    listed,
)
from bertsmith.report.terminal import only_errors
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.hub_commits import commits_to_resume, record_commits
from bertsmith.runs.launcher import check_workers, in_workers
from bertsmith.runs.record import stored_options
from bertsmith.tracking.tracked import Tracked, check_installed
from bertsmith.training.device import choose_device, choose_dtype
from bertsmith.training.metrics_log import followed_by
from bertsmith.training.plan import checked_exchange

log = logging.getLogger(__name__)


class Inputs(Protocol):
    def fingerprints(self) -> Mapping[str, Any]: ...


Parallel = FinetuneOptions | CompressOptions | PretrainOptions | ProfileOptions
Chosen = TypeVar("Chosen", bound=Parallel)
Read = TypeVar("Read", bound=Inputs)
Prepared = TypeVar("Prepared")
Result = TypeVar("Result")


@torch.inference_mode(False)  # whatever block the caller is in
def in_parallel(
    verb: str,
    options: Chosen,
    kind: type[Result],
    outputs: Sequence[str],
    read: Callable[[Chosen], Read],
    prepare: Callable[[Read, Chosen], Prepared],
    work: Callable[[Prepared, Chosen, RunFolder[Result]], Result],
    complete: Callable[[Chosen, Read], Chosen] = lambda options, _: options,
) -> Result:
    """`read` and `prepare` check all input, and use no other process. `complete` adds defaults that depend on it."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.precision, device)
    exchange = checked_exchange(options) if isinstance(options, ExchangeOptions) else None
    trackers = cast(list[Tracker], listed(getattr(options, "track", ())))
    if (workers := options.workers or 1) > 1 and not launched_processes():
        check_installed(trackers)
        check_workers(options, workers, device.type == "cuda")
        with pinned_commits(commits_to_resume(verb, options)):
            with only_errors():  # the first worker will say the rest
                inputs = read(options)
            options = complete(options, inputs)
            with RunFolder(verb, options, inputs.fingerprints(), kind, outputs) as run, only_errors():
                if not run.earlier_result:
                    prepare(inputs, options)
        if run.earlier_result:
            return _untracked(run.earlier_result, trackers)
        del inputs
        return TypeAdapter(kind).validate_python(in_workers(verb, options, workers))

    exchanges = exchange not in ("allreduce", "auto")
    with (
        joined(device, dtype, options.workers, options.timeout, exchanges=exchanges) as world,
        pinned_commits(commits_to_resume(verb, options, world)) as commits,
    ):
        if exchange and world.gradients and world.size == 1:
            log.warning(f"With one process, --exchange {exchange} saves no time. Add --workers, or leave it out.")
        with world.together(patient=True):
            check_installed(trackers if world.first else [])
            inputs = read(options)
            options = complete(options, inputs)
        with RunFolder(verb, options, inputs.fingerprints(), kind, outputs, world) as run:
            if run.earlier_result:
                return _untracked(run.earlier_result, trackers)
            with world.together(patient=True):
                prepared = prepare(inputs, options)
            del inputs
            record_commits(run, commits)
            return _tracked(partial(work, prepared, options, run), trackers, options, run)


def _tracked(work: Callable[[], Result], trackers: list[Tracker], options: Parallel, run: RunFolder[Any]) -> Result:
    tracked = Tracked(trackers, run.path, stored_options(options))
    try:
        with followed_by(tracked.follow) if run.world.first else nullcontext():
            result: Any = work()
        run.world.from_first(lambda: tracked.conclude(asdict(result)), patient=True)
    except BaseException as error:
        tracked.close("killed" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    return result


def _untracked(result: Result, trackers: list[Tracker]) -> Result:
    if trackers:
        log.info(f"Nothing is trained, so nothing is sent to {' or '.join(trackers)}.")
    return result
