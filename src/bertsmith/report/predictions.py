"""Predictions as lines of JSON or of a table."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TextIO

from bertsmith.report.terminal import printable
from bertsmith.results import Prediction

Writer = Callable[[Iterable[Prediction]], None]


def json_lines(file: TextIO) -> Writer:
    return lambda predictions: file.writelines(json.dumps(asdict(each)) + "\n" for each in predictions)


def plain_lines(file: TextIO) -> Writer:
    return lambda predictions: file.writelines(
        f"{printable(' '.join(each.label.split()))}\t{each.score:.4f}\n" for each in predictions
    )


def _table(file: TextIO, dialect: str) -> Writer:
    table = csv.writer(file, dialect)
    table.writerow(("label", "score"))
    return lambda predictions: table.writerows((_as_text(each.label), f"{each.score:.6f}") for each in predictions)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe comes first."""
    formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if formula else cell


WRITERS: dict[str, Callable[[TextIO], Writer]] = {
    ".jsonl": json_lines,
    ".csv": lambda file: _table(file, "excel"),
    ".tsv": lambda file: _table(file, "excel-tab"),
}
