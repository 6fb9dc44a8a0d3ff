"""Writes chosen rows of a labelled file as a table for a person to review, each with the way back to its source."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.examples import Examples, TextRow
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.table import JsonLiteral, ListCell, Table, UnusableCell
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.data.schema.tags import are_word_tags, spans, word_spans
from bertsmith.data.words import are_characters
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.writers import CELLS, WRITERS
from bertsmith.inference.xlsx_file import MAX_CHARACTERS, MAX_ROWS
from bertsmith.registry import TASKS, LabelKind
from bertsmith.results import Answer, EntitiesPrediction, LabelsPrediction, Prediction, ValuePrediction

CHUNK_ROWS = 4096
TEXT_NAMES = ("text", "text_pair")


class SourceRows:
    """The rows of a file as it has them, with those that reading leaves out. `watch` is for `read_examples`."""

    def __init__(self, *, keep_cells: bool) -> None:
        self._keep_cells, self._numbers = keep_cells, array("q")
        self.cells: list[list[str]] = []

    def watch(self, table: Table) -> Table:
        def rows() -> Iterator[Row]:
            for row in table.rows:
                self._numbers.append(row[0])
                if self._keep_cells:
                    self.cells.append(row[1])
                yield row

        self.table = table
        return replace(table, rows=rows())

    def numbers(self, examples: Examples) -> np.ndarray:
        """Return each example's row, from 1 and without the header. It is not its line: a text may have several."""
        return np.searchsorted(self._numbers, examples.source_lines.numbers, side="right")


@dataclass(frozen=True)
class _RowNumber:
    row: int


@dataclass(frozen=True)
class Review:
    """A file's examples, and how they are shown."""

    examples: Examples
    source: SourceRows

    @cached_property
    def _gap(self) -> str:
        return "" if are_characters(self.examples.texts) else " "

    @cached_property
    def _has_word_tags(self) -> bool:
        return are_word_tags(self.examples.labels or ())

    def words(self, example: int, start: int = 0, end: int | None = None) -> str:
        """Return some words of a sentence to tag."""
        return self._gap.join(self.examples.texts[example][start:end])

    def label(self, example: int, label: Any) -> str:
        """Format a label as `Examples` holds it. Tags become entities, which read the same in every scheme."""
        match TASKS[self.examples.task]:
            case LabelKind.NUMBER:
                return JsonLiteral(float(label))
            case LabelKind.CLASSES:
                return "|".join(label)
            case LabelKind.TAGS:
                entities = word_spans(label) if self._has_word_tags else spans(label)
                return "|".join(f"{self.words(example, start, end)} ({kind})" for kind, start, end in entities)
        return label

    def check_fits(self, path: Path) -> None:
        """Refuse, before any work is done, a workbook that cannot hold the rows."""
        texts = self.examples.texts
        if path.suffix.lower() == ".xlsx" and (
            len(texts) >= MAX_ROWS or max(map(len, chain.from_iterable(texts))) > MAX_CHARACTERS
        ):
            raise InputError(
                f"{self.examples.source} does not fit into xlsx, where a sheet holds {MAX_ROWS:,} rows and a cell "
                f"{MAX_CHARACTERS:,} characters. End --out in .csv, .jsonl or .parquet."
            )

    def write(self, path: Path, chosen: Sequence[int], added: Mapping[str, Sequence[str]]) -> None:
        """Write the `chosen` examples in that order: row, text, label, the `added` columns, and the file's others."""
        examples, table, labels = self.examples, self.source.table, self.examples.labels or ()
        rows, lines = self.source.numbers(examples).tolist(), examples.source_lines.numbers
        tagged = TASKS[examples.task] is LabelKind.TAGS
        texts = [(self.words(at),) if tagged else examples.texts[at] for at in chosen]
        columns = {
            name: [text[side] for text in texts] for side, name in enumerate(TEXT_NAMES[: len(examples.columns.text)])
        }
        own = columns | {"label": [self.label(at, labels[at]) for at in chosen]} | dict(added)
        if table.unit == "line" or rows != list(lines):  # the second is a sheet's own numbering
            own["line"] = [JsonLiteral(lines[at]) for at in chosen]
        others = OtherColumns(table, self._used_columns(), taken=["row", *own])

        def table_row(position: int) -> TextRow:
            at = chosen[position]
            given = TextRow((), examples.place(at), self.source.cells[rows[at] - 1])
            cells: list[Any] = [*(column[position] for column in own.values()), *others.of(given)]
            return given._replace(cells=cells)

        every = OtherColumns(replace(table, names=[*own, *others.names], schema=None), (), taken=())
        with atomic(path) as partial, WRITERS[path.suffix.lower()](partial, ["row"], every) as write:
            for start in range(0, len(chosen), CHUNK_ROWS):
                positions = range(len(chosen))[start : start + CHUNK_ROWS]
                numbers: list[Any] = [_RowNumber(rows[chosen[position]]) for position in positions]
                write(list(map(table_row, positions)), numbers)

    def _used_columns(self) -> list[int]:
        """Return the columns that are not passed on: the text, the label, and lists or objects such as annotations."""
        table, columns = self.source.table, self.examples.columns
        used = set(map(fold, [*columns.text, *columns.fields, columns.label or ""])) - {""}
        return [
            at
            for at, name in enumerate(table.names)
            if fold(name) in used or any(isinstance(cells[at], ListCell | UnusableCell) for _, cells in table.sample)
        ]


def format_answer(answer: Answer) -> str:
    """Format a prediction as `Review.label` formats a label."""
    match answer:
        case Prediction():
            return answer.label
        case ValuePrediction():
            return CELLS["value"](answer.value)
        case LabelsPrediction():
            return "|".join(answer.labels)
        case EntitiesPrediction():
            return "|".join(f"{entity.text} ({entity.label})" for entity in answer.entities)
