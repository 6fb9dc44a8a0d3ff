"""A tracker's client in a process of its own: both ends of the pipe to it.

Clients install import hooks and exception hooks, configure logging, print, and wait minutes for a silent server.
There, none of that can reach the caller or hold up a step.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, cast

from bertsmith.choices import Tracker
from bertsmith.pipes import start_python, take_standard_input
from bertsmith.redaction import cause_without_secrets
from bertsmith.tracking.clients import CLIENTS, Point, Status

log = logging.getLogger(__name__)

PATIENCE = 30  # seconds that a client has to deliver what is left when the run has ended
PATIENCE_AFTER_FAILURE = 8  # less than --workers gives the first process when another has ended


class Relay:
    """Sends a run's metrics to a client's process. It never raises: a failure is one warning, and ends the tracking."""

    def __init__(self, tracker: Tracker, out: Path, options: Mapping[str, str]) -> None:
        self._tracker = tracker
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._process = start_python(
                ["-m", __name__, tracker],
                CLIENTS[tracker].environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self._warn(str(error))
        self._write({"out": os.path.abspath(out), "options": options})  # noqa: PTH100 - a link keeps its name

    def send(self, points: Sequence[Point]) -> None:
        self._write({"points": points})

    @staticmethod
    def close(relays: Sequence["Relay"], status: Status) -> None:
        """End all relays at once, so that their waits do not add up."""
        deadline = time.monotonic() + (PATIENCE if status == "finished" else PATIENCE_AFTER_FAILURE)
        for relay in relays:
            relay._write({"status": status})
        for relay in relays:
            relay._end(max(0.1, deadline - time.monotonic()))

    def _write(self, message: Mapping[str, Any]) -> None:
        if not self._process:
            return
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{json.dumps(message)}\n".encode())
            self._process.stdin.flush()
        except OSError:
            self._end(PATIENCE_AFTER_FAILURE)

    def _end(self, timeout: float) -> None:
        process, self._process = self._process, None
        if not process:
            return
        with suppress(OSError), process:
            try:
                cause = process.communicate(timeout=timeout)[0].decode(errors="replace")
                if process.returncode:
                    self._warn(cause or f"Its client ended with status {process.returncode}")
            except subprocess.TimeoutExpired:
                self._warn("No answer in the time that it has after the run's end")
            finally:
                process.kill()

    def _warn(self, cause: str) -> None:
        log.warning(
            f"--track {self._tracker} failed: {cause_without_secrets(cause)}. "
            "The run is not affected, and metrics.jsonl has all its metrics."
        )


def _serve(tracker: Tracker) -> None:
    """Pass the messages on standard input to the tracker's client. This runs in the client's process."""
    messages: SimpleQueue[dict[str, Any]] = SimpleQueue()
    pipe = os.fdopen(take_standard_input(), "rb")

    def listen() -> None:
        """Keep the pipe empty, however slow the client is."""
        with suppress(ValueError):  # a kill can cut a line short
            for line in pipe:
                messages.put(json.loads(line))
        messages.put({"status": "killed"})  # counts only if the run has not said otherwise
        time.sleep(2 * PATIENCE)
        os._exit(1)

    Thread(target=listen, daemon=True).start()
    start = messages.get()
    client, status = CLIENTS[tracker](Path(start["out"]), start["options"]), None
    while not status:
        waiting = [messages.get() for _ in range(max(1, messages.qsize()))]
        client.log([point for message in waiting for point in message.get("points", ())])
        status = next((message["status"] for message in waiting if "status" in message), None)
    client.close(status)


if __name__ == "__main__":
    error_pipe = os.dup(1)
    os.dup2(2, 1)  # what a client prints can hold its keys
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir:  # Comet leaves folders there
            _serve(cast(Tracker, sys.argv[1]))
    except Exception as error:  # each client has exceptions of its own
        os.write(error_pipe, (str(error) or type(error).__name__).encode(errors="replace")[:4096])
        os._exit(1)  # without waiting for the client's threads and exit hooks
    os._exit(0)
