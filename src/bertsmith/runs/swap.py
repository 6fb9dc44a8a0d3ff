"""Replacing several files of a folder at one instant, for every reader, with other files in the folder left alone.

No rename does that, so for a moment each name is a symbolic link through one link, `current`, which turns from the old
files to the new. The new files then take the places of their links. Any step can be repeated after a kill.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bertsmith.inference.files import explain_full_disk, sync
from bertsmith.inference.hub import embedder_files
from bertsmith.runs.record import RUN_FILE

log = logging.getLogger(__name__)

SWAP = ".bertsmith.swap"
CONFIG_FILE = "config.json"


def sort_files(names: Iterable[str]) -> list[str]:
    """Sort files for arriving one by one: config.json, without which no model opens, and then run.json go last."""
    return sorted(names, key=lambda name: (name == RUN_FILE, name == CONFIG_FILE))


def swap_in(source: Path, folder: Path, obsolete: Iterable[str]) -> None:
    """Move the files of `source` into `folder`, and remove both `source` and the `obsolete` files of `folder`."""
    swap = folder / SWAP
    with explain_full_disk(swap):
        (swap / "obsolete").mkdir(parents=True)
        for name in obsolete:
            if not (source / name).exists():
                with_parent(swap / "obsolete" / name).touch()
    for path in (swap / "obsolete", swap, folder):
        sync(path)
    source.replace(swap / "new")  # from here on, the swap is only ever completed
    sync(swap)
    complete_swap(folder)


def complete_swap(folder: Path) -> None:
    """Finish a swap that has begun. Do nothing if there is none."""
    swap = folder / SWAP
    if (swap / "new").is_dir():
        obsolete, new = _files(swap / "obsolete"), _files(swap / "new")
        try:
            _switch_links(folder, [*obsolete, *new])
        except OSError as error:  # FAT, mounted buckets, and Windows for most users
            log.debug(f"{folder} takes no links ({error}), so it holds no model until its files have been renamed.")
            if CONFIG_FILE in (*obsolete, *new):
                (folder / CONFIG_FILE).unlink(missing_ok=True)
        for name in obsolete:
            (folder / name).unlink(missing_ok=True)
        for name in new:
            sync(folder)  # a power cut must not undo the order
            (swap / "new" / name).replace(with_parent(folder / name))
        for subfolder in {(folder / name).parent for name in (*obsolete, *new)} - {folder}:
            with suppress(OSError):  # it stays unless it is empty
                sync(subfolder)
                subfolder.rmdir()
        sync(folder)
        (swap / "new").replace(swap / "done")
    if swap.exists():
        shutil.rmtree(swap)


def with_parent(path: Path) -> Path:
    """Make the subfolder that an embedder's file lies in."""
    path.parent.mkdir(exist_ok=True)
    return path


def _files(folder: Path) -> list[str]:
    """List a folder's files. Of its subfolders only an embedder's count, and so not the checkpoints."""
    return sort_files({*(file.name for file in folder.iterdir() if file.is_file()), *embedder_files(folder)})


def _switch_links(folder: Path, names: Sequence[str]) -> None:
    """Link each name through `current`, and then point that from the old files to the new."""
    swap = folder / SWAP
    current = swap / "current"

    def point(link: Path, target: Path) -> None:
        (swap / "link").unlink(missing_ok=True)
        (swap / "link").symlink_to(target)
        (swap / "link").replace(link)

    if current.is_symlink() and current.readlink().name == "new":
        return
    (swap / "old").mkdir(exist_ok=True)
    point(current, Path("old"))
    for name in names:
        if (folder / name).exists() and not (swap / "old" / name).exists():
            os.link((folder / name).resolve(), with_parent(swap / "old" / name))
    sync(swap / "old")
    sync(swap)
    for name in names:
        point(with_parent(folder / name), Path(*[".."] * name.count("/"), SWAP, "current", name))
    sync(folder)
    point(current, Path("new"))
    sync(swap)
