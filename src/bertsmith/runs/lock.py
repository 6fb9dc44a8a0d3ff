"""One run at a time in --out. The lock is the operating system's, so it goes with a process that is killed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bertsmith.errors import InputError
from bertsmith.inference.files import NO_ROOM, explain_full_disk

LOCK_FILE = ".bertsmith.lock"


@contextmanager
def locked(out: Path, option: str = "--out") -> Iterator[bool]:
    """Lock a folder for the block, or yield False if it is read-only. Folders made only for the lock are removed."""
    if out.is_dir() and not os.access(out, os.W_OK):
        yield False
        return
    with ExitStack() as release:
        try:
            for folder in reversed([folder for folder in (out, *out.parents) if not folder.exists()]):
                release.callback(_remove_if_empty, folder)
            with explain_full_disk(out / LOCK_FILE):
                out.mkdir(parents=True, exist_ok=True)
                release.enter_context(FileLock(out / LOCK_FILE, blocking=False))
        except Timeout:
            raise InputError(
                f"{option} {out} is in use by another run. Wait for it to end, stop it, or choose another folder."
            ) from None
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise InputError(f"{option} {out} cannot be written ({error.strerror}). Choose another folder.") from error
        if os.name == "posix":  # on Windows an open file cannot be removed, and filelock does it afterwards
            # While it is still held: filelock never takes the lock of a file that has lost its name.
            release.callback((out / LOCK_FILE).unlink, missing_ok=True)
        yield True


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
