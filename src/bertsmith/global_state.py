"""Restore the caller's process-wide settings after a call. The package's __init__ uses this, so it imports little.

Our own code has generators of its own, and puts back the signal handlers and thread counts that it changes. This is
for the settings of the whole process that libraries change, or make us change.
"""

import csv
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

# The environment variables that we or torch's imports set. They are listed, since another thread may set others.
VARIABLES: tuple[str, ...] = ("ORT_DISABLE_TELEMETRY", "RAYON_NUM_THREADS", "GOMP_SPINCOUNT")
VARIABLES += ("TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
# How often a waiting thread of GNU OpenMP looks for work before it sleeps. With the default of 300,000 it uses up its
# share of a busy core, and then keeps the other threads waiting.
SPIN_COUNT = 1000

_lock, _restore, _calls = threading.RLock(), ExitStack(), 0


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore global settings on exit. Of overlapping calls, the first saves them and the last restores them."""
    global _calls
    with _lock:
        if not _calls:
            _restore.enter_context(_preserve_settings())
            _restore.enter_context(_default_to_float32())
            _restore.enter_context(_undo_import_effects())
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _restore.close()


def requested_threads() -> int:
    """Return OMP_NUM_THREADS, or 0. Of a list such as 4,2 the first number counts, as in OpenMP."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) if first.isdecimal() else 0


@contextmanager
def _preserve_settings() -> Iterator[None]:
    logger, unset = logging.getLogger("bertsmith"), [name for name in VARIABLES if name not in os.environ]
    level, cell_size, hook = logger.level, csv.field_size_limit(), sys.excepthook  # a process group wraps the hook
    if threads := requested_threads():  # tokenizers' thread pool follows the affinity and quotas, but not OpenMP
        os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    if "OMP_WAIT_POLICY" not in os.environ:  # read once, when torch is imported
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
    yield
    logger.setLevel(level)
    csv.field_size_limit(cell_size)
    sys.excepthook = hook
    for name in unset:
        os.environ.pop(name, None)


@contextmanager
def _default_to_float32() -> Iterator[None]:
    """Make float32 torch's default dtype for the call. A caller who has not imported torch has not changed it."""
    if not sys.modules.get("torch"):
        yield
        return
    torch = import_module("torch")  # waits, if another thread is still importing it
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(previous)


@contextmanager
def _undo_import_effects() -> Iterator[None]:
    """Undo what imports do to the random state and the warning filters.

    If nothing was imported, any change is another thread's, and stays.
    """
    modules, state, filters = len(sys.modules), random.getstate(), list(warnings.filters)
    yield
    if len(sys.modules) != modules:
        random.setstate(state)
        if warnings.filters != filters:
            warnings.resetwarnings()  # unlike an assignment, this empties the caches of what was already shown
            warnings.filters.extend(filters)  # type: ignore[attr-defined]
