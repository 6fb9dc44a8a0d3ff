"""A caller's program, for a fresh process: first imports change the most. It prints what the calls have changed."""

import csv
import io
import logging
import os
import random
import signal
import sys
import warnings
from contextlib import redirect_stderr, suppress

import numba
import numpy as np
import torch

import bertsmith


def settings():
    loggers = map(logging.getLogger, ("", "bertsmith"))
    return {
        "logging": [(each.level, list(each.handlers), each.propagate) for each in loggers],
        "filters": list(warnings.filters),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "random": random.getstate(),
        "numpy": str(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "threads": (numba.get_num_threads(), torch.get_num_threads()),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "csv": csv.field_size_limit(),
        "hook": sys.excepthook,
    }


@torch.inference_mode()
def main(model, exported, table, out):
    numba.set_num_threads(1)
    torch.set_num_threads(3)
    torch.set_default_dtype(torch.float64)
    logging.basicConfig(level=logging.INFO, stream=io.StringIO())
    before = settings()
    for call in (
        lambda: bertsmith.finetune(table, out=out, model=model, label="missing"),
        lambda: bertsmith.finetune(table, out=out, model=model, steps=2, exchange="fp16", head_init="random"),
        lambda: bertsmith.load(out).predict(["cat"]),
        lambda: bertsmith.load(exported).predict(["cat"]),
    ):
        with suppress(bertsmith.InputError), redirect_stderr(io.StringIO()):  # as a notebook's, it has no fileno
            call()
        print([name for name, value in settings().items() if value != before[name]])


if __name__ == "__main__":
    main(*sys.argv[1:])
