"""--workers: processes on this machine alone, tied to the life of the one that started them.

They meet through a file. torchrun's store would listen on every interface, whatever address it is given.
"""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from bertsmith.distributed.environment import STORE_VARIABLE
from bertsmith.pipes import start_python, take_standard_input

GRACE_SECONDS = 10
LOOPBACK = "127.0.0.1"


def launch(arguments: Sequence[str], workers: int, on_poll: Callable[[], object] = bool) -> tuple[int, bool]:
    """Run `python *arguments` in each worker. Return a failed one's exit status or 0, and whether Ctrl-C came.

    Once a worker has ended, the others have GRACE_SECONDS: they may be waiting for that one.
    """
    with TemporaryDirectory() as folder, ExitStack() as stop:
        shared = {
            # Or DDP advises the user, in each worker, to turn off find_unused_parameters. No Python filter sees that.
            "TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR"),
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, torch.get_num_threads() // workers))),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(workers)),
            **loopback_only(),
            "MASTER_ADDR": LOOPBACK,
            STORE_VARIABLE: str(Path(folder, "store")),
        }
        processes = []
        for rank in map(str, range(workers)):
            process = stop.enter_context(
                start_python(arguments, shared | {"RANK": rank, "LOCAL_RANK": rank}, bufsize=0)
            )
            stop.callback(process.kill)
            processes.append(process)
        return _wait(processes, on_poll)


def _wait(processes: Sequence[subprocess.Popen[bytes]], on_poll: Callable[[], object]) -> tuple[int, bool]:
    interrupted, deadline, first = False, math.inf, processes[0].stdin
    assert first
    while True:
        try:
            time.sleep(0.05)
            on_poll()
            statuses = [status for process in processes if (status := process.poll()) is not None]
            if len(statuses) == len(processes) or time.monotonic() > deadline:
                return next(filter(None, statuses), 0), interrupted
            if statuses:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        except KeyboardInterrupt:
            interrupted = True
            with suppress(OSError):  # it has ended
                first.write(b".")


def loopback_only() -> dict[str, str]:
    """Return the variables that keep gloo and NCCL from listening on the address of the host's name."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == LOOPBACK for each in addresses):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    raise OSError(f"No network interface has the address {LOOPBACK}. Bring up the loopback interface.")


def follow_launcher() -> None:
    """Tie this worker to its launcher: a byte on standard input is an interrupt, and the input's end is fatal."""
    pipe = take_standard_input()

    def listen() -> None:
        while os.read(pipe, 1):
            signal.raise_signal(signal.SIGTERM)  # on Windows, os.kill would end the process before it could save
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
