"""Find the columns of a table that hold the text and the label."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from bertsmith.data.formats.header import NUMBER, are_classes, fold, is_prose, quote_names
from bertsmith.data.formats.table import ListCell, Request, Table, UnusableCell
from bertsmith.data.schema.label_cells import BOOLEANS, class_name, parse_quoted_list
from bertsmith.data.schema.spellings import label_key
from bertsmith.data.schema.text_cells import TextColumns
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
# These are a pair only beside a label or a score. Beside a category, or alone, the first is the text.
JUDGED_PAIRS = (("question", "answer"), ("query", "passage"), ("query", "document"))
MOST_GRADES = 5  # of how well such a pair fits; more classes are topics
# The fields of one document, in the order in which they are joined. A name may start with the kind of document.
TITLES = ("subject", "subjectline", "title", "headline", "summary", "shortdescription")
BODIES = ("description", "abstract", "body", "bodytext", "selftext", "details", "text", "content", "message", "review")
DOCUMENT = re.compile(r"(?:ticket|issue|bug|case|incident|e?mail|message|post|article|news|review|question)(?=.)")
NO_TITLE = re.compile(r"[.?!。\uff1f]$|\d:\d\d")  # but a sentence, or a time
# Tiers of usual names. The first tier with a match decides; two matches in it are ambiguous.
TEXTS = (
    ("text",),
    ("sentence", "utterance", "message", "review", "comment", "content", "body", "tweet", "query", "question"),
    ("note_text", "comment_text"),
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

    text: tuple[str, ...]  # one, or two for a pair; "subject+body" joins two columns into one text
    label: str | None

    @property
    def fields(self) -> list[str]:
        """The names of the text columns, with those that are joined listed singly."""
        return [field for name in self.text for field in name.split("+")]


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
    trained = [*known.text, *known.fields]
    return Request(
        path,
        options,
        text_names=_header_names(
            chain(given, *(str(name).split("+") for name in given), trained, words, *PAIRS, *TEXTS)
        ),
        label_names=_header_names(chain(as_list(options.label or ()), [known.label], tags, *LABELS)),
        pair=len(known.text or given) == 2,
        tagging=tagging,
        labelled=labelled,
        trained_names=_header_names(trained),
        trained_headerless=known.label is not None and all(map(str.isdecimal, [*known.fields, known.label])),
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
    return named(table, [words[:1]], tags[0] if tags else None)


def holds_lists(table: Table, index: int) -> bool:
    """Tell whether a column's first cells are lists, real or written as text."""
    cells = [cells[index] for _, cells in table.sample if cells[index].strip()]
    return any(isinstance(cell, ListCell) for cell in cells) or (bool(cells) and all(map(parse_quoted_list, cells)))


def text_columns(
    table: Table, options: DataOptions, known: Columns | None, task: TaskName | None = None
) -> TextColumns:
    """Return the columns of the text, or of each of a pair: from --text, or else inferred."""
    if table.plain:
        return [[index] for index in range(len(table.names))]
    _check_layout(table, options, as_list(options.text))
    text: TextColumns = [_find_fields(table, column) for column in as_list(options.text)]
    if len(set(chain(*text))) < sum(map(len, text)):
        raise InputError(f"--text names the same column of {table.source} twice. A pair needs two columns.")
    if not text:
        label = None if options.label is None else find_column(table, str(options.label), "--label")
        flags = _flag_columns(table, range(len(table.names)))
        free = [index for index in range(len(table.names)) if index != label and (index not in flags or len(flags) < 2)]
        join = label_kind(task) is not LabelKind.TAGS  # an entity's offsets count within one cell
        text = _infer_text(table, known, free, [label] if label is not None else flags * (len(flags) > 1), join=join)
    if known and len(text) != len(known.text):
        expected = "a pair of texts" if len(known.text) == 2 else "one text"
        raise InputError(
            f"{table.source} gives {quote_names(named(table, text, None).text)} as text, but training used "
            f"{expected} ({quote_names(known.text)}). Give --text {'twice' if len(known.text) == 2 else 'once'}."
        )
    return text


def is_document(columns: Columns) -> bool:
    """Tell whether a pair has a field of a document, such as a subject, so that one of its texts may be empty."""
    return any(_field_name(name) in (*TITLES, "description", "body") for name in columns.fields)


def multi_hot_columns(table: Table, known: Columns | None, text: Sequence[int]) -> list[int]:
    """Return the 0/1 columns if the table has one for each label, and no label column to prefer."""
    free = _candidates(table, [index for index in range(len(table.names)) if index not in text])
    flags = _flag_columns(table, free)
    by_name = _find_by_name(table, range(len(table.names)), [[known.label or ""] if known else [], *LABELS])
    # A label among the others may be called "quality".
    by_name = [
        index
        for index in by_name
        if table.names[index] and (index not in flags or fold(table.names[index]) != "quality")
    ]
    others = [index for index in free if index not in flags and are_classes(_sample_values(table, index))]
    if by_name or len(flags) < 2 or len(flags) <= 2 * len(others):
        return []
    if any(class_name(cell).lower() in ("0", "false") for index in flags for cell in _sample_values(table, index)):
        return flags
    # Where only the ones are written, a rare label's column starts out empty.
    empty = [index for index in range(flags[0], len(table.names)) if not _sample_values(table, index)]
    return sorted(flags + [index for index in empty if not IDENTIFIER.fullmatch(fold(table.names[index]))])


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
        if table.headerless and len(indices) > 1:  # a few rows' numbers could pass for classes
            indices = [index for index in indices if are_classes(_sample_values(table, index))] or indices
            indices = [index for index in _flag_columns(table, indices) if _has_remarks(table, index)] or indices
        elif table.headerless and not indices:  # scores need not repeat
            indices = [index for index in _candidates(table, free) if _are_decimals(_sample_values(table, index))]
        # A file that may lack labels can have other columns all the same: guess only with nothing against it.
        if indices and not required and (trained or len(indices) > 1):
            log.warning(f"{table.source} is read without labels. If it has them, name their column with --label.")
            return None
    if len(indices) > 1 or (required and not indices):
        raise _undecided_error(table, "label", indices)
    return indices[0] if indices else None


def named(table: Table, text: TextColumns, label: int | None) -> Columns:
    """Return the names of the columns at these indices."""
    names = [name or str(position) for position, name in enumerate(table.names, 1)]
    texts = tuple("+".join(names[index] for index in fields) for fields in text)
    return Columns(texts, None if label is None else names[label])


def _check_layout(table: Table, options: DataOptions, columns: Sequence[str]) -> None:
    """Refuse a table that lacks a layout's columns. The usual advice, to give --text, does not apply here."""
    if options.layout and (missing := [name for name in columns if fold(name) not in map(fold, table.names)]):
        raise InputError(
            f"{table.source} lacks {quote_names(missing)}, which --layout {options.layout} reads. Its columns are "
            f"{quote_names(table.names)}. Leave out --layout, and name them with --text and --label "
            "if they are not found."
        )


def _infer_text(
    table: Table, known: Columns | None, free: Sequence[int], given: Sequence[int], *, join: bool
) -> TextColumns:
    """Infer the text columns among `free`: by the names from training, by usual names, or by their contents.

    `given` are the label columns that are already known.
    """
    for names in [known.text, *PAIRS] if known else PAIRS:
        if text := _match_names(table, free, names):
            return text
    labels = _find_by_name(table, free, [[known.label] if known and known.label else [], *LABELS])
    free = [index for index in free if index not in labels or (table.headerless and _is_text(table, index))]
    width = len(known.text) if known else 1
    for names in JUDGED_PAIRS:
        if not (text := _match_names(table, free, names)) or not is_prose(_sample_values(table, text[1][0])):
            continue
        if width == 2 or (not known and any(_grades(table, index, text[1][0]) for index in labels)):
            return text
    has_label = bool(given or labels)
    fields = _document_fields(table, free, given or labels) if join and width == 1 else []
    if len(fields) < 2 and len(fields := _find_by_name(table, free, TEXTS)) > 1:
        raise _undecided_error(table, "text", fields)
    if not fields and known and width == 1 and len(known.fields) > 1:
        fields = _find_by_name(table, free, [known.fields])
    if not fields and table.headerless and join and width == 1:
        fields = _unnamed_title_and_body(table, free)
    text = [fields] if fields else [[index] for index in _find_by_contents(table, free, width)]
    used = list(chain(*text))
    if known and len(known.fields) > max(width, len(used)) and _find_by_name(table, used, [known.fields]):
        log.warning(f"{table.source} has only a part of the text that training used ({quote_names(known.text)}).")
    others = [] if known else [index for index in _candidates(table, free) if index not in used]
    if unused := [table.names[index] for index in others if _is_other_text(table, index, has_label=has_label)]:
        log.warning(
            f"{table.source}: the text in {quote_names(unused)} is not used. "
            "To join columns, give --text as in subject+body; for a pair of texts, give it twice."
        )
    return text


def _grades(table: Table, label: int, answer: int) -> bool:
    """Tell whether a label says how well an answer fits, and is not the topic that the answer was written for."""
    name, values = fold(table.names[label]), _sample_values(table, label)
    graded = name == "score" or (name in LABELS[0] and (len(set(values)) <= MOST_GRADES or _are_decimals(values)))
    return graded and not _is_same_for_each_class(table, answer, label)


def _is_same_for_each_class(table: Table, index: int, label: int) -> bool:
    """Tell whether a column has one value for all rows of a class, as the class's name or description has."""
    rows = [(cells[label], cells[index]) for _, cells in table.sample if cells[label].strip() and cells[index].strip()]
    return len(dict(rows)) == len(set(rows)) < 0.9 * len(rows) - 1


def _has_remarks(table: Table, flag: int) -> bool:
    """Tell whether the column after one of 0 and 1 is filled just where that is 0, as with CoLA's asterisks."""
    rows = [cells[flag : flag + 2] for _, cells in table.sample]
    agree = [(cells[0].strip() == "0") == bool("".join(cells[1:]).strip()) for cells in rows]
    return sum(agree) > 0.9 * len(rows) and len({cells[0] for cells in rows}) > 1


def _is_other_text(table: Table, index: int, *, has_label: bool) -> bool:
    """Tell whether a column that is not read as text may be wanted: it is prose, or a field that is not the label."""
    values = _sample_values(table, index)
    is_field = has_label and _field_name(table.names[index]) in (*TITLES, *BODIES)
    return is_field or (is_prose(values) and not _could_be_classes(values))


def _match_names(table: Table, among: Sequence[int], names: Sequence[str]) -> TextColumns:
    """Return the columns of these texts, or nothing unless the table has each exactly once."""
    text = []
    for name in names:
        matches = [_find_by_name(table, among, [[name]])]
        if not matches[0]:
            matches = [_find_by_name(table, among, [[field]]) for field in name.split("+")]
        if any(len(match) != 1 for match in matches):
            return []
        text.append([match[0] for match in matches])
    # Two files without a header may well order their columns differently.
    if table.headerless and not any(_is_text(table, index) for index in text[0]):
        return [] if any(_is_text(table, index) for index in among) else text
    return text


def _find_fields(table: Table, column: str) -> list[int]:
    """Return the column that --text names, or the several that it joins with a plus."""
    whole = _find_by_name(table, range(len(table.names)), [[column]]) or not all(column.split("+"))
    return [find_column(table, field, "--text") for field in ([column] if whole else column.split("+"))]


def _field_name(name: str) -> str:
    """Reduce a name such as "Ticket Subject" or reviewText to its field."""
    bare = re.sub(r"[-_ ]", "", fold(name))
    return bare[kind.end() :] if (kind := DOCUMENT.match(bare)) else bare


def _document_fields(table: Table, free: Sequence[int], labels: Sequence[int]) -> list[int]:
    """Return the columns that are the fields of one document, titles first. Repeated names give none."""
    order = (*TITLES, *BODIES)
    names = {index: _field_name(table.names[index]) for index in free}
    fields = sorted((index for index in names if names[index] in order), key=lambda index: order.index(names[index]))
    if len({fold(table.names[index]) for index in fields}) < len(fields):
        return []
    if bodies := [index for index in fields if names[index] in BODIES]:
        # Beside "text", "content" or "message" is more likely another form of it than another part.
        main = _find_by_name(table, bodies, TEXTS[:1])
        fields = [index for index in fields if not main or index in main or names[index] in (*TITLES, "description")]
    else:
        fields += others if len(others := _find_by_name(table, free, TEXTS)) == 1 else []
    values = {index: _sample_values(table, index) for index in fields}
    fields = [index for index in fields if not values[index] or not all(map(NUMBER.fullmatch, values[index]))]
    # A subject may be the label, or a topic beside a title. A description may be that of the label.
    labels = labels or [
        at for at in _candidates(table, free) if at not in fields and are_classes(_sample_values(table, at))
    ]
    titles = sum(names[index] in TITLES for index in fields)

    def is_class(index: int) -> bool:
        doubtful = titles > 1 if names[index] in TITLES else names[index] == "description" and len(bodies) > 1
        return are_classes(values[index]) and (doubtful or (not labels and names[index] in TITLES))

    fields = [index for index in fields if not (is_class(index) or holds_lists(table, index))]
    return [at for at in fields if not any(_is_same_for_each_class(table, at, label) for label in labels)] or fields


def _unnamed_title_and_body(table: Table, free: Sequence[int]) -> list[int]:
    """Return the two columns of prose if the first holds titles: far shorter, all different, and no sentences."""
    prose = {at: values for at in _candidates(table, free) if is_prose(values := _sample_values(table, at))}
    if len(prose) != 2:
        return []
    titles, bodies = prose.values()
    bare = {title for title in titles if not NO_TITLE.search(title)}
    return list(prose) if len(bare) > 0.8 * len(titles) and 3 * len("".join(titles)) < len("".join(bodies)) else []


def _find_by_contents(table: Table, free: Sequence[int], width: int) -> list[int]:
    """Return the `width` columns that hold text, by narrowing the candidates until that many are left."""
    indices = _candidates(table, free)
    prose = [index for index in indices if is_prose(_sample_values(table, index))]
    varied = [
        index for index in prose or indices if _is_text(table, index) and not are_classes(_sample_values(table, index))
    ]
    for choice in (indices, prose, varied):
        if len(choice) == width:
            return choice
    raise _undecided_error(table, "text", prose)


def _flag_columns(table: Table, among: Iterable[int]) -> list[int]:
    """Return the columns of 0, 1, true and false. A stray value is reported when it is read, and loses no label."""

    def are_flags(cells: Sequence[str]) -> bool:
        flags = sum(count for cell, count in Counter(cells).items() if class_name(cell).lower() in BOOLEANS)
        return flags > 0.9 * len(cells)

    return [index for index in among if are_flags(_sample_values(table, index))]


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


def _is_text(table: Table, index: int) -> bool:
    """Tell whether a column holds prose, or short texts that are neither numbers nor classes."""
    values = _sample_values(table, index)
    return is_prose(values) or not (are_classes(values) or all(map(NUMBER.fullmatch, values)))


def _are_decimals(values: Sequence[str]) -> bool:
    return all(map(NUMBER.fullmatch, values)) and not all(map(str.isdecimal, values))


def _could_be_classes(values: Sequence[str]) -> bool:
    """Tell whether the values repeat, as classes do. A handful of rows need not show a class twice."""
    return len(set(map(label_key, values))) < len(values) or (len(values) < 10 and not is_prose(values))


def _header_names(columns: Iterable[str | int | None]) -> frozenset[str]:
    """Fold column names and drop positions: a cell that holds a number is no evidence of a header."""
    names = (fold(str(column)) for column in columns if column is not None)
    return frozenset(name for name in names if name and not NUMBER.fullmatch(name))


def _undecided_error(table: Table, role: str, indices: Sequence[int]) -> InputError:
    candidates = quote_names(table.names[index] for index in indices)
    problem = f"several columns could hold the {role} ({candidates})" if len(indices) > 1 else f"found no {role} column"
    pair = " (twice for a pair, or as in 2+3 to join columns)" if role == "text" else ""
    return InputError(
        f"{table.source}: {problem}. Its columns are {quote_names(table.names)}. Choose with --{role}{pair}."
    )
