"""Writes predictions as JSON lines, a table or terminal lines, and checks the file that --out names."""

import csv
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.options import EmbedOptions, PredictOptions
from bertsmith.registry import TaskName
from bertsmith.report.terminal import printable
from bertsmith.results import Answer, EntitiesPrediction, LabelsPrediction, Prediction, ValuePrediction
from bertsmith.tasks.base import task_wording

Writer = Callable[[Iterable[Answer]], None]

# Some spreadsheets trim a cell first, and some take the full-width signs for the plain ones.
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-][\d.]+([eE][+-]?\d+)?")


def _fields(answer: Any) -> dict[str, Any]:
    """Return a dataclass's fields. `asdict` copies them, which takes longer than a small model's prediction."""
    return {name: getattr(answer, name) for name in answer.__slots__}


_to_ascii_json = json.JSONEncoder(default=_fields).encode
_to_json = json.JSONEncoder(default=_fields, ensure_ascii=False).encode


def json_lines(file: TextIO, _: TaskName | None = None) -> Writer:
    """Return a writer of one JSON object a line."""
    return lambda answers: file.writelines([_to_ascii_json(_fields(each)) + "\n" for each in answers])


def plain_lines(file: TextIO) -> Writer:
    """Return a writer of tab-separated lines for a terminal."""

    def line(answer: Answer) -> str:
        if isinstance(answer, EntitiesPrediction):
            cells = [f"{each.label} {each.start}:{each.end} {each.text}" for each in answer.entities]
        else:
            cells = _cells(answer, digits=4)
        return "\t".join(printable(" ".join(cell.split())) for cell in cells) + "\n"

    return lambda answers: file.writelines(map(line, answers))


def _table(file: TextIO, task: TaskName, dialect: str) -> Writer:
    table = csv.writer(file, dialect)
    table.writerow(task_wording(task).headings)
    return lambda answers: table.writerows(map(as_text, _cells(each, digits=6)) for each in answers)


def _cells(answer: Answer, digits: int) -> list[str]:
    match answer:
        case Prediction(label, score):
            return [label, f"{score:.{digits}f}"]
        case ValuePrediction(value):
            return [f"{value:.7g}"]
        case LabelsPrediction(labels, scores):
            return ["|".join(labels), "|".join(f"{score:.{digits}f}" for score in scores)]
        case EntitiesPrediction(entities):
            return [_to_json(entities)]


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


WRITERS: dict[str, Callable[[TextIO, TaskName], Writer]] = {
    ".jsonl": json_lines,
    ".csv": partial(_table, dialect="excel"),
    ".tsv": partial(_table, dialect="excel-tab"),
}


def check_out_path(given: Location, options: PredictOptions | EmbedOptions, suffixes: Collection[str]) -> Path:
    """Return the path of --out, after checking that it has one of the `suffixes` and can be written."""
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
    """Refuse a path that is a folder or the input, or that exists without --overwrite."""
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
