"""Reads and writes a model folder's files. They appear by write-then-rename, so a reader never sees half of one."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from tokenizers import Tokenizer

from bertsmith.data.tokenizer_versions import open_tokenizer
from bertsmith.errors import InputError

PARTIAL = ".partial"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block ends without an error."""
    with scratch_for(path) as folder, explain_full_disk(path):
        partial = folder / path.name
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)  # safetensors makes its files readable by their owner alone
        sync(partial)
        partial.replace(path)
        sync(path.parent)


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary folder beside `path`, which also catches safetensors' own temporary files."""
    with explain_full_disk(path):
        scratch = TemporaryDirectory(PARTIAL, f".{path.name}.", path.parent)
    with scratch as folder:
        yield Path(folder)


def remove_partials(folder: Path, name: str) -> None:
    """Remove what killed processes left of the files that match `name`."""
    for partial in folder.glob(f".{name}.*{PARTIAL}"):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink()


def lies_in(path: str | Path, folder: str | Path) -> bool:
    """Tell whether `path` is in `folder`, following links. `Path.resolve` would raise on a loop of them."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's names, outlast a power cut."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """Turn a full disk or quota while writing `path` into an error that names the folder and the remedy."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        in_text = re.search(r"\(os error (\d+)\)", str(error))  # the only place where safetensors gives the number
        number = error.errno if isinstance(error, OSError) else in_text and int(in_text[1])
        if number not in NO_ROOM:
            raise
        folder = next(folder for folder in path.absolute().parents if folder.suffix != PARTIAL)
        reason = f"There is no room for {path.name} in {folder} ({os.strerror(number)})."
        raise OSError(number, f"{reason} Free some space there, or raise the quota or limit.") from error


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        # A file's name that is not UTF-8 has lone surrogates, and their escapes are JSON's too.
        file.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a JSON object ({error}). Restore the file.") from error


def refuse_newer(path: Path, version: object, newest: int) -> None:
    """Refuse a later format version. Call it before reading anything else, all of which may have changed."""
    if isinstance(version, int) and version > newest:
        raise InputError(f"{path} has format version {version}; this release reads {newest}. Upgrade bertsmith.")


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        return open_tokenizer(path)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"{path} cannot be read ({error}). Restore the file.") from error
