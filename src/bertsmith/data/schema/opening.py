"""Open a file as a table with one example a row, using what a model or the training file has already settled."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.choices import LayoutName
from bertsmith.data.annotations.exports import Expected, read_export
from bertsmith.data.formats.header import NoHeaderError, fold
from bertsmith.data.formats.table import NESTED, ListCell, Table
from bertsmith.data.schema.columns import Columns, find_column, make_request, word_columns
from bertsmith.data.schema.layouts import expand_layout, open_with_layout
from bertsmith.data.schema.nested import add_nested_columns
from bertsmith.data.schema.reshaping import (
    MULTI_HOT_LABELS,
    group_by_sentence,
    has_a_word_a_row,
    join_multi_hot_columns,
)
from bertsmith.data.segmentation import Segmentation
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.registry import LabelKind, TaskName, label_kind, task_for

log = logging.getLogger(__name__)

Watch = Callable[[Table], Table]  # sees the rows as the file has them, before any is joined or left out


@dataclass(frozen=True)
class Schema:
    """The columns, task and classes that a model, or the training file, has settled before a file is read."""

    columns: Columns | None = None
    task: TaskName | None = None
    classes: Sequence[str] = ()  # without a task, only a hint that labels like these are single classes
    layout: LayoutName | None = None
    separator: str | None = None
    segmentation: Segmentation | None = None  # this and the next say how to split a text with spans into words
    by_character: bool = False


@contextmanager
def open_with_schema(
    path: str | Path, options: DataOptions, schema: Schema, *, labelled: bool, watch: Watch | None = None
) -> Iterator[tuple[Table, DataOptions, Schema]]:
    """Open a table, and yield it with the options and the schema that apply to it.

    A file without a header is tried again with the layout that the model was trained with.
    """
    with ExitStack() as stack:
        try:
            result = stack.enter_context(_open(path, expand_layout(options), schema, labelled, watch))
        except NoHeaderError:
            if not schema.layout or options.layout or options.text or options.label is not None:
                raise
            log.info(f"{path} has no header, and is read with --layout {schema.layout}, as in training.")
            result = stack.enter_context(
                _open(path, expand_layout(replace(options, layout=schema.layout)), schema, labelled, watch)
            )
        yield result


@contextmanager
def _open(
    path: str | Path, options: DataOptions, schema: Schema, labelled: bool, watch: Watch | None
) -> Iterator[tuple[Table, DataOptions, Schema]]:
    labels = [] if options.label is None else as_list(options.label)
    requested = options.task or (task_for(LabelKind.CLASSES) if len(labels) > 1 else None)
    if schema.task and requested not in (None, schema.task):
        raise InputError(
            f"The options are for {requested}, but the model was trained for {schema.task}. Leave them out."
        )
    if len(labels) > 1 and label_kind(requested) is not LabelKind.CLASSES:
        raise InputError(f"--label is given {len(labels)} times, and {requested} takes one column. Give it once.")
    task = schema.task or requested
    options = replace(options, label=labels[0] if labels else None, separator=options.separator or schema.separator)
    request = make_request(path, options, schema.columns, task, labelled=labelled)
    request = replace(request, has_layout=bool(schema.layout), classes=schema.classes)
    with open_with_layout(request) as table:
        table = watch(table) if watch else table
        known = schema.columns or Columns((), None)
        table = add_nested_columns(table, request, [*as_list(options.text), *labels, *known.text, known.label or ""])
        expected = Expected(label_kind(task), known.label, schema.segmentation, schema.by_character)
        if labelled and len(labels) < 2 and not options.layout and (export := read_export(table, request, expected)):
            table, reading = export
            options = replace(options, text=reading.text, label=reading.label)
            task = task or (task_for(reading.kind) if reading.kind else None)
        in_lists = any(isinstance(cell, ListCell) for _, cells in table.sample[:1] for cell in cells)
        if label_kind(task) in (None, LabelKind.TAGS) and has_a_word_a_row(table.names) and not in_lists:
            table = group_by_sentence(table, request)
        multilabel = label_kind(schema.task) is LabelKind.CLASSES
        if not labels and multilabel and set(map(fold, schema.classes)) <= set(map(fold, table.names)):
            labels = list(schema.classes)
        if len(labels) > 1 and labelled:
            table = join_multi_hot_columns(table, [find_column(table, label, "--label") for label in labels])
            options = replace(options, label=MULTI_HOT_LABELS)
        yield table, options, replace(schema, task=task, columns=_known_columns(table, schema.columns, task))


def _known_columns(table: Table, known: Columns | None, task: TaskName | None) -> Columns | None:
    """Return the columns to look for first: those of words and tags if the table has such, or else `known`."""
    if {"form", "upos"} <= set(table.names) and not (known and set(known.text) <= set(table.names)):
        return Columns(("form",), "upos")
    columns = word_columns(table, known, task)
    if columns and label_kind(task) is LabelKind.TAGS and columns.text[0] in table.names:
        words = table.names.index(columns.text[0])
        if "text" in table.names and any(cells[words] is NESTED for _, cells in table.sample):  # Prodigy's tokens
            return replace(columns, text=("text",))
    return columns
