"""bertsmith check: read a file as training would, and describe it."""

import logging
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from bertsmith.api.verb import verb
from bertsmith.data.coverage import count_tokens, most_tokens, sample_words
from bertsmith.data.cuts import check_single
from bertsmith.data.examples import Examples
from bertsmith.data.schema.labels import distinct
from bertsmith.data.tokens import MAX_TOKENS, UNCUT, locate_rows, report_cut, with_word_cache
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, with_windows
from bertsmith.finetuning.embedder.description import describe
from bertsmith.finetuning.embedder.files import with_search_task
from bertsmith.finetuning.start_model import open_to_measure
from bertsmith.model.io.folder import open_model
from bertsmith.options import CheckOptions
from bertsmith.registry import gives_vectors
from bertsmith.report.terminal import collect_warnings
from bertsmith.results import CheckResult
from bertsmith.tasks.base import task_class

log = logging.getLogger(__name__)

NO_LIMIT = 10**9
SAMPLE_ROWS = 100_000


@verb(CheckOptions)
def check(options: CheckOptions) -> CheckResult:
    options = with_search_task(options)
    if gives_vectors(options.task):
        return describe(options)
    with collect_warnings() as warnings:
        files = DataFiles.read(options)
        data = files.data
        if options.split_text:
            check_single(data)
        _check_labels(files)
        repeats = files.report_repeats()
        lengths = _measure_lengths(files, options)
    classes = task_class(data.task).classes(data)
    counts = Counter(classes)
    return CheckResult(
        examples=len(data.texts),
        task=data.task if data.labels else None,
        text_columns=list(data.columns.text),
        label_column=data.columns.label,
        left_out=data.left_out,
        labels={name: counts[name] for name in distinct(classes)},
        values=_summarize_values(data) if data.labels and not task_class(data.task).has_classes else None,
        warnings=warnings,
        **lengths,
        **asdict(repeats),
    )


def _summarize_values(data: Examples) -> dict[str, float]:
    values = task_class(data.task)(()).targets(data)[0].tolist()
    return {"least": min(values), "mean": float(np.mean(values)), "most": max(values)}


def _check_labels(files: DataFiles) -> None:
    """Warn of labels that training would refuse. It is no error, so that the rest of the file is still described."""
    data, kind = files.data, task_class(files.data.task)
    if data.labels is None:
        log.warning(f"{data.source} has no labels, so it cannot be trained on. If it has them, give --label.")
        return
    try:
        task = kind(kind.new_labels(data))
        for examples in (data, *files.others.values()):
            if examples.labels is None:
                raise InputError(f"{examples.source} has no labels to score with.")
            task.targets(examples)
    except InputError as error:
        log.warning(f"Training would stop here. {error}")


def _measure_lengths(files: DataFiles, options: CheckOptions) -> dict[str, Any]:
    """Measure the texts in the start model's tokens, and return the result's fields about length."""
    words = sample_words(files.data.texts)
    model = open_to_measure(options.model, files.data.source, words, partial(open_model, with_weights=False))
    if not model:
        return {"tokens": None, "share_too_long": None, "too_long_are_cut": None}
    manifest = replace(model.manifest, columns=files.data.columns, split_text=bool(options.split_text))
    model = with_windows(replace(model, manifest=replace(manifest, task=files.data.task)), options.max_length)
    task = task_class(files.data.task)((), split_text=manifest.split_text)
    reads_all = model.manifest.truncation == UNCUT  # and so refuses a text past the limit, as training would
    limit = model.manifest.max_length if reads_all else model.manifest.truncation
    cuts = not (reads_all or task.per_token)
    if not reads_all:
        model.tokenizer.enable_truncation(NO_LIMIT)
    tokenizer = with_word_cache(model.tokenizer)

    def count(examples: Examples, rows: np.ndarray) -> np.ndarray:
        texts = list(map(examples.texts.__getitem__, rows.tolist()))
        with locate_rows(lambda row: examples.place(rows[row])):
            by_words = tokenizer.splits_at_spaces and not (task.per_token or task.split_text or task.listwise)
            if by_words and (lengths := count_tokens(tokenizer, texts)).max() <= MAX_TOKENS:
                return lengths
            return task.unlabelled(cast(Tokenizer, tokenizer), texts).tokens.lengths

    def measure(examples: Examples) -> tuple[dict[str, int], float]:
        """Return the quantiles, of a sample if the file is large, and the exact share of rows that are too long."""
        rows = np.arange(len(examples.texts))
        # A list of words may lack one in any row, and must see them all.
        may_sample = len(rows) > SAMPLE_ROWS and not (
            task.per_token or task.listwise or isinstance(tokenizer.model, WordLevel)
        )
        sample = np.sort(np.random.default_rng(0).choice(rows, SAMPLE_ROWS, replace=False)) if may_sample else rows
        lengths = count(examples, sample)
        median, p95 = np.quantile(lengths, [0.5, 0.95], method="higher").tolist()
        if may_sample:
            may_be_longer = most_tokens(examples.texts) > min(limit, lengths.max())
            may_be_longer[sample] = False
            if may_be_longer.any():
                lengths = np.concatenate([lengths, count(examples, rows[may_be_longer])])
        too_long, total = int(np.sum(lengths > limit)), len(task.rows_of(examples.texts))
        if cuts:
            report_cut(examples.source, too_long, total, limit)
        return {"median": median, "p95": p95, "longest": int(lengths.max()), "limit": limit}, too_long / total

    (tokens, share), *_ = map(measure, (files.data, *files.others.values()))
    return {"tokens": tokens, "share_too_long": share, "too_long_are_cut": cuts}
