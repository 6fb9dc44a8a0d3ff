"""Running the command in a real process that meets a signal or a full disk at a chosen moment."""

import itertools
import os
import pkgutil
import resource
import signal
import sys
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest import mock

import torch

from bertsmith.cli import main
from tests.distributed.processes import started

STEP = "bertsmith.training.stepper.StepRunner.step"
SAVE = "bertsmith.training.checkpoint_file.save_file"


def command(arguments, target, call, fault, **when):
    """The exit status and standard error."""
    with NamedTemporaryFile("r") as errors:
        threads = torch.get_num_threads()  # with others, sums would round differently
        process = started(_main, arguments, errors.name, threads, target, call, fault, when)
        process.join()
        return process.exitcode, errors.read()


def _main(arguments, errors, threads, target, call, fault, when):
    torch.set_num_threads(threads)
    with Path(errors).open("w", buffering=1) as file, redirect_stderr(file), before(target, call, fault, **when):
        sys.exit(main([str(argument) for argument in arguments]))


@contextmanager
def before(target, call, fault, where=None):
    """`fault` gets the arguments of the `call`-th call of `target`, of those whose last argument ends in `where`."""
    original, calls = pkgutil.resolve_name(target), itertools.count(1)

    def faulty(*arguments, **keywords):
        if (not where or str(arguments[-1]).endswith(where)) and next(calls) == call:
            fault(*arguments)
        return original(*arguments, **keywords)

    with mock.patch(target, faulty):
        yield


def kill(*_):
    signal.raise_signal(signal.SIGKILL)


def kill_halfway_through_saving(tensors, path, *_):
    from safetensors.torch import save_file

    save_file(tensors, path)
    os.truncate(path, path.stat().st_size // 2)
    kill()


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def crash(*_):
    raise SystemError("crash")


def forbid(*_):
    raise AssertionError("this must not be called")


@contextmanager
def small_disk():
    """Yields a fault after which no file can grow beyond 50 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
