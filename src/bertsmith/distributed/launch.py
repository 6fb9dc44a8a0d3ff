"""--workers: torchrun on this machine alone, tied to the life of the process that started it."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch


def launch(arguments: Sequence[str], workers: int) -> tuple[int, bool]:
    """Runs `python *arguments` in each worker. Returns torchrun's exit status, and whether the user interrupted."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    threads = str(max(1, torch.get_num_threads() // workers))
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    # In a session of its own: torchrun answers Ctrl-C with a traceback, and kills workers that take long to save.
    with subprocess.Popen(
        [sys.executable, "-m", *torchrun, *arguments],
        stdin=subprocess.PIPE,
        bufsize=0,
        env=os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": loopback},
        start_new_session=True,
    ) as process:
        assert process.stdin
        interrupted = False
        while True:
            try:
                return process.wait(), interrupted
            except KeyboardInterrupt:
                interrupted = True
                with suppress(BrokenPipeError):
                    process.stdin.write(b".")


def follow_launcher() -> None:
    """In one worker. A byte on standard input is an interrupt, and its end means that the launcher was killed."""

    def listen() -> None:
        while os.read(0, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        os._exit(1)  # and torchrun ends the others

    threading.Thread(target=listen, daemon=True).start()
