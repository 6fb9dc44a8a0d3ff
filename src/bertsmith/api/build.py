"""bertsmith build"""

import logging
from dataclasses import fields

from bertsmith.api.verb import resolve, verb
from bertsmith.compression.embedding.inputs import EmbedderInputs
from bertsmith.compression.inputs import CompressionInputs, as_started, check_drop_needs_no_labels, recipes_options
from bertsmith.compression.output import OUTPUTS
from bertsmith.compression.pipeline import compress
from bertsmith.compression.setup import prepare as prepare_compression
from bertsmith.data.schema.opening import Schema
from bertsmith.data.splits import fingerprint
from bertsmith.distributed.world import World
from bertsmith.finetuning.embedder import pipeline as embedder
from bertsmith.finetuning.embedder.files import trains_embedder
from bertsmith.finetuning.pipeline import finetune, read_files
from bertsmith.finetuning.pipeline import prepare as prepare_finetuning
from bertsmith.finetuning.start_model import with_default_model
from bertsmith.inference.ranking import with_implied_ranking
from bertsmith.onnx_export.export import check_size
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.results import BuildResult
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
            options = with_implied_ranking(options)
            for_vectors = trains_embedder(options)
        if for_vectors:
            return _build_embedder(options, world)
        with world.share_errors(no_timeout=True):
            files = read_files(options)
            options = with_default_model(options, files)
            inputs = CompressionInputs.read(
                files, options, Schema(files.data.columns, files.data.task, layout=options.layout)
            )
        with Run("build", options, inputs.fingerprints(), BuildResult, OUTPUTS, world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):  # whatever compression would refuse is refused before fine-tuning
                model, datasets = prepare_finetuning(files, options, run.started_by)
                check_size(model, int8=False)
                compression = as_started(_compression_options(options), run.started_by)
                setup = prepare_compression(model, inputs, datasets, compression)
                if datasets.validation.targets is None:
                    check_drop_needs_no_labels(compression, setup.method)
            run.start()
            # Fine-tuning's last checkpoint stays until the end, so a run that resumes later takes no step here.
            teacher = finetune(model, datasets, options, run)
            world.run_on_first(lambda: teacher.write_model(run))  # usable while compression runs
            compressed = compress(setup.with_original(teacher.model), compression, run)
            return run.save(compressed and compressed.after_finetuning(teacher))


def _build_embedder(options: BuildOptions, world: World) -> BuildResult:
    with world.share_errors(no_timeout=True):
        files, options = embedder.read_files(options)
        compression = _compression_options(options)
        inputs = EmbedderInputs.read(compression)
    fingerprints = files.fingerprints() | {"compression": fingerprint([inputs.fingerprints()])}
    with Run("build", options, fingerprints, BuildResult, OUTPUTS, world) as run:
        if run.earlier_result:
            return run.earlier_result
        with world.share_errors(no_timeout=True):
            model, sets = embedder.prepare(files, options)
            check_size(model, int8=False)
            inputs.check(model, compression)
        run.start()
        teacher = embedder.finetune(model, sets, options, run)
        world.run_on_first(lambda: teacher.write_model(run))
        with world.share_errors(no_timeout=True):
            setup = inputs.prepare(teacher.model, compression)
        compressed = compress(setup, compression, run)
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
