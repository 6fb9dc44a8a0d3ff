"""--workers: torchrun on this machine alone, tied to the life of the process that started it."""

import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

GRACE_SECONDS = 10


def launch(arguments: Sequence[str], workers: int, one_has_ended: Callable[[], bool] = bool) -> tuple[int, bool]:
    """Runs `python *arguments` in each worker. Returns torchrun's exit status, and whether the user interrupted.

    torchrun waits for the others when a worker ends with status 0, and they may be waiting for that one.
    """
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    threads = str(max(1, torch.get_num_threads() // workers))
    imports = os.pathsep.join(map(str, sys.path))  # a notebook may have added the folder that bertsmith is in
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    # Or DDP advises the user, in each worker, to turn off find_unused_parameters. No Python filter sees that.
    inherited = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
    # In a session of its own: torchrun answers Ctrl-C with a traceback, and kills workers that take long to save.
    with subprocess.Popen(
        [sys.executable, "-m", *torchrun, *arguments],
        stdin=subprocess.PIPE,
        bufsize=0,
        env=inherited | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": imports},
        start_new_session=True,
    ) as process:
        assert process.stdin
        interrupted, deadline = False, math.inf
        while process.poll() is None:
            try:
                time.sleep(0.05)
                if deadline == math.inf and one_has_ended():
                    deadline = time.monotonic() + GRACE_SECONDS
                if time.monotonic() > deadline:
                    process.stdin.close()
            except KeyboardInterrupt:
                interrupted = True
                with suppress(BrokenPipeError, ValueError):
                    process.stdin.write(b".")
        return process.returncode, interrupted


def follow_launcher(*, takes_interrupts: bool) -> None:
    """In a worker. A byte on standard input is an interrupt; its end means that the launcher is gone or gave up."""

    def listen() -> None:
        if takes_interrupts:
            while os.read(0, 1):
                os.kill(os.getpid(), signal.SIGTERM)
        else:
            hang_up = select.poll()
            hang_up.register(0, select.POLLHUP)
            hang_up.poll()
        os._exit(0)  # at any other status torchrun would print a traceback

    threading.Thread(target=listen, daemon=True).start()
