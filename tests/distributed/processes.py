"""Real processes, joined by gloo over loopback, that run one function after another."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import chdir
from datetime import timedelta
from multiprocessing import forkserver
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 120  # seconds, after which a process is taken to hang
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Importing costs seconds, so it is done once, in a server that the processes are forked from.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.distributed.preloaded"])


def started(target, *arguments, **keywords):
    with chdir(Path(__file__).parents[2]):  # the server looks for modules there, and says nothing if it finds none
        forkserver.ensure_running()
    process = CONTEXT.Process(target=target, args=arguments, **keywords)
    process.start()
    return process


class Processes:
    """`with Processes(2) as two: two.run(function, argument)`. The function is a module's, at its top level."""

    def __init__(self, size, backend="gloo"):
        self.size, self._backend, self._members = size, backend, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, _ in self._members:
            process.kill()
            process.join()
        if self._members:
            self._folder.cleanup()
        self._members = []

    def run(self, function, *arguments, dying=(), **keywords):
        """Each process's result, or None for the ranks in `dying`. A failure gets the next call new processes."""
        if not self._members:
            self._start()
        try:
            for _, pipe in self._members:
                pipe.send((function, arguments, keywords))
            return [None if rank in dying else self._result(rank) for rank in range(self.size)]
        except BaseException:
            self.__exit__()
            raise

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            arguments = theirs, self._backend, f"file://{self._folder.name}/rendezvous", rank, self.size
            self._members.append((started(_serve, *arguments, daemon=True), ours))
            theirs.close()

    def _result(self, rank):
        pipe = self._members[rank][1]
        assert pipe.poll(PATIENCE), f"Process {rank} hangs."
        failure, result = pickle.loads(pipe.recv_bytes())
        assert failure is None, f"In process {rank}: {failure}"
        return result


def _serve(pipe, backend, rendezvous, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    if sys.platform == "linux":  # on busy cores, this makes gloo's small collectives 2 to 4 times faster
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, rendezvous, timedelta(seconds=PATIENCE / 2), size, rank)
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            outcome = None, function(*arguments, **keywords)
        except BaseException:
            outcome = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(outcome))  # `send` would put tensors in shared memory
