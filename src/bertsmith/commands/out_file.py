"""--out as a single file, as `predict` and `embed` have it."""

import os
import sys
from collections.abc import Collection
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.options import EmbedOptions, Location, PredictOptions


def checked_out(given: Location, options: PredictOptions | EmbedOptions, suffixes: Collection[str]) -> Path:
    out = Path(given)
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"--out {out} must be a file whose name ends in {' or '.join(suffixes)}.")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(
            f"--out {out}: {out.parent} is not a folder that can be written to. Make it, or choose another."
        )
    check_free(out, f"--out {out}", options)
    return out


def check_free(path: Path, subject: str, options: PredictOptions | EmbedOptions) -> None:
    if path.is_dir():
        raise InputError(f"{subject} is a folder. Choose another name.")
    if _is_input(path, options.data):
        raise InputError(f"{subject} is the input. Choose another name.")
    if path.exists() and not options.overwrite:
        raise InputError(f"{subject} exists. Choose another name, or add --overwrite.")


def _is_input(path: Path, data: Location) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()) if str(data) == "-" else Path(data).stat())
    except (OSError, ValueError):  # one of the two is no file
        return False
