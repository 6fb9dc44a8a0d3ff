"""Decides whether a fine-tuning is an embedder's or a reranker's, and reads an embedder's DATA, --eval and --test."""

import logging
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.coverage import sample_words
from bertsmith.data.formats.files import disk_path
from bertsmith.data.formats.header import NUMBER, fold, is_prose
from bertsmith.data.formats.table import Table
from bertsmith.data.repeats import TrainedTexts
from bertsmith.data.schema.columns import IDENTIFIER, label_column, text_columns
from bertsmith.data.splits import fingerprint
from bertsmith.errors import InputError
from bertsmith.flags import as_list, flag_name
from bertsmith.inference.hub import locate
from bertsmith.inference.manifest import read_manifest
from bertsmith.inference.ranking import is_cross_encoder, with_implied_ranking
from bertsmith.model.io.sentence_transformers import SentenceTransformerFolder
from bertsmith.options import CheckOptions, FinetuneOptions
from bertsmith.registry import RANKING_TASK, VECTOR_TASK, gives_vectors, ranks
from bertsmith.report.terminal import only_errors
from bertsmith.retrieval.beir import for_validation, has_beir_layout
from bertsmith.retrieval.cells import SCORES, YES_OR_NO
from bertsmith.retrieval.collection import Collection, SearchData
from bertsmith.retrieval.reading import read_search_data
from bertsmith.retrieval.splits import query_hashes, sample_corpus, texts_by_side
from bertsmith.retrieval.tables import POSITIVES, QUERIES, PairColumns, find_columns, open_pairs

log = logging.getLogger(__name__)

Options = TypeVar("Options", bound=FinetuneOptions | CheckOptions)

OF_EMBEDDERS = ("negatives", "matryoshka")
OF_HEADS = (
    "classes", "separator", "split_text", "new_head", "head_init", "label_smoothing", "from_scratch",
    "min_precision", "out_of_scope",
)  # fmt: skip
SAMPLE_DOCUMENTS = 1000


def with_search_task(options: Options) -> Options:
    """Fill in --task where DATA and --model imply an embedder or a reranker. Refuse the options of other models."""
    if not options.task and _is_implied(options):
        options = replace(options, task=RANKING_TASK if _starts_from_cross_encoder(options) else VECTOR_TASK)
    options = with_implied_ranking(options)
    for_vectors = gives_vectors(options.task)
    foreign = OF_HEADS if for_vectors else ("matryoshka",) if ranks(options.task) else OF_EMBEDDERS
    for each in fields(options):
        if each.name in foreign and as_list(getattr(options, each.name)) != as_list(each.default):
            if for_vectors:
                raise InputError(f"{flag_name(each.name)} does not apply to an embedding model. Leave it out.")
            raise InputError(
                f"{flag_name(each.name)} is for an embedding model. Add --task {VECTOR_TASK}, or leave it out."
            )
    return options


def _starts_from_cross_encoder(options: FinetuneOptions | CheckOptions) -> bool:
    with suppress(InputError):  # opening the model says what is wrong with it
        return bool(options.model and is_cross_encoder(options.model))
    return False


def _is_implied(options: FinetuneOptions | CheckOptions) -> bool:
    path = disk_path(options.data)
    with suppress(OSError):  # the reader says what is wrong with a path
        if has_beir_layout(path):
            return True
        if not path.is_file() or options.layout or options.classes or getattr(options, "new_head", False):
            return False  # standard input and pipes can be read only once
    try:
        with only_errors(), open_pairs(options.data, options) as table:
            columns = find_columns(table, options)
    except InputError:  # it is no table of pairs
        return False
    with only_errors():
        if columns.label is None:
            return _has_only_texts(table, columns, options)
        return bool(options.model) and _suits_model(table, columns, options)


def _has_only_texts(table: Table, columns: PairColumns, options: FinetuneOptions | CheckOptions) -> bool:
    """Tell whether a table holds triplets, or queries with their passages, and nothing that could be a class."""
    first, second = (fold(table.names[each[0]]) for each in (columns.first, columns.second))
    texts = _sample(table, columns.second[0])
    if all(fold(text) in YES_OR_NO or NUMBER.fullmatch(text) for text in texts):
        return False
    if columns.negatives and (second in POSITIVES or len(as_list(options.text)) > 2):
        return True
    others = [name for at, name in enumerate(table.names) if at not in chain(*columns.texts)]
    # The test files of tasks on pairs have no labels either, and their pairs are no matches.
    if first not in QUERIES or second in ("sentence", "text") or not all(IDENTIFIER.fullmatch(fold(n)) for n in others):
        return False
    if second in (*POSITIVES, "passage", "context") and is_prose(texts):
        return True
    try:  # answers that repeat are classes
        return (
            label_column(table, options, None, list(chain(*text_columns(table, options, None))), required=True) is None
        )
    except InputError:
        return True


def _suits_model(table: Table, columns: PairColumns, options: FinetuneOptions | CheckOptions) -> bool:
    """Tell whether labelled pairs go on training --model's vectors, and not a head on its encoder."""
    assert columns.label is not None and options.model
    labels = _sample(table, columns.label)
    if not all(fold(label) in YES_OR_NO or NUMBER.fullmatch(label) for label in labels):
        return False
    first, second = (fold(table.names[each[0]]) for each in (columns.first, columns.second))
    graded = first == "query" and second in ("passage", "document")
    scored = fold(table.names[columns.label]) in SCORES or any(label.partition(".")[2].strip("0") for label in labels)
    if _is_saved_embedder(options.model):
        return graded or scored
    # For pairs that it can read, such a model is also the usual start of a classifier or a regressor.
    return (
        graded
        and not as_list(options.text)
        and SentenceTransformerFolder(options.model, locate(options.model)).is_embedder
    )


def _is_saved_embedder(model: Location) -> bool:
    manifest = read_manifest(locate(model))
    return bool(manifest and manifest.embedding)


def _sample(table: Table, column: int) -> list[str]:
    return [cell for _, cells in table.sample if (cell := cells[column].strip())]


@dataclass(frozen=True)
class SearchFiles:
    """DATA, --eval and --test. A corpus stays on disk."""

    data: SearchData
    evaluations: dict[str, SearchData]
    test: SearchData | None

    @staticmethod
    def read(options: FinetuneOptions | CheckOptions) -> "SearchFiles":
        data = read_search_data(options.data, options, training=True)
        evaluations = {path: read_search_data(for_validation(path), options) for path in as_list(options.eval)}
        return SearchFiles(data, evaluations, read_search_data(options.test, options) if options.test else None)

    @property
    def others(self) -> dict[str, SearchData]:
        return self.evaluations | ({self.test.source: self.test} if self.test else {})

    def sample_words(self) -> list[str]:
        queries, documents = texts_by_side(sample_corpus(self.data, SAMPLE_DOCUMENTS, 0))
        return sample_words([(text,) for text in queries + documents])

    def fingerprints(self) -> dict[str, Any]:
        """Hash each file's contents, so that a resumed run can tell whether they changed."""

        def digest(data: SearchData) -> str:
            if isinstance(data, Collection):
                return fingerprint(chain([VECTOR_TASK], data.queries.items(), data.judgments.items(), data.corpus))
            return fingerprint([VECTOR_TASK, *data.pairs, data.scores.tolist(), data.has_queries])

        evaluations = [digest(data) for data in self.evaluations.values()]
        return {"data": digest(self.data), "eval": evaluations, "test": digest(self.test) if self.test else None}

    def report_overlap(self, trained: TrainedTexts | None = None) -> dict[str, int]:
        """Count and warn of the other files' queries or pairs that DATA has too, or that the start model has seen."""
        own, overlap = query_hashes(self.data), {}
        for name, data in self.others.items():
            hashes, unit = query_hashes(data), "queries" if isinstance(data, Collection) else "pairs"
            overlap[name] = int(np.isin(hashes, own).sum())
            if overlap[name]:
                problem = f"{overlap[name]:,} of {len(hashes):,} {unit} overlap with {self.data.source}"
            elif trained and (count := trained.estimate(hashes)):
                problem = f"the start model was trained on about {count:,} of {len(hashes):,} {unit}"
            else:
                continue
            log.warning(f"{name}: {problem}. Scores on them will be too high.")
        return overlap
