"""bertsmith build"""

import logging
from dataclasses import fields

from bertsmith.api.finetune import prepare as prepare_tuning
from bertsmith.api.finetune import read_files, train
from bertsmith.api.verb import resolve, verb
from bertsmith.compression.embedding.inputs import EmbedderInputs
from bertsmith.compression.inputs import CompressionInputs, as_started, check_drop_needs_no_labels, recipes_options
from bertsmith.compression.output import OUTPUTS
from bertsmith.compression.pipeline import compress
from bertsmith.compression.setup import prepare as prepare_compression
from bertsmith.data.schema.opening import Schema
from bertsmith.finetuning.datasets import DataFiles, Datasets
from bertsmith.onnx_export.export import check_size
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.results import BuildResult
from bertsmith.runs.cards import write_with_card
from bertsmith.runs.run import Run, join_processes

log = logging.getLogger(__name__)

# These shape fine-tuning alone. Compression has its own defaults for them, or a recipe's.
OF_TUNING = {
    "epochs", "steps", "minutes", "lr", "schedule", "warmup", "weight_decay", "layer_decay", "no_bias_correction",
    "clip", "dropout", "eval_every", "patience", "config",
}  # fmt: skip


@verb(BuildOptions)
def build(options: BuildOptions) -> BuildResult:
    with join_processes("build", options) as world:
        with world.share_errors(no_timeout=True):
            files, options = read_files(options)
            inputs: CompressionInputs | EmbedderInputs
            if isinstance(files, DataFiles):
                known = Schema(files.data.columns, files.data.task, layout=options.layout)
                inputs = CompressionInputs.read(files, options, known)
            else:
                inputs = EmbedderInputs.read(options, files)
        with Run("build", options, inputs.fingerprints(), BuildResult, OUTPUTS, world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):  # whatever compression would refuse is refused before fine-tuning
                model, sets = prepare_tuning(files, options, run.started_by)
                check_size(model, int8=False)
                compression = as_started(_compression_options(options), run.started_by)
                if isinstance(inputs, EmbedderInputs):
                    setup = inputs.prepare(model, compression)
                else:
                    assert isinstance(sets, Datasets)
                    setup = prepare_compression(model, inputs, sets, compression)
                    if sets.validation.targets is None:
                        check_drop_needs_no_labels(compression, setup.method)
            run.start()
            # Fine-tuning's last checkpoint stays until the end, so a run that resumes later takes no step here.
            teacher = train(model, sets, options, run)
            # Saved now, so that it is usable while compression runs.
            world.run_on_first(lambda: write_with_card(run, teacher.model, teacher.result, teacher.base))
            compressed = compress(setup.with_original(teacher.model), compression, run)
            return run.save(compressed and compressed.after_finetuning(teacher))


def _compression_options(options: BuildOptions) -> CompressOptions:
    """Take the options that compression shares with fine-tuning. A recipe is about compression, so there it wins."""
    shared = {each.name: getattr(options, each.name) for each in fields(CompressOptions) if each.name not in OF_TUNING}
    own = recipes_options({"recipe": options.recipe, "device": options.device})
    if options.compress_steps is not None or options.compress_minutes:
        own |= {"epochs": None, "steps": options.compress_steps, "minutes": options.compress_minutes}
    if own.pop("exchange", options.exchange) != options.exchange:
        log.warning("In build, --exchange holds for both parts. That of the recipe is not used.")
    return resolve(CompressOptions, shared | own)
