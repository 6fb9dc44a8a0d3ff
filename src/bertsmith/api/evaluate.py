"""bertsmith evaluate: score a model on a labelled file."""

import logging
from dataclasses import replace

import numpy as np

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.data.examples import read_examples
from bertsmith.data.formats.table import format_count
from bertsmith.inference.manifest import trained_rows
from bertsmith.inference.predictor import make_batch_map, run
from bertsmith.inference.session import Session
from bertsmith.options import EvaluateOptions
from bertsmith.results import EvaluateResult

log = logging.getLogger(__name__)


@verb(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateResult:
    model = load_model(options.model, options.backend, options.device, options.max_length, bulk=True, task=options.task)
    task = model.manifest.make_task(options.layout)
    examples = read_examples(options.data, options, model.manifest.schema)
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
    return EvaluateResult(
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
