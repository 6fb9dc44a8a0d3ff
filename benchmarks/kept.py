"""Figures and models that take long to make. They are kept, so that benchmarks can share them, stop, and go on."""

import json
import os
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks.common import bertsmith
from benchmarks.default_sets import write_set

Figures = dict[str, Any]


def runs_folder(scratch: Path) -> Path:
    """Return the folder in which models and figures are kept."""
    return Path(os.environ.get("BERTSMITH_RUNS") or scratch)


def is_due(path: Path) -> bool:
    """Tell whether a file of figures is missing, and BERTSMITH_SETS, if given, names a part of its path."""
    patterns = list(filter(None, os.environ.get("BERTSMITH_SETS", "").replace(" ", "").split(",")))
    named = (fnmatch(f"{path.with_suffix('').as_posix()}/", f"*/{pattern}/*") for pattern in patterns)
    return not path.exists() and (not patterns or any(named))


def keep(path: Path, figures: Figures) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, indent=2))


def kept(path: Path, measure: Callable[[], Figures] | None = None) -> Figures:
    """Return a file's figures, measured first if they are due. They are empty if there are none."""
    if measure and is_due(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        keep(path, measure())
    return json.loads(path.read_text()) if path.exists() else {}


def finished_run(out: Path, *command: object) -> Figures:
    """Return the result of the finished run in `out`, or else run the command, which resumes an unfinished one."""
    record = json.loads((out / "run.json").read_text()) if (out / "run.json").exists() else {}
    return record.get("result") or bertsmith(*command, "--out", out).result


def default_models(name: str, folder: Path) -> tuple[Path, Path]:
    """Return the folders of a set's fine-tuned encoder, and of what `compress` makes of it."""
    training, test = write_set(name, folder)
    finished_run(teacher := folder / "teacher", "finetune", training, "--test", test)
    finished_run(small := folder / "small", "compress", teacher, training, "--test", test)
    return teacher, small
