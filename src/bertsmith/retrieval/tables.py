"""Read a table of pairs, triplets, scored pairs, or queries with graded passages. Each text is its own id."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.table import ListCell, Request, Table
from bertsmith.data.schema.columns import IDENTIFIER, PAIRS, find_column, named, text_columns
from bertsmith.data.schema.label_cells import parse_quoted_list
from bertsmith.data.schema.layouts import expand_layout, open_with_layout
from bertsmith.data.schema.spellings import is_blank
from bertsmith.data.schema.text_cells import TextColumns, pick_cell, pick_texts, rejoin_spilled
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.retrieval.cells import (
    GRADES,
    SCORES,
    YES_OR_NO,
    column_key,
    column_named,
    filled_rows,
    header_names,
    label_cells,
    parse_scores,
)
from bertsmith.retrieval.collection import (
    Collection,
    Corpus,
    Faults,
    Judgment,
    ScoredPairs,
    SearchData,
    Triplets,
    group_by_query,
)

log = logging.getLogger(__name__)

QUERIES = ("query", "question", "anchor")
POSITIVES = ("positive", "positives", "pos")
PASSAGES = (*POSITIVES, "passage", "document", "doc", "answer", "context", "sentence", "text")
NEGATIVE = re.compile(r"(hard)?neg(ative)?s?\d*")
# The classes of inference are numbers too, but no scores.
SIMILAR_PAIRS = [pair for pair in PAIRS if pair[0] not in (*QUERIES, "premise")]


@dataclass(frozen=True)
class PairColumns:
    first: Sequence[int]  # those that are joined to make the text
    second: Sequence[int]
    negatives: TextColumns
    label: int | None

    @property
    def texts(self) -> TextColumns:
        return [self.first, self.second, *self.negatives]


class _Row(NamedTuple):
    number: int
    first: str
    seconds: list[str]  # several only where a cell holds a list of positives
    negatives: list[str]
    label: str


def read_table(path: str | Path, options: DataOptions) -> SearchData:
    """Read a table, whose columns say what it holds.

    Beside a label, texts are queries and passages if the labels are whole numbers and the first text is named as a
    query or, under a name that says nothing, recurs. Otherwise they are scored pairs.
    """
    options = expand_layout(options)
    with open_pairs(path, options) as table:
        columns, faults = find_columns(table, options), Faults(table.source, table.unit)
        rows = list(_read_rows(rejoin_spilled(table, columns.texts, columns.label), columns, faults))
    if not rows:
        raise faults.refusal("has no row that can be used", "Fill in each row's texts.")
    data = _without_labels(rows, columns, faults) if columns.label is None else _labelled(rows, table, columns, faults)
    faults.warn()
    used = [*chain(*columns.texts), *([] if columns.label is None else [columns.label])]
    kind = {Collection: "queries and passages", Triplets: "triplets", ScoredPairs: "scored pairs"}[type(data)]
    log.info(f"{table.source}: {kind}, from the columns {quote_names(table.names[at] for at in used)}")
    return replace(data, reading=faults.reading(named(table, columns.texts, columns.label)))


def open_pairs(path: str | Path, options: DataOptions) -> AbstractContextManager[Table]:
    texts, labels = as_list(options.text), as_list(options.label or ())
    if len(texts) == 1 or len(labels) > 1:
        raise InputError("Give --text twice for a pair, or three times for a triplet, and --label at most once.")
    text_names = header_names([*texts, *QUERIES, *PASSAGES, "negative", *chain(*SIMILAR_PAIRS)])
    return open_with_layout(Request(path, options, text_names, header_names([*labels, *GRADES, *SCORES]), pair=True))


def find_columns(table: Table, options: DataOptions) -> PairColumns:
    labels = as_list(options.label or ())
    is_given = bool(as_list(options.text)) or table.plain
    first, second, *negatives = text_columns(table, options, None) if is_given else _named_pair(table)
    if not negatives:
        by_name = (at for at, name in enumerate(table.names) if NEGATIVE.fullmatch(column_key(name)))
        negatives = [[at] for at in by_name if at not in (*first, *second)]
    used = {*first, *second, *chain(*negatives)}
    if labels:
        label = find_column(table, labels[0], "--label")
        if negatives or label in used:
            raise InputError(f"{table.source}: --label needs two texts in other columns, and no negatives beside them.")
        return PairColumns(first, second, [], label)
    if negatives:
        return PairColumns(first, second, negatives, None)
    if (found := column_named(table, GRADES + SCORES)) is not None and found not in used:
        return PairColumns(first, second, [], found)
    if numeric := [name for at, name in enumerate(table.names) if at not in used and _could_be_label(table, at)]:
        doubt = f"{table.source}: without a label every row is a match, and {quote_names(numeric)} could be one."
        if not is_given:
            raise InputError(f"{doubt} Give it with --label, or give both texts with --text to do without.")
        log.warning(f"{doubt} If so, give it with --label.")
    return PairColumns(first, second, [], None)


def _named_pair(table: Table) -> TextColumns:
    for firsts, seconds in [(QUERIES, PASSAGES), *(([first], [second]) for first, second in SIMILAR_PAIRS)]:
        first, second = column_named(table, firsts), column_named(table, seconds)
        if first is not None and second is not None:
            return [[first], [second]]
    raise InputError(
        f"{table.source} has the columns {quote_names(table.names)}. Name them query and passage, or sentence1 and "
        "sentence2; or give --text twice, and a third time for a negative."
    )


def _could_be_label(table: Table, column: int) -> bool:
    values = {fold(cells[column]) for _, cells in table.sample} - {""}
    are_numbers = all(value in YES_OR_NO or NUMBER.fullmatch(value) for value in values)
    return bool(values) and are_numbers and not IDENTIFIER.fullmatch(fold(table.names[column]))


def _read_rows(table: Table, columns: PairColumns, faults: Faults) -> Iterator[_Row]:
    has_lists = columns.label is None and (columns.negatives or column_key(table.names[columns.second[0]]) in POSITIVES)
    for row in filled_rows(table):
        firsts, seconds = _texts(table, row, columns.first), _texts(table, row, columns.second, lists=bool(has_lists))
        negatives = [text for fields in columns.negatives for text in _texts(table, row, fields, lists=True)]
        label = "" if columns.label is None else pick_cell(table, row, columns.label)
        if not firsts or not seconds:
            faults.leave_out(row[0], "for an empty text")
        elif columns.label is not None and is_blank(label):
            faults.leave_out(row[0], "for an empty label")
        else:
            yield _Row(row[0], firsts[0], seconds, negatives, label)


def _texts(table: Table, row: Row, fields: Sequence[int], *, lists: bool = False) -> list[str]:
    """Return a cell's text, or none if it is blank. With `lists`, it may hold several."""
    items = parse_quoted_list(row[1][fields[0]]) if lists and len(fields) == 1 else None
    if items is None or (isinstance(row[1][fields[0]], ListCell) and items and all(map(str.isdecimal, items))):
        items = pick_texts(table, row, [fields])  # a list of integer codes is one text
    return [text.strip() for text in items if not is_blank(text.strip())]


def _without_labels(rows: Sequence[_Row], columns: PairColumns, faults: Faults) -> Collection:
    judgments, triplets = [], []
    for number, query, seconds, negatives, _ in rows:
        if not (positives := [text for text in seconds if text != query]):
            faults.leave_out(number, "for having the query itself as the passage")
            continue
        negatives = [text for text in negatives if text != query]
        judgments += [Judgment(number, query, text, 1) for text in positives]
        judgments += [Judgment(number, query, text, 0) for text in negatives]
        triplets += [(query, positive, negative) for positive in positives for negative in negatives]
        if columns.negatives and not negatives:
            faults.note(number, "without a negative, and so a pair that accuracy does not count")
    collection = _collection(judgments, faults)
    rows_kept = [each for each in triplets if collection.judgments[each[0]][each[2]] == 0]
    return Triplets(**vars(collection), rows=rows_kept) if rows_kept else collection


def _labelled(rows: Sequence[_Row], table: Table, columns: PairColumns, faults: Faults) -> SearchData:
    assert columns.label is not None
    cells = label_cells(table, columns.label, [row.number for row in rows], [row.label for row in rows])
    scores, name = parse_scores(cells), fold(table.names[columns.first[0]])
    recurs = 2 * len({row.first for row in rows}) <= len(rows) and name not in dict(SIMILAR_PAIRS)
    if not (all(map(float.is_integer, scores)) and (name in QUERIES or recurs)):
        if min(scores) == max(scores):
            raise InputError(f"{cells.where} has the same score in every row. Add others, or remove the column.")
        pairs = [(row.first, row.seconds[0]) for row in rows]
        faults.duplicates = len(pairs) - len(set(pairs))
        faults.conflicts = len(set(zip(pairs, scores, strict=True))) - len(set(pairs))
        return ScoredPairs(table.source, pairs, np.array(scores), name in QUERIES, faults.left_out)
    judgments = []
    for row, score in zip(rows, scores, strict=True):
        if row.first == row.seconds[0]:  # search never gives a query itself
            faults.leave_out(row.number, "for having the query itself as the passage")
        else:
            judgments.append(Judgment(row.number, row.first, row.seconds[0], int(score)))
    return _collection(judgments, faults)


def _collection(judgments: Sequence[Judgment], faults: Faults) -> Collection:
    """Group judgments. The corpus has every passage, also those of queries that have no positive."""
    grades, corpus = group_by_query(judgments, faults), Corpus.of_texts(each.document for each in judgments)
    return Collection(faults.source, {query: query for query in grades}, grades, corpus, faults.left_out)
