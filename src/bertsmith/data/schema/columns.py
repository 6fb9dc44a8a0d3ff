"""Which columns of a table hold the text and the label."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from bertsmith.data.formats.header import NUMBER, fold, shown
from bertsmith.data.formats.table import Listed, Request, Table, Unusable
from bertsmith.data.schema.label_cells import listed_strings
from bertsmith.errors import InputError
from bertsmith.options import DataOptions, TaskName, listed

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
    """Names as in the header, or positions ("1", "2") where there is none."""

    text: tuple[str, ...]  # one, or two for a pair
    label: str | None


def make_request(
    path: str | Path, options: DataOptions, known: Columns | None, task: TaskName | None, *, labelled: bool
) -> Request:
    given = listed(options.text)
    if len(given) > 2:
        raise InputError(f"--text is given {len(given)} times. Give it once, or twice for a pair.")
    if len(given) == 2 and task == "tagging":
        raise InputError("--text is given twice, but tagging takes no pairs. Give it once.")
    known = known or Columns((), None)
    words, tags = WORDS if task == "tagging" else (), TAGS if task in (None, "tagging") else ()
    return Request(
        path,
        options,
        text_names=_names(chain(given, known.text, words, *PAIRS, *TEXTS)),
        label_names=_names(chain(listed(options.label or ()), [known.label], tags, *LABELS)),
        pair=len(known.text or given) == 2,
        tagging=task and task == "tagging",
        labelled=labelled,
        trained_names=_names(known.text),
    )


def word_columns(table: Table, known: Columns | None, task: TaskName | None) -> Columns | None:
    """Where a table is one of words and tags, their columns; else those that are known."""
    if task not in (None, "tagging"):
        return known
    among = [index for index in range(len(table.names)) if task or holds_lists(table, index)]
    known_text, known_label = (known.text, [known.label or ""]) if known else ((), [])
    words = _by_name(table, among, [[name] for name in (*known_text, *WORDS)])
    tags = _by_name(table, among, [[name] for name in (*known_label, *TAGS) if name])
    if not words or not (tags or task or len(table.names) == 1):
        return known
    return named(table, words[:1], tags[0] if tags else None)


def holds_lists(table: Table, index: int) -> bool:
    cells = [cells[index] for _, cells in table.sample if cells[index].strip()]
    return any(isinstance(cell, Listed) for cell in cells) or (bool(cells) and all(map(listed_strings, cells)))


def text_columns(table: Table, options: DataOptions, known: Columns | None) -> list[int]:
    if table.plain:
        return list(range(len(table.names)))
    _check_layout(table, options, listed(options.text))
    found = [given_column(table, column, "--text") for column in listed(options.text)]
    if len(set(found)) < len(found):
        raise InputError(f"--text names the same column of {table.source} twice. A pair needs two columns.")
    if not found:
        label = None if options.label is None else given_column(table, str(options.label), "--label")
        found = _infer_text(table, known, [index for index in range(len(table.names)) if index != label])
    if known and len(found) != len(known.text):
        expected = "a pair of texts" if len(known.text) == 2 else "one text"
        raise InputError(
            f"{table.source} gives {shown(table.names[index] for index in found)} as text, but training used "
            f"{expected} ({shown(known.text)}). Give --text {'twice' if len(known.text) == 2 else 'once'}."
        )
    return found


def label_column(
    table: Table, options: DataOptions, known: Columns | None, text: Sequence[int], *, required: bool
) -> int | None:
    if options.layout and not required and not _by_name(table, range(len(table.names)), [[str(options.label)]]):
        return None  # as in GLUE's test files
    if table.plain and (required or options.label is not None):
        raise InputError(f"{table.source} has one text a line, and no labels. Give a table or a CoNLL file.")
    if options.label is not None:
        _check_layout(table, options, [str(options.label)])
        label = given_column(table, str(options.label), "--label")
        if label in text:
            raise InputError(f"--text and --label name the same column of {table.source}. Give each its own.")
        return label
    free = [index for index in range(len(table.names)) if index not in text]
    remembered = [known.label] if known and known.label else []
    found = _by_name(table, free, [remembered, *LABELS])
    if not found:
        found = [index for index in _candidates(table, free) if _repeats(_values(table, index))]
        # A file that may lack labels can have other columns all the same: guess only with nothing against it.
        if found and not required and (remembered or len(found) > 1):
            log.warning(f"{table.source} is read without labels. If it has them, name their column with --label.")
            return None
    if len(found) > 1 or (required and not found):
        raise _undecided(table, "label", found)
    return found[0] if found else None


def named(table: Table, text: Sequence[int], label: int | None) -> Columns:
    names = [name or str(position) for position, name in enumerate(table.names, 1)]
    return Columns(tuple(names[index] for index in text), None if label is None else names[label])


def _check_layout(table: Table, options: DataOptions, columns: Sequence[str]) -> None:
    """The user did not name these columns, and may not name others beside --layout."""
    if options.layout and (missing := [name for name in columns if fold(name) not in map(fold, table.names)]):
        raise InputError(
            f"{table.source} lacks {shown(missing)}, which --layout {options.layout} reads. Its columns are "
            f"{shown(table.names)}. Leave out --layout, and name them with --text and --label if they are not found."
        )


def _infer_text(table: Table, known: Columns | None, free: Sequence[int]) -> list[int]:
    for names in [known.text, *PAIRS] if known else PAIRS:
        matches = [_by_name(table, free, [[name]]) for name in names]
        if all(len(match) == 1 for match in matches):
            return [match[0] for match in matches]
    if found := _by_name(table, free, TEXTS):
        if len(found) > 1:
            raise _undecided(table, "text", found)
        others = [index for index in _candidates(table, free) if index not in found and not known]
        if unused := [index for index in others if _is_prose(values := _values(table, index)) and not _repeats(values)]:
            left_out = shown(table.names[index] for index in unused)
            log.warning(f"{table.source}: the text in {left_out} is not used. For a pair of texts, give --text twice.")
        return found
    width = len(known.text) if known else 1
    labels = _by_name(table, free, [[known.label] if known and known.label else [], *LABELS])
    found = _candidates(table, [index for index in free if index not in labels])
    if len(found) > width:
        found = [index for index in found if _is_prose(_values(table, index))]
    if len(found) != width:
        raise _undecided(table, "text", found)
    return found


def given_column(table: Table, column: str, option: str) -> int:
    found = _by_name(table, range(len(table.names)), [[column]])
    if len(found) > 1:
        raise InputError(f"{table.source} has {len(found)} columns named {column!r}. Give {option} a position from 1.")
    if found:
        return found[0]
    if re.fullmatch(r"\d{1,9}", column) and 1 <= int(column) <= len(table.names):
        return int(column) - 1
    raise InputError(
        f"{table.source} has no column {column!r}. Give {option} one of {shown(table.names)}, or a position from 1."
    )


def _by_name(table: Table, among: Sequence[int], tiers: Iterable[Sequence[str]]) -> list[int]:
    for tier in tiers:
        names = {fold(name) for name in tier}
        if found := [index for index in among if fold(table.names[index]) in names]:
            return found
    return []


def _candidates(table: Table, among: Sequence[int]) -> list[int]:
    """Columns that are neither identifiers nor empty."""
    kept = [index for index in among if not IDENTIFIER.fullmatch(fold(table.names[index]))]
    return [index for index in kept if _values(table, index) or not table.sample]


def _values(table: Table, index: int) -> list[str]:
    cells = (cells[index] for _, cells in table.sample)
    return [cell.strip() for cell in cells if cell.strip() and not isinstance(cell, Unusable)]


def _is_prose(values: Sequence[str]) -> bool:
    # Length counts too, for scripts that put no spaces between words.
    wordy = sum(value.count(" ") > 1 or (len(value) > 10 and not value.isascii()) for value in values)
    return 2 * wordy > len(values)


def _repeats(values: Sequence[str]) -> bool:
    """Whether these could be classes. A handful of rows need not show a class twice."""
    return len(set(values)) < len(values) or (len(values) < 10 and not _is_prose(values))


def _names(columns: Iterable[str | int | None]) -> frozenset[str]:
    """Without positions: a cell that holds a number says nothing for its row being the header."""
    names = (fold(str(column)) for column in columns if column is not None)
    return frozenset(name for name in names if name and not NUMBER.fullmatch(name))


def _undecided(table: Table, role: str, found: Sequence[int]) -> InputError:
    rivals = shown(table.names[index] for index in found)
    problem = f"several columns could hold the {role} ({rivals})" if len(found) > 1 else f"found no {role} column"
    pair = " (twice for a pair)" if role == "text" else ""
    return InputError(f"{table.source}: {problem}. Its columns are {shown(table.names)}. Choose with --{role}{pair}.")
