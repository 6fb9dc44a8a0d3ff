"""From a path and options to a table with one example a row, in the light of what is already known."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.data.formats.header import NoHeaderError, fold
from bertsmith.data.formats.table import Listed, Table
from bertsmith.data.schema.columns import Columns, given_column, make_request, word_columns
from bertsmith.data.schema.layouts import open_laid_out, with_layout
from bertsmith.data.schema.reshaping import FLAGGED, by_sentence, has_a_word_a_row, with_flags_joined
from bertsmith.errors import InputError
from bertsmith.options import DataOptions, LayoutName, TaskName, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schema:
    """What a model, or the training file, has settled before a file is read."""

    columns: Columns | None = None
    task: TaskName | None = None
    classes: Sequence[str] = ()  # without a task, only a hint that labels like these are single classes
    layout: LayoutName | None = None
    separator: str | None = None


@contextmanager
def opened(
    path: str | Path, options: DataOptions, known: Schema, *, labelled: bool
) -> Iterator[tuple[Table, DataOptions, Schema]]:
    """With the options and the knowledge that hold for this table."""
    with ExitStack() as stack:
        try:
            found = stack.enter_context(_opened(path, with_layout(options), known, labelled))
        except NoHeaderError:
            if not known.layout or options.layout or options.text or options.label is not None:
                raise
            log.info(f"{path} has no header, and is read with --layout {known.layout}, as in training.")
            found = stack.enter_context(
                _opened(path, with_layout(replace(options, layout=known.layout)), known, labelled)
            )
        yield found


@contextmanager
def _opened(
    path: str | Path, options: DataOptions, known: Schema, labelled: bool
) -> Iterator[tuple[Table, DataOptions, Schema]]:
    labels = [] if options.label is None else listed(options.label)
    wanted = options.task or ("multilabel" if len(labels) > 1 else None)
    if known.task and wanted not in (None, known.task):
        raise InputError(f"The options are for {wanted}, but the model was trained for {known.task}. Leave them out.")
    if len(labels) > 1 and wanted != "multilabel":
        raise InputError(f"--label is given {len(labels)} times, and {wanted} takes one column. Give it once.")
    task = known.task or wanted
    options = replace(options, label=labels[0] if labels else None, separator=options.separator or known.separator)
    request = make_request(path, options, known.columns, task, labelled=labelled)
    with open_laid_out(request) as table:
        in_lists = any(isinstance(cell, Listed) for _, cells in table.sample[:1] for cell in cells)
        if task in (None, "tagging") and has_a_word_a_row(table.names) and not in_lists:
            table = by_sentence(table, request)
        if not labels and known.task == "multilabel" and set(map(fold, known.classes)) <= set(map(fold, table.names)):
            labels = list(known.classes)
        if len(labels) > 1 and labelled:
            table = with_flags_joined(table, [given_column(table, label, "--label") for label in labels])
            options = replace(options, label=FLAGGED)
        yield table, options, replace(known, task=task, columns=word_columns(table, known.columns, task))
