"""Joining the processes that torchrun started, and what is said when one of them is lost."""

import atexit
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore
from torch.distributed.rendezvous import rendezvous

from bertsmith.distributed.world import ALONE, World
from bertsmith.errors import InputError
from bertsmith.report.terminal import only_errors

NO_LIMIT = timedelta(days=20)  # gloo counts milliseconds in 32 bits
LOST_PEER = re.compile(r"Connection (closed|reset|refused)[^\n.]*|Broken pipe|[Tt]imed out[^\n.]*|NCCL[^\n.]*")


def launched_processes() -> int | None:
    """How many there are, if torchrun started this one."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() else None


def restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


@contextmanager
def joined(device: torch.device, workers: int | None, timeout: float, *, exchanges: bool) -> Iterator[World]:
    """One process alone gets a group only if it `exchanges` all the same."""
    size = 1 if workers == 1 else launched_processes() or 1
    if workers not in (None, size):
        raise InputError(f"--workers {workers}: torchrun has already started {size} processes. Leave --workers out.")
    if size == 1 and not exchanges:
        yield ALONE
        return
    limit = timedelta(seconds=timeout)
    with _explaining_lost_peers(), ExitStack() as leave:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if size > 1:
            _connect(limit)
        elif dist.is_initialized():
            raise InputError("With workers=1 in a program that has a process group of its own, leave out exchange.")
        else:
            dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
            leave.callback(dist.destroy_process_group)
        kinds = [("nccl" if device.type == "cuda" else "gloo", limit), ("gloo", limit), ("gloo", NO_LIMIT)]
        groups = [dist.new_group(backend=backend, timeout=its_limit) for backend, its_limit in kinds]
        for group in groups:
            leave.callback(dist.destroy_process_group, group)
        if dist.get_rank():  # process 0 speaks for all
            leave.enter_context(only_errors())
        yield World(dist.get_rank(), size, *groups)


def _connect(limit: timedelta) -> None:
    """Once for the life of the process: a second default group would find the first one's addresses in the store."""
    if not dist.is_initialized():
        store, rank, size = next(rendezvous("env://", timeout=limit))
        store = PrefixStore(f"bertsmith/{restarts()}", store)  # and so would one after a restart
        dist.init_process_group("gloo", timeout=limit, store=store, rank=rank, world_size=size)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


@contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (cause := LOST_PEER.search(str(error))):  # gloo's errors have no class of their own
            raise
        lost = ConnectionError(f"Another process has ended or does not answer ({cause[0].strip()}). See its log.")
        for note in getattr(error, "__notes__", ()):
            lost.add_note(note)
        raise lost from error
