"""What each process of --workers runs: the launcher's call, whose outcome it writes to the same folder."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bertsmith
from bertsmith.data.formats.files import use_in_memory_files
from bertsmith.distributed.launch import follow_launcher
from bertsmith.inference.files import read_json, write_json
from bertsmith.report.terminal import log_to_terminal
from bertsmith.runs.launcher import CALL_FILE, FAILURES, LOG_FILE
from bertsmith.training.interrupts import handling


def main(folder: Path) -> None:
    """Run the call that the launcher left in `folder`, and write its result or error there."""
    call, rank = read_json(folder / CALL_FILE), int(os.environ["RANK"])
    outcome: dict[str, Any]
    logs = log_to_terminal(call["level"]) if call["to_terminal"] else _logging_to_launcher(call["level"], folder)
    with logs, use_in_memory_files(call["rows"]), handling([signal.SIGTERM], signal.default_int_handler):
        try:
            follow_launcher()
            outcome = {"result": asdict(getattr(bertsmith, call["verb"])(**call["options"]))}
        except tuple(FAILURES.values()) as error:
            failure = next(name for name, kind in reversed(FAILURES.items()) if isinstance(error, kind))
            outcome = {"failure": failure, "message": str(error), "notes": getattr(error, "__notes__", [])}
    write_json(folder / f"{rank:03}.json", outcome)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps([record.name, record.levelno, record.getMessage()])


@contextmanager
def _logging_to_launcher(level: int, folder: Path) -> Iterator[None]:
    os.environ.pop("FORCE_COLOR", None)  # a notebook sets it, and the progress bar would take its pipe for a terminal
    package, handler = logging.getLogger("bertsmith"), logging.FileHandler(folder / LOG_FILE)
    handler.setFormatter(_JsonFormatter())
    package.setLevel(level or logging.DEBUG)  # 0 would ask this process's root logger
    package.addHandler(handler)
    yield
    handler.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
