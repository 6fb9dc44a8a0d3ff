"""What `check` says of an embedder's data."""

import logging
from collections import Counter
from typing import Any

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.tokens import report_cut
from bertsmith.errors import InputError
from bertsmith.finetuning.embedder.examples import SearchTokenizer
from bertsmith.finetuning.embedder.files import SearchFiles
from bertsmith.finetuning.embedder.pipeline import split
from bertsmith.finetuning.start_model import open_to_measure
from bertsmith.model.io.embedder import choose_head
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import CheckOptions
from bertsmith.registry import VECTOR_TASK
from bertsmith.report.terminal import collect_warnings
from bertsmith.results import CheckResult
from bertsmith.retrieval.collection import Collection
from bertsmith.retrieval.mining import POOL
from bertsmith.retrieval.splits import sample_corpus, texts_by_side

log = logging.getLogger(__name__)

NO_LIMIT = 10**9


def describe(options: CheckOptions) -> CheckResult:
    """Describe DATA. Its examples are its queries, or its scored pairs."""
    with collect_warnings() as warnings:
        files = SearchFiles.read(options)
        overlap, data = files.report_overlap(), files.data
        try:
            split(files, options.seed, None)
        except InputError as error:
            log.warning(f"Training would stop here. {error}")
        lengths = _measure_lengths(files, options)
    labels, values = Counter[str](), None
    if isinstance(data, Collection):
        labels.update(
            "positive" if grade > 0 else "negative" for each in data.judgments.values() for grade in each.values()
        )
    else:
        values = {
            "least": float(data.scores.min()),
            "mean": float(data.scores.mean()),
            "most": float(data.scores.max()),
        }
    assert data.reading
    return CheckResult(
        examples=len(data.queries if isinstance(data, Collection) else data.pairs),
        task=VECTOR_TASK,
        text_columns=list(data.reading.columns.text),
        label_column=data.reading.columns.label,
        left_out=data.left_out,
        labels=dict(labels),
        values=values,
        duplicates=data.reading.duplicates,
        conflicts=data.reading.conflicts,
        overlap=overlap,
        warnings=warnings,
        **lengths,
    )


def _measure_lengths(files: SearchFiles, options: CheckOptions) -> dict[str, Any]:
    """Measure the queries, and the documents that training may read, in the start model's tokens."""

    def open_embedder(location: Location) -> Model:
        return choose_head(open_model(location, with_weights=False), location, VECTOR_TASK, None)

    source = files.data.source
    if not (model := open_to_measure(options.model, source, files.sample_words(), open_embedder)):
        return {"tokens": None, "share_too_long": None, "too_long_are_cut": None}
    limit = model.manifest.with_length(options.max_length).max_length
    model.tokenizer.enable_truncation(NO_LIMIT)
    lengths = SearchTokenizer(model).both(*texts_by_side(sample_corpus(files.data, POOL, options.seed)), source).lengths
    report_cut(source, too_long := int((lengths > limit).sum()), len(lengths), limit)
    median, p95 = np.quantile(lengths, [0.5, 0.95], method="higher").tolist()
    tokens = {"median": median, "p95": p95, "longest": int(lengths.max()), "limit": limit}
    return {"tokens": tokens, "share_too_long": too_long / len(lengths), "too_long_are_cut": True}
