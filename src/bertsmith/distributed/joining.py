"""Joining the processes of torchrun or --workers, and what is said when one of them is lost."""

import atexit
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from bertsmith import __version__
from bertsmith.distributed.environment import STORE_VARIABLE, launched_processes
from bertsmith.distributed.launch import loopback_only
from bertsmith.distributed.world import ALONE, World
from bertsmith.errors import InputError
from bertsmith.report.terminal import only_errors

NO_LIMIT = timedelta(days=20)  # gloo counts milliseconds in 32 bits
LOST_PEER = re.compile(
    r"Connection (closed|reset|refused)[^\n.]*|Broken pipe|[Tt]imed out[^\n.]*|remote process exited"
)


@contextmanager
def join_world(
    device: torch.device, dtype: torch.dtype, workers: int | None, timeout: float, *, exchanges: bool
) -> Iterator[World]:
    """Join the process groups, and yield this process's World. A single process gets groups only if it `exchanges`."""
    size = 1 if workers == 1 else launched_processes() or 1
    if workers not in (None, size):
        raise InputError(f"--workers {workers}: torchrun has already started {size} processes. Leave --workers out.")
    if size == 1 and not exchanges:
        yield ALONE
        return
    limit = timedelta(seconds=timeout)
    with _explaining_lost_peers(), ExitStack() as cleanup:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        if size > 1:
            _connect(limit)
            _check_alike(f"bertsmith {__version__} on {device.type} in {dtype}")
        elif dist.is_initialized():
            raise InputError("With workers=1 in a program that has a process group of its own, leave out exchange.")
        else:
            cleanup.enter_context(_group_of_one())
        on_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has only gloo
        kinds = [("nccl" if on_nccl else "gloo", limit), ("gloo", limit), ("gloo", NO_LIMIT)]
        groups = [dist.new_group(backend=backend, timeout=group_limit) for backend, group_limit in kinds]
        for group in groups:
            cleanup.callback(dist.destroy_process_group, group)
        if dist.get_rank():  # process 0 speaks for all
            cleanup.enter_context(only_errors())
        yield World(dist.get_rank(), size, *groups)


@contextmanager
def _group_of_one() -> Iterator[None]:
    """Start a default group for this process alone, on loopback: even that listens on a port, as later groups do."""
    with TemporaryDirectory() as folder, ExitStack() as cleanup:
        for name, interface in loopback_only().items():
            if name in os.environ:
                cleanup.callback(os.environ.update, {name: os.environ[name]})
            else:
                cleanup.callback(os.environ.pop, name, None)
            os.environ[name] = interface
        dist.init_process_group("gloo", store=FileStore(str(Path(folder, "store"))), rank=0, world_size=1)
        cleanup.callback(dist.destroy_process_group)
        yield


def _connect(limit: timedelta) -> None:
    """Start the default group, once in a process: a second would find the first one's addresses in the store."""
    if not dist.is_initialized():
        store: Store
        if file := os.environ.get(STORE_VARIABLE):
            store, rank, size = FileStore(file), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            store.set_timeout(limit)
        else:
            store, rank, size = next(rendezvous("env://", timeout=limit))
            store = PrefixStore(_fresh_prefix(store, rank, size, limit), store)
        dist.init_process_group("gloo", timeout=limit, store=store, rank=rank, world_size=size)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _fresh_prefix(store: Store, rank: int, size: int, limit: timedelta) -> str:
    """Agree on a key prefix that no earlier attempt has used.

    torchrun's store outlives a restart, with the old addresses, and each host counts restarts for itself. So each
    process asks under a new name, and process 0 answers every name that it sees until all have heard.
    """
    name, deadline = f"bertsmith/{uuid4().hex}", time.monotonic() + limit.total_seconds()
    if rank:
        store.set(f"bertsmith/asks/{rank}", name)
        prefix = store.get(f"{name}/answer").decode()
        store.add(f"{prefix}/heard", 1)
        return prefix
    while store.add(f"{name}/heard", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("not all processes have joined")
        for other in range(1, size):
            store.set(f"{store.get(f'bertsmith/asks/{other}').decode()}/answer", name)
        time.sleep(0.05)
    return name


def _check_alike(own: str) -> None:
    """Refuse ranks that differ in version, device or dtype, as GPUs of two generations do under --precision auto."""
    world = World(dist.get_rank(), dist.get_world_size())
    first = world.broadcast({"runs": own})["runs"]
    with world.share_errors():
        if own != first:
            raise InputError(f"This is {own}, and process 0 is {first}. Give all the same --device and --precision.")


@contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    """Turn torch's errors about missing or lost ranks into a ConnectionError that says what to check."""
    try:
        yield
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        raise ConnectionError(
            f"The processes did not all meet at {os.environ.get('MASTER_ADDR')} in time. See the other hosts' logs, "
            "and check the address, firewalls and GLOO_SOCKET_IFNAME."
        ) from error
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise ConnectionError(
                "The processes met, but could not connect to each other. Unless another host's log shows why, set "
                "GLOO_SOCKET_IFNAME on each to the interface that leads to the others, and check firewalls."
            ) from error
        if not (cause := LOST_PEER.search(str(error))):  # gloo's errors have no class of their own
            raise
        lost = ConnectionError(f"Another process has ended or does not answer ({cause[0].strip()}). See its log.")
        for note in getattr(error, "__notes__", ()):
            lost.add_note(note)
        raise lost from error
