"""bertsmith build"""

import logging
from dataclasses import dataclass, fields

from bertsmith.api.compress import OUTPUTS, recipes_options
from bertsmith.api.finetune import prepare, read_files, tune
from bertsmith.api.verb import resolve, verb
from bertsmith.compression.pipeline import shrink
from bertsmith.compression.setup import Parties, Sources, gather
from bertsmith.data.schema.opening import Known
from bertsmith.finetuning.datasets import Sets
from bertsmith.finetuning.start_model import with_default_model
from bertsmith.model.io.folder import Model
from bertsmith.onnx_export.export import check_size
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.report.terminal import only_errors
from bertsmith.results import BuildResult
from bertsmith.runs.folder import RunFolder
from bertsmith.runs.run import in_parallel
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)

# These shape fine-tuning alone. The recovery has its own defaults for them, or a recipe's.
OF_TUNING = {
    "epochs", "steps", "minutes", "lr", "schedule", "warmup", "weight_decay", "layer_decay", "no_bias_correction",
    "clip", "dropout", "eval_every", "patience", "config",
}  # fmt: skip


@verb(BuildOptions)
def build(options: BuildOptions) -> BuildResult:
    return in_parallel("build", options, BuildResult, OUTPUTS, _read, _prepare, _build, _complete)


@dataclass(frozen=True)
class _Prepared:
    model: Model
    sets: Sets
    sources: Sources
    recovery: CompressOptions

    def parties(self, model: Model) -> Parties:
        sets = self.sets
        if model.manifest.split_text:  # compression takes each text once, without the extra cuts
            with only_errors():
                sets = Sets.encode(self.sources.files, model, self.recovery.layout, sets.split)
        return gather(model, self.sources, sets, self.recovery)


def _read(options: BuildOptions) -> Sources:
    files = read_files(options)
    return Sources.read(files, options, Known(files.data.columns, files.data.task, layout=options.layout))


def _complete(options: BuildOptions, sources: Sources) -> BuildOptions:
    return with_default_model(options, sources.files)


def _prepare(sources: Sources, options: BuildOptions) -> _Prepared:
    prepared = _Prepared(*prepare(sources.files, options), sources, _recovery(options))
    check_size(prepared.model, int8=False)
    with only_errors():  # whatever compression would refuse is refused before fine-tuning
        prepared.parties(prepared.model)
    return prepared


def _recovery(options: BuildOptions) -> CompressOptions:
    """A recipe is about the recovery alone, so there it wins over the flags that the two parts would share."""
    shared = {each.name: getattr(options, each.name) for each in fields(CompressOptions) if each.name not in OF_TUNING}
    own = recipes_options({"recipe": options.recipe, "device": options.device})
    if options.compress_steps is not None or options.compress_minutes:
        own |= {"epochs": None, "steps": options.compress_steps, "minutes": options.compress_minutes}
    if own.pop("exchange", options.exchange) != options.exchange:
        log.warning("In build, --exchange holds for both parts. That of the recipe is not used.")
    return resolve(CompressOptions, shared | own)


def _build(prepared: _Prepared, options: BuildOptions, run: RunFolder[BuildResult]) -> BuildResult:
    # Training's last checkpoint stays until `finish`, so a run that resumes later than this takes no step here.
    tuned = tune(prepared.model, prepared.sets, options, run)
    run.world.from_first(lambda: tuned.save(run, options))  # usable while compression runs, and if it is interrupted
    lines = MetricsLog(run.path, run.world)
    lines.take_up_file()
    shipment = shrink(prepared.parties(tuned.model), prepared.recovery, run, lines)

    def write() -> BuildResult:
        assert shipment
        start = None if options.from_scratch else options.model
        return BuildResult(**vars(shipment.write(run, start, tuned.result)), finetune=tuned.result)

    return run.finish(write)
