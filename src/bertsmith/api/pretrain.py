"""bertsmith pretrain"""

from dataclasses import replace
from typing import Any

from bertsmith.api.verb import verb
from bertsmith.finetuning.start_model import choose_model
from bertsmith.inference.hub import HEADS_FILE
from bertsmith.model.io.folder import MODEL_FILES
from bertsmith.options import PretrainOptions
from bertsmith.pretraining import pipeline
from bertsmith.pretraining.inputs import PretrainingInputs, prepare, sample_corpus
from bertsmith.pretraining.objectives.mix import ObjectiveMix
from bertsmith.pretraining.start import NOTES_OPTIONS
from bertsmith.results import PretrainResult
from bertsmith.runs.folder import DOCUMENTS
from bertsmith.runs.run import Run, join_processes
from bertsmith.training.metrics_log import METRICS_FILE


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    return dict(NOTES_OPTIONS) if given.get("size") == "notes" else {}


@verb(PretrainOptions, defaults=_defaults)
def pretrain(options: PretrainOptions) -> PretrainResult:
    outputs = [*MODEL_FILES, METRICS_FILE, *DOCUMENTS, *[HEADS_FILE] * (ObjectiveMix.of(options).trained != ["mlm"])]
    with join_processes("pretrain", options) as world:
        with world.share_errors(no_timeout=True):
            inputs = PretrainingInputs.read(options)
            if not (options.model or options.size):
                options = replace(options, model=choose_model(inputs.corpus.name, sample_corpus(inputs.corpus)))
        with Run("pretrain", options, inputs.fingerprints(), PretrainResult, outputs, world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):
                setup = prepare(inputs, options)
            return run.save(pipeline.pretrain(setup, options, run))
