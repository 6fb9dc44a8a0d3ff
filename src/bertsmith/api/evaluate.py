"""bertsmith evaluate: score a model on a labelled file, alone or against another."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.auditing.review import Review, SourceRows, format_answer
from bertsmith.choices import Location
from bertsmith.data.examples import Examples, read_examples
from bertsmith.data.formats.header import quote_names
from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError
from bertsmith.inference.manifest import Manifest, trained_rows
from bertsmith.inference.predictor import LoadedModel, Predictor, make_batch_map, run
from bertsmith.inference.session import Session
from bertsmith.inference.writers import WRITERS, check_out_path
from bertsmith.options import EvaluateOptions
from bertsmith.report.terminal import only_errors
from bertsmith.results import EvaluateResult
from bertsmith.tasks.base import task_class
from bertsmith.tasks.comparison import Answered, class_changes, difference, fixed_and_broken

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    model: LoadedModel
    result: EvaluateResult
    answered: Answered
    seen: np.ndarray  # [examples]: whether the model may have been trained on each


@verb(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    if options.out is not None and options.against is None:
        raise InputError("--out takes the rows on which two models differ. Add --against, or use predict --out.")
    out = None if options.out is None else check_out_path(options.out, options, WRITERS)
    model = _load(options.model, options)
    if options.against is not None:
        return _compare(model, _load(options.against, options), options, out)
    return _score(model, read_examples(options.data, options, model.manifest.schema), options).result


def _load(model: Location, options: EvaluateOptions) -> LoadedModel:
    return load_model(model, options.backend, options.device, options.max_length, bulk=True, task=options.task)


def _score(model: LoadedModel, examples: Examples, options: EvaluateOptions) -> Scored:
    task = model.manifest.make_task(options.layout)
    data = task.encode(model.tokenizer, examples)
    with make_batch_map(model.network) as mapper:
        predictions = run(model.network, data.tokens, task.condense, mapper)
    task = replace(task, positive_label=task.positive_class(data))

    seen, trained_on = trained_rows(examples, model.manifest)
    unseen_metrics = None
    if trained_on:
        log.warning(
            f"{examples.source}: the model was trained on about {trained_on:,} of {format_count(len(seen), 'row')}, "
            "so its scores on the whole file are too high. Evaluate it on rows that it has not seen."
        )
        if len(rows := np.flatnonzero(~seen[data.example_ids])):
            unseen_metrics = task.prediction_metrics(predictions[data.tokens.answer_indices(rows)], data.take(rows))
    result = EvaluateResult(
        examples=len(examples.texts),
        metrics=task.prediction_metrics(predictions, data),
        backend="onnx" if isinstance(model.network, Session) else "torch",
        beats_constant=task.beats_constant(task.decisions(predictions), data),
        positive_label=task.positive_label,
        trained_on=trained_on,
        unseen_metrics=unseen_metrics,
        calibration_error=task.calibration_error(predictions, data),
        abstention=task.abstention,
    )
    return Scored(model, result, Answered(task, examples, data, predictions), seen & bool(trained_on))


def _compare(model: LoadedModel, other: LoadedModel, options: EvaluateOptions, out: Path | None) -> EvaluateResult:
    if model.manifest.task != other.manifest.task:
        raise InputError(
            f"{options.model} was trained for {model.manifest.task}, and {options.against} for "
            f"{other.manifest.task}. Give --against a model for the same task."
        )
    source = SourceRows(keep_cells=out is not None)
    examples = read_examples(options.data, options, model.manifest.schema, watch=source.watch)
    others = _as_read_by(other.manifest, examples, options)
    # The source is named in warnings, which must say of which model they speak.
    new = _score(model, replace(examples, source=f"{examples.source} for {options.model}"), options)
    old = _score(other, replace(others, source=f"{examples.source} for {options.against}"), options)

    against, positive = old.result, new.answered.positive_label
    if old.answered.positive_label != positive:  # or the two f1 would be of different classes
        metrics = against.metrics | {"f1": old.answered.f1(positive)}
        against = replace(against, metrics=metrics, positive_label=positive, unseen_metrics=None)
    fixed, broken = fixed_and_broken(new.answered, old.answered)
    if out:
        _write_changes(out, Review(examples, source), new, old, fixed.tolist(), broken.tolist())
    rows, unseen = source.numbers(examples), np.flatnonzero(~new.seen & ~old.seen)
    return replace(
        new.result,
        against=against,
        difference=difference(new.answered, old.answered, np.arange(len(rows))),
        unseen_difference=difference(new.answered, old.answered, unseen) if 0 < len(unseen) < len(rows) else None,
        classes=class_changes(new.answered, old.answered),
        fixed=len(fixed),
        broken=len(broken),
        fixed_rows=rows[fixed].tolist(),
        broken_rows=rows[broken].tolist(),
    )


def _as_read_by(manifest: Manifest, examples: Examples, options: EvaluateOptions) -> Examples:
    """Give the examples the texts that another model reads, if it was trained on other columns."""
    columns = manifest.columns
    if not columns or columns.text == examples.columns.text or options.text or task_class(manifest.task).per_token:
        return examples
    if str(options.data) == "-":
        if len(columns.fields) == len(examples.columns.fields) == 1:
            return examples
        raise InputError(
            f"{options.against} reads other columns ({quote_names(columns.text)}), and standard input can be read "
            "only once. Give a file."
        )
    with only_errors():
        schema = replace(manifest.schema, columns=replace(columns, label=examples.columns.label))
        others = read_examples(options.data, options, schema, require_labels=False)
    log.info(f"{examples.source}: {options.against} reads its text from {quote_names(others.columns.text)}.")
    texts, empty = dict(zip(others.source_lines.numbers, others.texts, strict=True)), ("",) * len(others.columns.text)
    return replace(examples, texts=[texts.get(number, empty) for number in examples.source_lines.numbers])


def _write_changes(out: Path, review: Review, new: Scored, old: Scored, fixed: list[int], broken: list[int]) -> None:
    chosen = broken + fixed

    def answers(scored: Scored) -> list[str]:
        texts = scored.answered.examples.texts
        with only_errors():  # scoring has already warned of rows that are cut
            return list(map(format_answer, Predictor(scored.model).predict([texts[at] for at in chosen])))

    changes = ["broken"] * len(broken) + ["fixed"] * len(fixed)
    review.write(out, chosen, {"change": changes, "predicted": answers(new), "against": answers(old)})
    log.info(f"Wrote {format_count(len(chosen), 'row')} to {out}")
