"""Writes predictions to a terminal, or with their rows to a file, and checks the file that --out names."""

import csv
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TextIO

from bertsmith.choices import Location
from bertsmith.data.examples import TextRow
from bertsmith.data.formats.table import JsonLiteral
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.errors import InputError
from bertsmith.inference.xlsx_file import sheet_writer
from bertsmith.installation import require_pyarrow
from bertsmith.options import AuditOptions, EmbedOptions, EvaluateOptions, PredictOptions
from bertsmith.report.terminal import printable
from bertsmith.results import (
    Answer,
    EntitiesPrediction,
    LabelsPrediction,
    Prediction,
    Predictions,
    TopLabelsPrediction,
    TopPrediction,
    ValuePrediction,
    answer_fields,
)

Print = Callable[[Iterable[Answer]], None]
Write = Callable[[Sequence[TextRow], Sequence[Answer]], None]
Writer = Callable[[Path, Sequence[str], OtherColumns], AbstractContextManager[Write]]  # given the answers' fields
FileOptions = PredictOptions | EmbedOptions | EvaluateOptions | AuditOptions

# Some spreadsheets trim a cell first, and some take the full-width signs for the plain ones.
FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NUMBER = re.compile(r"[+-][\d.]+([eE][+-]?\d+)?")
BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")

_to_ascii_json = json.JSONEncoder(default=answer_fields).encode
_to_json = json.JSONEncoder(default=answer_fields, ensure_ascii=False).encode

# How each field of an answer is written in a table's cell.
CELLS: dict[str, Callable[[Any], str]] = {
    "row": lambda row: JsonLiteral(row),
    "label": str,
    "score": lambda score: JsonLiteral(f"{score:.6f}"),
    "abstain": lambda abstain: JsonLiteral("true" if abstain else "false"),
    "value": lambda value: JsonLiteral(f"{value:.7g}"),
    "labels": "|".join,
    "scores": lambda scores: "|".join([f"{score:.6f}" for score in scores]),
    "entities": _to_json,
    "top": _to_json,
}


def json_lines(file: TextIO) -> Print:
    """Return a writer of one JSON object a line."""
    return lambda answers: file.writelines([_to_ascii_json(answer_fields(each)) + "\n" for each in answers])


def plain_lines(file: TextIO) -> Print:
    """Return a writer of tab-separated lines for a terminal."""

    def line(answer: Answer) -> str:
        cells = _terminal_cells(answer) + ["abstain"] * (isinstance(answer, Prediction) and answer.abstain)
        return "\t".join(printable(" ".join(cell.split())) for cell in cells) + "\n"

    return lambda answers: file.writelines(map(line, answers))


def _terminal_cells(answer: Answer) -> list[str]:
    match answer:
        case TopPrediction(top=top) | TopLabelsPrediction(top=top):
            return [cell for each in top for cell in (each.label, f"{each.score:.4f}")]
        case Prediction(label, score):
            return [label, f"{score:.4f}"]
        case ValuePrediction(value):
            return [f"{value:.7g}"]
        case LabelsPrediction(labels, scores):
            return ["|".join(labels), "|".join(f"{score:.4f}" for score in scores)]
        case EntitiesPrediction(entities):
            return [f"{each.label} {each.start}:{each.end} {each.text}" for each in entities]


def open_output(path: Path) -> TextIO:
    """Open a file to write as UTF-8. Half a surrogate pair, which JSON input may hold, is written as its escape."""
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def _cells(
    fields: Sequence[str], others: OtherColumns, rows: Sequence[TextRow], answers: Sequence[Answer]
) -> list[Sequence[str | None]]:
    """Return a table's cells, column by column."""
    return [*(list(map(CELLS[name], map(attrgetter(name), answers))) for name in fields), *others.by_column(rows)]


@contextmanager
def _delimited(path: Path, fields: Sequence[str], others: OtherColumns, dialect: str) -> Iterator[Write]:
    def write(rows: Sequence[TextRow], answers: Sequence[Answer]) -> None:
        columns = ([cell and as_text(cell) for cell in column] for column in _cells(fields, others, rows, answers))
        table.writerows(zip(*columns, strict=True))

    with open_output(path) as file:
        table = csv.writer(file, dialect)
        table.writerow(map(as_text, [*fields, *others.names]))
        yield write


@contextmanager
def _workbook(path: Path, fields: Sequence[str], others: OtherColumns) -> Iterator[Write]:
    def write(rows: Sequence[TextRow], answers: Sequence[Answer]) -> None:
        for row, *cells in zip(rows, *_cells(fields, others, rows, answers), strict=True):
            append(cells, row.place)

    with sheet_writer(path, [*fields, *others.names]) as append:
        yield write


@contextmanager
def _json_lines(path: Path, fields: Sequence[str], others: OtherColumns) -> Iterator[Write]:
    keys = [f", {_to_ascii_json(name)}: " for name in others.names]

    def value(cell: str | None) -> str:
        if isinstance(cell, JsonLiteral):
            return BEYOND_ASCII.sub(lambda letters: _to_ascii_json(letters[0])[1:-1], cell)
        return _to_ascii_json(cell)

    def line(answer: Answer, *cells: str | None) -> str:
        given = "".join([key + value(cell) for key, cell in zip(keys, cells, strict=True)])
        return f"{_to_ascii_json({name: getattr(answer, name) for name in fields})[:-1]}{given}}}\n"

    with open_output(path) as file:
        yield lambda rows, answers: file.writelines(map(line, answers, *others.by_column(rows)))


@contextmanager
def _parquet(path: Path, fields: Sequence[str], others: OtherColumns) -> Iterator[Write]:
    from bertsmith.inference.parquet_file import ANSWER_SCHEMA, parquet_writer  # pyarrow is slow to import

    def write(rows: Sequence[TextRow], answers: Sequence[Answer]) -> None:
        plain = Predictions(answers).to_dicts()
        append(rows, [[each[name] for each in plain] for name in fields])

    with parquet_writer(path, others, before=list(map(ANSWER_SCHEMA.field, fields))) as append:
        yield write


WRITERS: dict[str, Writer] = {
    ".csv": partial(_delimited, dialect="excel"),
    ".tsv": partial(_delimited, dialect="excel-tab"),
    ".jsonl": _json_lines,
    ".parquet": _parquet,
    ".xlsx": _workbook,
}


def check_out_path(given: Location, options: FileOptions, suffixes: Collection[str]) -> Path:
    """Return the path of --out, after checking that it has one of the `suffixes` and can be written."""
    out = Path(given)
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"--out {out} must be a file whose name ends in {' or '.join(suffixes)}.")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(
            f"--out {out}: {out.parent} is not a folder that can be written to. Make it, or choose another."
        )
    if out.suffix.lower() == ".parquet":
        require_pyarrow(f"--out {out}")
    check_free(out, f"--out {out}", options)
    return out


def check_free(path: Path, subject: str, options: FileOptions) -> None:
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
