"""A cache of folders that are built from a corpus once, by whichever process comes first."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.inference.files import NO_ROOM, PARTIAL, explain_full_disk, remove_partials, scratch_for, sync

log = logging.getLogger(__name__)

NAME_LENGTH = 32
PRIVATE = 0o700  # a corpus can be read back from its tokens, and may be patients' notes

T = TypeVar("T")


class DamagedError(Exception):
    """A cached folder cannot be used, and must be rebuilt."""


def cache_folder(cache: Location | None, *key: str | int) -> Path:
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bertsmith", "corpora")
    return Path(cache, hashlib.sha256(json.dumps(key).encode()).hexdigest()[:NAME_LENGTH])


def read_or_build(folder: Path, make: Callable[[Path], None], read: Callable[[Path], T]) -> tuple[T, bool]:
    """Read a cached folder, after `make` has filled it if need be. Return the result, and whether it was cached."""
    with suppress(DamagedError):  # before the lock, so that a cache which cannot be written still serves
        if _exists(folder):
            return read(folder), True
    with _locked(folder):
        if folder.exists():
            try:
                return read(folder), True
            except DamagedError as error:
                log.warning(f"{folder} is damaged ({error}), and is made again.")
                shutil.rmtree(folder)
        _remove_leftovers(folder)
        with scratch_for(folder) as scratch, explain_full_disk(folder):
            (made := scratch / folder.name).mkdir(PRIVATE)
            make(made)
            for path in (*made.iterdir(), made):
                sync(path)
            made.rename(folder)
            sync(folder.parent)
        return read(folder), False


def _exists(folder: Path) -> bool:
    with _explain_os_errors(folder):
        if folder.exists():
            next(folder.iterdir(), None)  # another user's folder is unreadable, not damaged
        return folder.exists()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold an operating-system lock on a folder, which is released even if the process is killed."""
    with ExitStack() as release:
        with _explain_os_errors(folder), explain_full_disk(folder):
            folder.parent.mkdir(PRIVATE, parents=True, exist_ok=True)
            try:
                release.enter_context(_lock(folder).acquire(blocking=False))
            except Timeout:
                log.info(f"Waiting for the process that is making {folder}.")
                release.enter_context(_lock(folder))
        yield


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_name(f".{folder.name}.lock"))


def _remove_leftovers(locked: Path) -> None:
    """Remove the unfinished folders of killed runs, also for other corpora, which may never be used again."""
    cache = locked.parent
    remove_partials(cache, locked.name)
    for partial in list(cache.glob(f".*{PARTIAL}")):
        if match := re.match(rf"\.([0-9a-f]{{{NAME_LENGTH}}})\.", partial.name):
            with suppress(Timeout, PermissionError), _lock(cache / match[1]).acquire(blocking=False):
                remove_partials(cache, match[1])


@contextmanager
def _explain_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise InputError(
            f"Tokenized corpora cannot be kept in {folder.parent} ({error.strerror}). Name another folder with --store."
        ) from error
