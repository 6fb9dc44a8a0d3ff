"""Read a table or a BEIR folder as queries with their candidates, and find candidates where it has none."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import median

from bertsmith.data.examples import Candidates, Examples
from bertsmith.data.formats.files import disk_path
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.table import SourceLines
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.registry import RANKING_TASK
from bertsmith.report.terminal import only_errors
from bertsmith.retrieval.beir import has_beir_layout, is_beir
from bertsmith.retrieval.cells import YES_OR_NO
from bertsmith.retrieval.collection import Collection, Triplets
from bertsmith.retrieval.mining import POOL, false_negatives
from bertsmith.retrieval.reading import read_search_data
from bertsmith.retrieval.splits import sample_corpus
from bertsmith.retrieval.tables import POSITIVES, find_columns, open_pairs
from bertsmith.tasks.ranking.first_stage import bm25_search

log = logging.getLogger(__name__)

USUAL_COLUMNS = Columns(("query", "passage"), "label")
DEPTH = 100  # candidates that are reranked, as in BEIR
MINED = 30  # negatives for a query, of which each step draws a few; --negatives sets it
FEW_POSITIVES = 3  # more passages for the usual query are likelier its candidates


def holds_passages(options: DataOptions, path: str | Path) -> bool:
    """Tell whether a path is a BEIR folder, or a file of queries and passages, whose labels, if any, are grades."""
    with suppress(OSError, InputError), only_errors():  # the reader says what is wrong with it
        if has_beir_layout(file := disk_path(path)):
            return True
        if file.is_file() and not options.layout:  # standard input and pipes can be read only once
            with open_pairs(path, options) as table:
                columns = find_columns(table, options)
            first, second = (fold(table.names[fields[0]]) for fields in (columns.first, columns.second))
            if first in ("query", "anchor") and second in ("passage", "document", *POSITIVES):
                if columns.label is None:
                    return True
                labels = {fold(cells[columns.label]).strip().removesuffix(".0") for _, cells in table.sample} - {""}
                return all(label in YES_OR_NO or label.lstrip("-").isdecimal() for label in labels)
    return False


def read_candidates(
    path: str | Path, options: DataOptions, schema: Schema, *, training: bool = False, require_labels: bool = True
) -> Examples:
    """Read an example for each query that has a positive.

    Where the data has only positives, BM25 searches its passages. In `training` that adds negatives to them; otherwise
    its results are the candidates, and a positive that it misses counts as not found. Unless labels are required,
    a table that has none and gives the usual query many passages holds candidates instead.
    """
    if options.task not in (None, RANKING_TASK):
        raise InputError(f"The options are for {options.task}, but the model was trained for ranking. Leave them out.")
    beir = is_beir(disk_path(path))
    data = read_search_data(path, options if beir else _as_in_training(path, options, schema), training=training)
    if not isinstance(data, Collection):
        raise InputError(
            f"{data.source} holds scored pairs. For ranking, name the first text query, and grade each passage with a "
            "whole number: 0 for not relevant, and 1 or more otherwise. For other scores, use --task regression."
        )
    assert data.reading
    columns = USUAL_COLUMNS if beir else replace(data.reading.columns, text=data.reading.columns.text[:2])
    unjudged = columns.label is None and not isinstance(data, Triplets) and fold(columns.text[1]) not in POSITIVES
    unjudged &= median(map(len, data.judgments.values())) > FEW_POSITIVES
    labelled = require_labels or not unjudged
    if unjudged and labelled:
        log.warning(f"{data.source} has no labels, so all of a query's passages are taken as relevant to it.")

    searched = labelled and (beir or not any(len(set(grades.values())) > 1 for grades in data.judgments.values()))
    negatives = getattr(options, "negatives", None) if training else None
    if searched and not training:
        candidates, texts = _first_stage(data)
    elif searched or negatives:
        candidates, texts = _with_negatives(data, MINED if negatives is None else negatives)
    else:
        candidates, texts = {query: list(grades) for query, grades in data.judgments.items()}, dict(data.corpus)
        if labelled and not any(map(data.negatives, data.queries)):
            log.warning(f"{data.source} has no label of 0, so MRR is 100% in any order. Go by ndcg@10.")

    lists = {query: sorted(names) for query, names in candidates.items() if names}  # ties then fall as in trec_eval
    if not lists:
        raise InputError(f"{data.source} has no passage to rank. Add some to its corpus.")
    return Examples(
        data.source,
        columns,
        [Candidates((data.queries[query], *map(texts.__getitem__, names))) for query, names in lists.items()],
        [_label(data, query, names) for query, names in lists.items()] if labelled else None,
        RANKING_TASK,
        data.left_out,
        SourceLines(data.reading.unit, [data.reading.first_rows[query] for query in lists]),
        repeats=(data.reading.duplicates, data.reading.conflicts),
    )


def _as_in_training(path: str | Path, options: DataOptions, schema: Schema) -> DataOptions:
    """Name the columns that the model was trained on, if the file has them and no others are given."""
    known = schema.columns
    if not known or as_list(options.text) or options.layout or not disk_path(path).is_file():
        return options
    named = replace(options, text=list(known.text), label=options.label or known.label)
    with only_errors(), open_pairs(path, named) as table:
        names = set(table.names)
    if not names >= set(known.fields):
        return options
    return named if known.label in names else replace(named, label=options.label)


def _label(data: Collection, query: str, candidates: Sequence[str]) -> tuple[int, ...]:
    grades, missed = data.judgments[query], sorted(set(data.positives(query)).difference(candidates))
    return tuple(max(0, grades.get(name, 0)) for name in (*candidates, *missed))


def _first_stage(data: Collection) -> tuple[Mapping[str, Sequence[str]], Mapping[str, str]]:
    """Return the ids of each query's candidates, and the texts of those."""
    log.info(f"{data.source}: the candidates are BM25's best {DEPTH} of {data.corpus.size:,} passages.")
    found = bm25_search(data.queries, data.corpus, DEPTH)
    needed = set(chain(*found.values()))
    return found, {name: text for name, text in data.corpus if name in needed}


def _with_negatives(data: Collection, count: int) -> tuple[Mapping[str, Sequence[str]], Mapping[str, str]]:
    """Add BM25's best documents to each query's judged ones, but no copy of the query or of one of its positives."""
    log.info(f"{data.source}: BM25 mines up to {count} negatives for each query.")
    data = sample_corpus(data, POOL, seed=0)
    texts = dict(data.corpus)
    related, candidates = false_negatives(data, texts), {}
    for query, found in bm25_search(data.queries, data.corpus, count + MINED).items():  # some are judged
        judged = data.judgments[query]
        mined = [name for name in found if name not in judged and name not in related[query]]
        candidates[query] = [*judged, *mined[:count]]
    return candidates, texts
