"""What the verbs that train share: they run alone, as one of torchrun's processes, or start --workers."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, Protocol, TypeVar, cast

import torch
from pydantic import TypeAdapter

from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.run_record import stored_options
from bertsmith.data.files import STAND_INS
from bertsmith.distributed.environment import launched_processes
from bertsmith.distributed.joining import joined
from bertsmith.distributed.launch import launch
from bertsmith.errors import InputError
from bertsmith.options import (
    INPUT_OPTIONS,
    CompressOptions,
    ExchangeOptions,
    FinetuneOptions,
    PretrainOptions,
    ProfileOptions,
    Tracker,
    listed,
)
from bertsmith.report.terminal import TerminalHandler, only_errors
from bertsmith.runtime.files import read_json
from bertsmith.tracking.tracked import Tracked, check_installed
from bertsmith.training.hardware import choose_device, choose_dtype
from bertsmith.training.metrics_log import followed_by
from bertsmith.training.plan import checked_exchange

log = logging.getLogger(__name__)

CALL_FILE, LOG_FILE = "call.json", "log.jsonl"
# How a worker can end, the most telling first: when one fails, the others only lose their connection.
FAILURES: dict[str, type[BaseException]] = {
    "interrupt": KeyboardInterrupt,
    "input": InputError,
    "system": OSError,
    "connection": ConnectionError,
}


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
) -> Result:
    """`read` and `prepare` check all input, and use no other process."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.precision, device)
    exchange = checked_exchange(options) if isinstance(options, ExchangeOptions) else None
    trackers = cast(list[Tracker], listed(getattr(options, "track", ())))
    if (workers := options.workers or 1) > 1 and not launched_processes():
        check_installed(trackers)
        _check_workers(options, workers, device.type == "cuda")
        with only_errors():  # the first worker will say the rest
            inputs = read(options)
        with RunFolder(verb, options, inputs.fingerprints(), kind, outputs) as run, only_errors():
            if not run.earlier_result:
                prepare(inputs, options)
        if run.earlier_result:
            return _untracked(run.earlier_result, trackers)
        del inputs
        return TypeAdapter(kind).validate_python(_in_workers(verb, options, workers))

    with joined(
        device, dtype, options.workers, options.timeout, exchanges=exchange not in ("allreduce", "auto")
    ) as world:
        if exchange and world.gradients and world.size == 1:
            log.warning(f"With one process, --exchange {exchange} saves no time. Add --workers, or leave it out.")
        with world.together(patient=True):
            check_installed(trackers if world.first else [])
            inputs = read(options)
        with RunFolder(verb, options, inputs.fingerprints(), kind, outputs, world) as run:
            if run.earlier_result:
                return _untracked(run.earlier_result, trackers)
            with world.together(patient=True):
                prepared = prepare(inputs, options)
            del inputs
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


def _check_workers(options: Parallel, workers: int, on_gpu: bool) -> None:
    if any("-" in listed(getattr(options, name, None)) for name in INPUT_OPTIONS):
        raise InputError("With --workers each process reads the data, so standard input will not do. Give a file.")
    if on_gpu and options.device.startswith("cuda:"):
        raise InputError(f"--device {options.device} is one GPU, and each of --workers needs its own. Give cuda.")
    if on_gpu:
        choose_device(f"cuda:{workers - 1}")


def _in_workers(verb: str, options: Parallel, workers: int) -> Any:
    """torchrun has one exit status for every failure, so each worker writes down how it ended."""
    given = {field.name: getattr(options, field.name) for field in fields(options) if field.name != "config"}
    package = logging.getLogger("bertsmith")
    call = {"verb": verb, "options": given, "rows": dict(STAND_INS.get()), "level": package.getEffectiveLevel()}
    # The command's workers write to the terminal themselves, above their progress bar.
    call["to_terminal"] = any(isinstance(handler, TerminalHandler) for handler in package.handlers)
    with TemporaryDirectory() as folder, Path(folder, LOG_FILE).open("w+b") as records:
        Path(folder, CALL_FILE).write_text(json.dumps(call, default=str))
        written = partial(Path(folder).glob, "[0-9]*.json")

        def one_has_ended() -> bool:
            _pass_on(records)
            return any(written())

        status, interrupted = launch(["-m", "bertsmith.commands.worker", folder], workers, one_has_ended)
        _pass_on(records)
        ends = list(map(read_json, sorted(written())))
    if results := [end["result"] for end in ends if "result" in end]:
        return results[0]
    for name, kind in FAILURES.items():
        # torchrun, too, stops workers by a signal, when another has died.
        if (failed := [end for end in ends if end["failure"] == name]) and (name != "interrupt" or not status):
            error = kind(failed[0]["message"])
            for note in max((end["notes"] for end in ends), key=len):
                error.add_note(note)
            raise error
    if interrupted:
        raise KeyboardInterrupt
    raise ChildProcessError(f"A worker ended unexpectedly (torchrun's status is {status}). Run the same command again.")


def _pass_on(records: BinaryIO) -> None:
    """The workers' new messages, to the caller's own handlers."""
    while (line := records.readline()).endswith(b"\n"):
        name, level, message = json.loads(line)
        logging.getLogger(name).log(level, message)
    records.seek(-len(line), os.SEEK_CUR)  # the rest of it is still to come
