"""--workers: starts the processes of `worker`, and gives the caller their messages and their result or error."""

import json
import logging
import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from bertsmith.data.formats.files import IN_MEMORY_FILES
from bertsmith.distributed.launch import launch
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.inference.files import read_json
from bertsmith.options import INPUT_OPTIONS, ProcessOptions
from bertsmith.report.terminal import TerminalHandler
from bertsmith.training.device import choose_device

CALL_FILE, LOG_FILE = "call.json", "log.jsonl"
# How a worker can end, the most telling first: when one fails, the others only lose their connection.
FAILURES: dict[str, type[BaseException]] = {
    "interrupt": KeyboardInterrupt,
    "input": InputError,
    "system": OSError,
    "connection": ConnectionError,
}


def _check_workers(options: ProcessOptions, workers: int) -> None:
    on_gpu = choose_device(options.device).type == "cuda"
    if any("-" in as_list(getattr(options, name, None)) for name in INPUT_OPTIONS):
        raise InputError("With --workers each process reads the data, so standard input will not do. Give a file.")
    if on_gpu and options.device.startswith("cuda:"):
        raise InputError(f"--device {options.device} is one GPU, and each of --workers needs its own. Give cuda.")
    if on_gpu:
        choose_device(f"cuda:{workers - 1}")


def run_in_workers(verb: str, options: ProcessOptions, workers: int) -> Any:
    """Run a verb in each worker, and return its result or raise its error.

    Workers write down how they ended, since an exit status would say too little.
    """
    _check_workers(options, workers)
    given = {field.name: getattr(options, field.name) for field in fields(options) if field.name != "config"}
    package = logging.getLogger("bertsmith")
    call = {"verb": verb, "options": given, "rows": dict(IN_MEMORY_FILES.get()), "level": package.getEffectiveLevel()}
    # The command's workers write to the terminal themselves, above their progress bar.
    call["to_terminal"] = any(isinstance(handler, TerminalHandler) for handler in package.handlers)
    with TemporaryDirectory() as folder, Path(folder, LOG_FILE).open("w+b") as records:
        Path(folder, CALL_FILE).write_text(json.dumps(call, default=str))
        status, interrupted = launch(["-m", "bertsmith.runs.worker", folder], workers, partial(_forward_logs, records))
        _forward_logs(records)
        outcomes = list(map(read_json, sorted(Path(folder).glob("[0-9]*.json"))))
    if results := [outcome["result"] for outcome in outcomes if "result" in outcome]:
        return results[0]
    error = _cause(outcomes, status, interrupted)
    for note in max((outcome["notes"] for outcome in outcomes), key=len, default=[]):
        error.add_note(note)
    raise error


def _cause(outcomes: list[dict[str, Any]], status: int, interrupted: bool) -> BaseException:
    """Return the error that best explains why the workers gave no result."""
    for name, kind in FAILURES.items():
        if (failed := [outcome for outcome in outcomes if outcome["failure"] == name]) and (
            name != "connection" or not status
        ):
            return kind(failed[0]["message"])
    if interrupted:
        return KeyboardInterrupt()
    how = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else f"ended with status {status}"
    return ChildProcessError(f"A worker {how}. Run the same command again, or with fewer --workers.")


def _forward_logs(records: BinaryIO) -> None:
    """Forward the workers' new log records to the caller's own handlers."""
    while (line := records.readline()).endswith(b"\n"):
        name, level, message = json.loads(line)
        logging.getLogger(name).log(level, message)
    records.seek(-len(line), os.SEEK_CUR)  # the rest of it is still to come
