"""Recognize an annotation tool's export by its shape, and make it a table of texts and plain labels.

A tool is a `Tool` and an entry in `TOOLS`. Character spans are read from any table, whichever tool wrote it.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from bertsmith.data.annotations.alignment import Aligner, choose_splitter
from bertsmith.data.annotations.doccano import DOCCANO
from bertsmith.data.annotations.label_studio import LABEL_STUDIO_ANNOTATIONS, LABEL_STUDIO_TASKS
from bertsmith.data.annotations.offsets import Annotated, parse_spans, to_code_points
from bertsmith.data.annotations.prodigy import PRODIGY
from bertsmith.data.annotations.spacy import SPACY
from bertsmith.data.annotations.tool import Export, Fields
from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.json.records import Record, to_cell
from bertsmith.data.formats.table import SAMPLE_ROWS, Request, SourceLines, Table, UnusableCell, format_count
from bertsmith.data.schema.columns import LABELS, TAGS, WORDS, find_column
from bertsmith.data.schema.nested import cell_value
from bertsmith.data.segmentation import Segmentation
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.registry import LabelKind

log = logging.getLogger(__name__)

TOOLS = (LABEL_STUDIO_TASKS, LABEL_STUDIO_ANNOTATIONS, PRODIGY, SPACY, DOCCANO)
CLASS_NAMES = (*chain(*LABELS), "cats")
SPAN_NAMES = ("label", "labels", "entities", "spans", "ents")
MIN_SPANS_TO_REFUSE = 10


@dataclass(frozen=True)
class Reading:
    """The columns and the kind of label to read. What is empty is left to be inferred."""

    text: tuple[str, ...]
    label: str | None
    kind: LabelKind | None


@dataclass(frozen=True)
class Expected:
    """What the options, a model or the training file say of the labels."""

    kind: LabelKind | None
    label: str | None  # the column in training
    segmentation: Segmentation | None
    by_character: bool


def read_export(table: Table, request: Request, expected: Expected) -> tuple[Table, Reading] | None:
    """Rewrite a tool's export, or a table with character spans. Return None for any other table."""
    options = request.options
    text = tuple(_column_name(table, column, "--text") for column in as_list(options.text))
    label = None if options.label is None else _column_name(table, str(options.label), "--label")
    sample = [fields for _, fields in _records(table, table.sample, request)]
    tool = next((tool for tool in TOOLS if sample and tool.recognizes(sample)), None)
    if tool and label != "answer":  # which asks for Prodigy's answers themselves
        export = tool.read(_records(table, table.rows, request))
        sample, records = [fields for _, fields in export.records], iter(export.records)
    else:
        tool, export, records = None, Export(), _records(table, table.rows, request)
    spans = _span_columns(sample)
    label = _choose_label(table.source, sample, export.labels, spans, label, expected)
    if label is not None and (label in spans or _has_no_spans(sample, label, expected)):
        text = (_span_text(table.source, sample, request, text),)
        export.records = _tag_words(table, records, text[0], label, export, expected)
        kind: LabelKind | None = LabelKind.TAGS
    elif tool:
        kind = expected.kind if label is None else _unify_classes(table, export, label, expected.kind)
    else:
        return None
    _report(table, export)
    return _tabulate(table, export), Reading(text, label, kind)


def _column_name(table: Table, column: str, option: str) -> str:
    """Return a column's folded name, also for a position, since the columns will move."""
    return _folded_names(table)[find_column(table, column, option)] if column.isdecimal() else fold(column)


def _folded_names(table: Table) -> list[str]:
    """Fold the columns' names. A name that an earlier column has, or none, gives way to the position."""
    first = {fold(name): at for at, name in reversed(list(enumerate(table.names)))}
    return [
        name if name and first[name] == at else f"column {at + 1}" for at, name in enumerate(map(fold, table.names))
    ]


def _records(table: Table, rows: Iterable[Row], request: Request) -> Iterator[Record]:
    names = _folded_names(table)
    texts = [name in request.text_names and name != "data" for name in names]  # a text may look like JSON
    for number, cells in rows:
        if count_filled(cells) and cells != table.names:
            values = (cell_value(cells, column, parse=not is_text) for column, is_text in enumerate(texts))
            yield number, dict(zip(names, values, strict=True))


def _keys(rows: Iterable[Fields]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _span_columns(rows: Sequence[Fields]) -> list[str]:
    """Return the columns with spans. Tokens may have offsets and a tag too."""
    spans: dict[str, None] = {}
    for row in rows:
        nested = (key for key, value in row.items() if key not in spans and not isinstance(value, str))
        spans |= dict.fromkeys(key for key in nested if key not in WORDS and parse_spans(row[key]))
    return list(spans)


def _has_no_spans(rows: Sequence[Fields], label: str, expected: Expected) -> bool:
    """Tell whether this is a tagger's file in which no text has an entity."""
    return expected.kind is LabelKind.TAGS and bool(rows) and all(row.get(label) == [] for row in rows)


def _choose_label(
    source: str, rows: Sequence[Fields], labels: list[str], spans: list[str], given: str | None, expected: Expected
) -> str | None:
    """Choose among the columns of annotations. Return None to leave the choice to the usual names."""
    if given is not None:
        return given
    keys = _keys(rows)
    if set(keys) & set(WORDS) and any(_is_word_list(rows[0].get(name)) for name in TAGS):
        return None
    classes = [key for key in labels if key not in spans]
    usual = [key for key in keys if key in CLASS_NAMES and key not in spans]
    has_classes = any(row.get(key) for key in (classes if labels else usual) for row in rows)
    tagging = expected.kind is LabelKind.TAGS
    if expected.kind is None and spans:
        tagging = not has_classes or any(key in LABELS[0] for key in spans)
        if has_classes:
            other = "classes, add --task classification" if tagging else "spans, add --task tagging"
            log.info(f"{source} has both classes and spans. For the {other} or --label.")
    empty = [key for key in keys if key in SPAN_NAMES and _has_no_spans(rows, key, expected)]
    candidates = (spans or empty) if tagging else classes
    for tier in [fold(expected.label or "")], LABELS[0]:
        candidates = [key for key in candidates if key in tier] or candidates
    if len(candidates) > 1:
        raise InputError(f"{source} has annotations in {quote_names(candidates)}. Choose one with --label.")
    return candidates[0] if candidates else None


def _is_word_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def _unify_classes(table: Table, export: Export, label: str, kind: LabelKind | None) -> LabelKind | None:
    """Make the classes of all records lists, or all single names if none has several. Return which."""
    rows = [fields for _, fields in export.records]
    if kind is LabelKind.TAGS or not any(isinstance(row.get(label), list) for row in rows):
        return kind
    for number, row in export.records:
        value = row.get(label) or []
        if isinstance(value, str) and value.lstrip().startswith('{"'):
            raise InputError(f"{table.source}, {table.unit} {number}: {label!r} holds invalid JSON. Export it again.")
        row[label] = value if isinstance(value, list) else [value]
    several = export.multilabel or any(len(row[label]) > 1 for row in rows)
    kind = kind or (LabelKind.CLASSES if several else LabelKind.CLASS)
    for row in rows if kind is not LabelKind.CLASSES else ():
        row[label] = row[label] if len(row[label]) > 1 else next(iter(row[label]), "")
    return kind


def _span_text(source: str, rows: Sequence[Fields], request: Request, given: Sequence[str]) -> str:
    """Return the column that the offsets count in: --text, or the longest of those with a usual name, or of all."""
    if len(given) > 1:
        raise InputError(f"--text is given twice, but the spans of {source} lie in one text. Give it once.")
    keys = _keys(rows)
    sizes = {key: sum(len(value) for row in rows if isinstance(value := row.get(key), str)) for key in keys}
    texts = [key for key in keys if sizes[key]]
    for tier in given, request.trained_names, ["text"], request.text_names, texts:
        if matches := [key for key in texts if key in tier]:
            return max(matches, key=sizes.__getitem__)
        if given:
            break
    raise InputError(
        f"{source} has character spans, and no text in {quote_names(given) or 'any column'}. "
        f"Its columns are {quote_names(keys)}. Give --text the one that the offsets count in."
    )


def _tag_words(
    table: Table, records: Iterable[Record], text: str, label: str, export: Export, expected: Expected
) -> list[Record]:
    """Return records with each text's words and their tags, and report the spans that did not fit the words."""
    given, in_utf16 = to_code_points([_annotated(table, record, text, label) for record in records])
    rows = []
    for row in given:
        if all(0 <= span.start <= span.end <= len(row.text) for span in row.spans):
            rows.append(row)
        else:
            export.leave_out(row.number, "a span lies outside the text")
    aligner = Aligner(choose_splitter(rows, expected.segmentation, by_character=expected.by_character))
    tagged = [(row.number, dict(zip((text, label), aligner.tag(row), strict=True))) for row in rows]
    total, source = sum(len(row.spans) for row in rows), table.source
    if len(aligner.widened) > max(MIN_SPANS_TO_REFUSE, total / 2):
        raise InputError(
            f"{source}: {len(aligner.widened):,} of {total:,} spans start or end inside a word of {text!r} "
            f"({_places(table, aligner.widened)}). Offsets must count characters from 0, and a span ends before its "
            "end. In a script without spaces, put spaces between the words."
        )
    if in_utf16:
        log.info(f"{source}: offsets count UTF-16 units, as in a browser ({_places(table, in_utf16)}).")
    for numbers, change in (
        (aligner.widened, "widened {} that cut a word to whole words"),
        (aligner.overlapping, "left out {} that overlap a longer or earlier one"),
        (aligner.blank, "left out {} that cover no word"),
    ):
        if numbers:
            count = f"{len(numbers):,} of {format_count(total, 'span')}"
            log.warning(f"{source}: {change.format(count)} ({_places(table, numbers)}).")
    return tagged


def _annotated(table: Table, record: Record, text: str, label: str) -> Annotated:
    number, fields = record
    where, written = f"{table.source}, {table.unit} {number}", fields.get(text) or ""
    if not isinstance(written, str) or isinstance(to_cell(written), UnusableCell):
        held = cell if isinstance(cell := to_cell(written), UnusableCell) else "a list"
        raise InputError(f"{where}: {text!r} holds {held}. Make it one plain string.")
    if (spans := parse_spans(fields.get(label))) is None:
        raise InputError(f'{where}: {label!r} holds something other than spans. Write them as in [[0, 5, "PER"]].')
    return Annotated(number, written, spans)


def _places(table: Table, numbers: Iterable[int]) -> str:
    distinct = sorted(set(numbers))
    return SourceLines(table.unit, distinct).of(*range(len(distinct)))


def _report(table: Table, export: Export) -> None:
    reasons = [
        f"{format_count(len(numbers), 'row')} without a label: {reason} ({_places(table, numbers)})"
        for reason, numbers in export.unlabelled.items()
    ]
    if not export.records:
        raise InputError(f"{table.source} has only {'; '.join(reasons) or 'empty rows'}. Annotate some.")
    for reason in reasons:
        log.warning(f"{table.source}: left out {reason}.")
    if export.disputed:
        log.warning(
            f"{table.source}: annotations disagree on {format_count(len(export.disputed), 'text')} "
            f"({_places(table, export.disputed)}). The commonest is used, or on a tie the latest."
        )


def _tabulate(table: Table, export: Export) -> Table:
    names = _keys(fields for _, fields in export.records)

    def to_row(record: Record) -> Row:
        return record[0], [to_cell(record[1].get(name)) for name in names]

    spellings = dict(zip(_folded_names(table), table.names, strict=True))
    return replace(
        table,
        names=[spellings.get(name) or name for name in names],
        sample=list(map(to_row, export.records[:SAMPLE_ROWS])),
        rows=map(to_row, export.records),
        schema=None,
        left_out=sum(map(len, export.unlabelled.values())),
    )
