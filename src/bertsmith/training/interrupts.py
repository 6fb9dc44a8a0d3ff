"""Ctrl-C and SIGTERM. Nothing heavy is imported: the command uses this too."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def handling(signals: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle these signals in the block, where that is possible.

    Python gives signals to the main thread alone, and cannot put back a handler that it did not install.
    """
    with ExitStack() as restore:
        for number in signals:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Defer Ctrl-C and SIGTERM to the end of the block, and yield a function that tells whether one has come.

    A second signal raises KeyboardInterrupt at once.
    """
    interrupted = False

    def note(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True

    with handling([signal.SIGINT, signal.SIGTERM], note):
        yield lambda: interrupted
    if interrupted:
        raise KeyboardInterrupt
