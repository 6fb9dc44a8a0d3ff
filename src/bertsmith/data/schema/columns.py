"""Find the columns of a table that hold the text and the label."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.table import ListCell, Request, Table, UnusableCell
from bertsmith.data.schema.label_cells import parse_quoted_list
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.registry import LabelKind, TaskName, label_kind

log = logging.getLogger(__name__)

PAIRS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("#1 string", "#2 string"),
)
# Tiers of usual names. The first tier with a match decides; two matches in it are ambiguous.
TEXTS = (
    ("text",),
    ("sentence", "utterance", "message", "review", "comment", "content", "body", "tweet", "query", "question"),
    ("note_text",),
)
LABELS = (
    ("label", "labels", "gold_label"),
    ("category", "intent", "class", "target", "sentiment", "topic", "is_duplicate", "quality"),
    ("score", "rating", "stars"),
)
WORDS = ("tokens", "words", "token", "word")
TAGS = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label")
IDENTIFIER = re.compile(r"|unnamed: \d+|index|idx|(.*[ _]|[qu]|[ug]u)?id\d?")


@dataclass(frozen=True)
class Columns:
    """The text and label columns: names as in the header, or positions ("1", "2") where there is none."""

    text: tuple[str, ...]  # one, or two for a pair
    label: str | None


def make_request(
    path: str | Path, options: DataOptions, known: Columns | None, task: TaskName | None, *, labelled: bool
) -> Request:
    """Tell a reader which column names to expect, given the options and what a model was trained on."""
    given = as_list(options.text)
    if len(given) > 2:
        raise InputError(f"--text is given {len(given)} times. Give it once, or twice for a pair.")
    tagging = None if task is None else label_kind(task) is LabelKind.TAGS
    if len(given) == 2 and tagging:
        raise InputError(f"--text is given twice, but {task} takes no pairs. Give it once.")
    known = known or Columns((), None)
    words, tags = WORDS if tagging else (), () if tagging is False else TAGS
    return Request(
        path,
        options,
        text_names=_header_names(chain(given, known.text, words, *PAIRS, *TEXTS)),
        label_names=_header_names(chain(as_list(options.label or ()), [known.label], tags, *LABELS)),
        pair=len(known.text or given) == 2,
        tagging=tagging,
        labelled=labelled,
        trained_names=_header_names(known.text),
    )


def word_columns(table: Table, known: Columns | None, task: TaskName | None) -> Columns | None:
    """Return the word and tag columns if the table has such, and otherwise `known`."""
    if label_kind(task) not in (None, LabelKind.TAGS):
        return known
    among = [index for index in range(len(table.names)) if task or holds_lists(table, index)]
    known_text, known_label = (known.text, [known.label or ""]) if known else ((), [])
    words = _find_by_name(table, among, [[name] for name in (*known_text, *WORDS)])
    tags = _find_by_name(table, among, [[name] for name in (*known_label, *TAGS) if name])
    if not words or not (tags or task or len(table.names) == 1):
        return known
    return named(table, words[:1], tags[0] if tags else None)


def holds_lists(table: Table, index: int) -> bool:
    """Tell whether a column's first cells are lists, real or written as text."""
    cells = [cells[index] for _, cells in table.sample if cells[index].strip()]
    return any(isinstance(cell, ListCell) for cell in cells) or (bool(cells) and all(map(parse_quoted_list, cells)))


def text_columns(table: Table, options: DataOptions, known: Columns | None) -> list[int]:
    """Return the index of the text column, or the two of a pair: from --text, or else inferred."""
    if table.plain:
        return list(range(len(table.names)))
    _check_layout(table, options, as_list(options.text))
    indices = [find_column(table, column, "--text") for column in as_list(options.text)]
    if len(set(indices)) < len(indices):
        raise InputError(f"--text names the same column of {table.source} twice. A pair needs two columns.")
    if not indices:
        label = None if options.label is None else find_column(table, str(options.label), "--label")
        indices = _infer_text(table, known, [index for index in range(len(table.names)) if index != label])
    if known and len(indices) != len(known.text):
        expected = "a pair of texts" if len(known.text) == 2 else "one text"
        raise InputError(
            f"{table.source} gives {quote_names(table.names[index] for index in indices)} as text, but training used "
            f"{expected} ({quote_names(known.text)}). Give --text {'twice' if len(known.text) == 2 else 'once'}."
        )
    return indices


def label_column(
    table: Table, options: DataOptions, known: Columns | None, text: Sequence[int], *, required: bool
) -> int | None:
    """Return the index of the label column: from --label, by its name, or as the only one whose values repeat."""
    if options.layout and not required and not _find_by_name(table, range(len(table.names)), [[str(options.label)]]):
        return None  # as in GLUE's test files
    if table.plain and (required or options.label is not None):
        raise InputError(f"{table.source} has one text a line, and no labels. Give a table or a CoNLL file.")
    if options.label is not None:
        _check_layout(table, options, [str(options.label)])
        label = find_column(table, str(options.label), "--label")
        if label in text:
            raise InputError(f"--text and --label name the same column of {table.source}. Give each its own.")
        return label
    free = [index for index in range(len(table.names)) if index not in text]
    trained = [known.label] if known and known.label else []
    indices = _find_by_name(table, free, [trained, *LABELS])
    if not indices:
        indices = [index for index in _candidates(table, free) if _could_be_classes(_sample_values(table, index))]
        # A file that may lack labels can have other columns all the same: guess only with nothing against it.
        if indices and not required and (trained or len(indices) > 1):
            log.warning(f"{table.source} is read without labels. If it has them, name their column with --label.")
            return None
    if len(indices) > 1 or (required and not indices):
        raise _undecided_error(table, "label", indices)
    return indices[0] if indices else None


def named(table: Table, text: Sequence[int], label: int | None) -> Columns:
    """Return the names of the columns at these indices."""
    names = [name or str(position) for position, name in enumerate(table.names, 1)]
    return Columns(tuple(names[index] for index in text), None if label is None else names[label])


def _check_layout(table: Table, options: DataOptions, columns: Sequence[str]) -> None:
    """Refuse a table that lacks a layout's columns. The usual advice, to give --text, does not apply here."""
    if options.layout and (missing := [name for name in columns if fold(name) not in map(fold, table.names)]):
        raise InputError(
            f"{table.source} lacks {quote_names(missing)}, which --layout {options.layout} reads. Its columns are "
            f"{quote_names(table.names)}. Leave out --layout, and name them with --text and --label "
            "if they are not found."
        )


def _infer_text(table: Table, known: Columns | None, free: Sequence[int]) -> list[int]:
    """Infer the text columns among `free`: by the names from training, by usual names, or by their contents."""
    for names in [known.text, *PAIRS] if known else PAIRS:
        matches = [_find_by_name(table, free, [[name]]) for name in names]
        if all(len(match) == 1 for match in matches):
            return [match[0] for match in matches]
    if indices := _find_by_name(table, free, TEXTS):
        if len(indices) > 1:
            raise _undecided_error(table, "text", indices)
        others = [index for index in _candidates(table, free) if index not in indices and not known]
        if unused := [
            index
            for index in others
            if _is_prose(values := _sample_values(table, index)) and not _could_be_classes(values)
        ]:
            left_out = quote_names(table.names[index] for index in unused)
            log.warning(f"{table.source}: the text in {left_out} is not used. For a pair of texts, give --text twice.")
        return indices
    width = len(known.text) if known else 1
    labels = _find_by_name(table, free, [[known.label] if known and known.label else [], *LABELS])
    indices = _candidates(table, [index for index in free if index not in labels])
    if len(indices) > width:
        indices = [index for index in indices if _is_prose(_sample_values(table, index))]
    if len(indices) != width:
        raise _undecided_error(table, "text", indices)
    return indices


def find_column(table: Table, column: str, option: str) -> int:
    """Return the index of the column that an option gives by name or by position."""
    indices = _find_by_name(table, range(len(table.names)), [[column]])
    if len(indices) > 1:
        raise InputError(
            f"{table.source} has {len(indices)} columns named {column!r}. Give {option} a position from 1."
        )
    if indices:
        return indices[0]
    if re.fullmatch(r"\d{1,9}", column) and 1 <= int(column) <= len(table.names):
        return int(column) - 1
    names = quote_names(table.names)
    raise InputError(f"{table.source} has no column {column!r}. Give {option} one of {names}, or a position from 1.")


def _find_by_name(table: Table, among: Sequence[int], tiers: Iterable[Sequence[str]]) -> list[int]:
    """Return the columns that match the first tier of names with any match."""
    for tier in tiers:
        names = {fold(name) for name in tier}
        if indices := [index for index in among if fold(table.names[index]) in names]:
            return indices
    return []


def _candidates(table: Table, among: Sequence[int]) -> list[int]:
    """Return the columns that are neither identifiers nor empty."""
    kept = [index for index in among if not IDENTIFIER.fullmatch(fold(table.names[index]))]
    return [index for index in kept if _sample_values(table, index) or not table.sample]


def _sample_values(table: Table, index: int) -> list[str]:
    cells = (cells[index] for _, cells in table.sample)
    return [cell.strip() for cell in cells if cell.strip() and not isinstance(cell, UnusableCell)]


def _is_prose(values: Sequence[str]) -> bool:
    # Length counts too, for scripts that put no spaces between words.
    wordy = sum(value.count(" ") > 1 or (len(value) > 10 and not value.isascii()) for value in values)
    return 2 * wordy > len(values)


def _could_be_classes(values: Sequence[str]) -> bool:
    """Tell whether the values repeat, as classes do. A handful of rows need not show a class twice."""
    return len(set(values)) < len(values) or (len(values) < 10 and not _is_prose(values))


def _header_names(columns: Iterable[str | int | None]) -> frozenset[str]:
    """Fold column names and drop positions: a cell that holds a number is no evidence of a header."""
    names = (fold(str(column)) for column in columns if column is not None)
    return frozenset(name for name in names if name and not NUMBER.fullmatch(name))


def _undecided_error(table: Table, role: str, indices: Sequence[int]) -> InputError:
    candidates = quote_names(table.names[index] for index in indices)
    problem = f"several columns could hold the {role} ({candidates})" if len(indices) > 1 else f"found no {role} column"
    pair = " (twice for a pair)" if role == "text" else ""
    return InputError(
        f"{table.source}: {problem}. Its columns are {quote_names(table.names)}. Choose with --{role}{pair}."
    )
