"""--layout: where well-known data sets keep their texts and labels, and how they are scored."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from bertsmith.choices import LayoutName
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.readers import Reader, open_table
from bertsmith.data.formats.table import Request, Table, format_count
from bertsmith.data.formats.text_tables import read_headerless, read_trec
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.registry import DEFAULT_TASK, LabelKind, TaskName, task_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """The columns, task and metrics of one well-known data set."""

    text: tuple[str, ...]  # names in a header; without one, positions, of which "2+3" joins two
    label: str
    metrics: tuple[str, ...] = ("accuracy",)  # the first picks the best model
    task: TaskName = DEFAULT_TASK
    joiner: str = " "
    escaped: bool = False  # a backslash and n stand for a line break
    reader: Reader | None = None
    classes: tuple[str, ...] = ()  # what the ids mean, for a model that has these names

    @property
    def has_header(self) -> bool:
        return not self.label.isdecimal()


SENTENCES = ("sentence1", "sentence2")
LAYOUTS: dict[LayoutName, Layout] = {
    "cola": Layout(("4",), "2", ("mcc",), classes=("unacceptable", "acceptable")),
    "sst2": Layout(("sentence",), "label", classes=("negative", "positive")),
    "mrpc": Layout(("#1 String", "#2 String"), "Quality", ("accuracy", "f1"), classes=("not_equivalent", "equivalent")),
    "stsb": Layout(SENTENCES, "score", ("pearson", "spearman"), task_for(LabelKind.NUMBER)),
    "qqp": Layout(
        ("question1", "question2"), "is_duplicate", ("accuracy", "f1"), classes=("not_duplicate", "duplicate")
    ),
    "mnli": Layout(SENTENCES, "gold_label"),
    "qnli": Layout(("question", "sentence"), "label"),
    "rte": Layout(SENTENCES, "label"),
    "ag-news": Layout(("2+3",), "1", joiner=" - ", escaped=True),
    "ag-news-pair": Layout(("2", "3"), "1", escaped=True),
    "dbpedia": Layout(("2+3",), "1", escaped=True),
    "sogou": Layout(("2+3",), "1", escaped=True),
    "yelp": Layout(("2",), "1", escaped=True),
    "imdb": Layout(("2",), "1"),
    "yahoo": Layout(("2+3", "4"), "1", escaped=True),
    "trec": Layout(("text",), "label", reader=read_trec),
}


def expand_layout(options: DataOptions) -> DataOptions:
    """Expand --layout into the options that it stands for."""
    if options.layout is None:
        return options
    if options.text or options.label is not None:
        raise InputError(f"--layout {options.layout} sets the columns. Leave out either it, or --text and --label.")
    layout = LAYOUTS[options.layout]
    return DataOptions(
        text=layout.text,
        label=layout.label,
        classes=options.classes,
        no_header=not layout.has_header,
        encoding=options.encoding,
        task=options.task or layout.task,
        layout=options.layout,
        separator=options.separator,
    )


@contextmanager
def open_with_layout(request: Request) -> Iterator[Table]:
    """Open a table in which each of the layout's texts is one column, even if the file splits it over several."""
    layout = LAYOUTS[request.options.layout] if request.options.layout else None
    reader = None if layout is None else layout.reader if layout.has_header else read_headerless
    with open_table(request, reader) as table:
        yield _join_columns(table, layout, request) if layout and not layout.has_header else table


def _join_columns(table: Table, layout: Layout, request: Request) -> Table:
    """Reduce a table without a header to the layout's columns, joining such parts as title and body."""
    columns = [[int(position) - 1 for position in column.split("+")] for column in (*layout.text, layout.label)]
    names = list(map(fold, table.sample[0][1] if table.names[0] == "1" else table.names))
    if len(columns) == 2 and {"text", "label"} <= set(names):  # a copy that was saved from a data frame
        columns = [[names.index("text")], [names.index("label")]]
    elif len(table.names) != (width := max(map(max, columns)) + 1):
        raise InputError(
            f"{table.source} has {format_count(len(table.names), 'column')}, and --layout {request.options.layout} "
            f"has {width}. Leave out --layout, and name the columns with --text and --label if they are not found."
        )

    def cell(cells: Sequence[str], parts: Sequence[int]) -> str:
        text = layout.joiner.join(filter(None, (cells[part].strip() for part in parts)))
        return text.replace("\\n", "\n") if layout.escaped else text

    def row(given: Row) -> Row:
        return given[0], [cell(given[1], parts) for parts in columns]

    skipped = _has_header(table, columns[-1][0], request)
    sample, rows = (map(row, islice(each, skipped, None)) for each in (table.sample, table.rows))
    classes = {layout.label: table.classes.get(table.names[columns[-1][0]], ())}
    names = [*layout.text, layout.label]
    return replace(table, names=names, sample=list(sample), rows=rows, classes=classes, schema=None)


def _has_header(table: Table, label: int, request: Request) -> bool:
    """Tell whether the first row is a header, which copies of these data sets often add."""
    first, *others = (cells[label].strip() for _, cells in table.sample)
    word_above_numbers = others and not NUMBER.fullmatch(first) and all(map(NUMBER.fullmatch, others))
    if word_above_numbers or fold(first) in request.label_names:
        number, cells = table.sample[0]
        log.warning(f"{table.source}: left out {table.unit} {number} as a header ({quote_names(cells)}).")
        return True
    return False
