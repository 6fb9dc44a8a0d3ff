"""bertsmith compress"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.api.verb import verb
from bertsmith.compression.pipeline import shrink
from bertsmith.compression.recipe.file import RECIPE_FILE, read_recipe
from bertsmith.compression.setup import Parties, Sources, gather
from bertsmith.data.examples import without_labels
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import Files, Sets, with_length
from bertsmith.inference.hub import ONNX_FILE
from bertsmith.model.io.folder import MODEL_FILES, Model, open_model
from bertsmith.onnx_export.export import check_size
from bertsmith.options import CompressOptions, Location
from bertsmith.report.terminal import only_errors
from bertsmith.results import CompressResult
from bertsmith.runs.folder import DOCUMENTS, RunFolder
from bertsmith.runs.run import in_parallel
from bertsmith.training.device import choose_device
from bertsmith.training.metrics_log import METRICS_FILE, MetricsLog

log = logging.getLogger(__name__)

OUTPUTS = [*MODEL_FILES, METRICS_FILE, ONNX_FILE, RECIPE_FILE, *DOCUMENTS]


def recipes_options(given: dict[str, Any]) -> dict[str, Any]:
    """The training options that --recipe sets, as far as `given` leaves them open."""
    if not isinstance(path := given.get("recipe"), Location):
        return {}
    with only_errors():  # it is read again with the other inputs
        options = dict(read_recipe(Path(path)).training)
    on_cpu = choose_device(str(given.get("device", "auto"))).type == "cpu"
    if options.get("precision") == "fp16" and "precision" not in given and on_cpu:
        log.warning(f"{path} asks for fp16, which needs a GPU. On this CPU, training is in fp32.")
        del options["precision"]
    return options


@verb(CompressOptions, defaults=recipes_options)
def compress(options: CompressOptions) -> CompressResult:
    return in_parallel("compress", options, CompressResult, OUTPUTS, _read, _prepare, _compress)


@dataclass(frozen=True)
class _Inputs:
    model: Model
    sources: Sources

    def fingerprints(self) -> dict[str, Any]:
        return self.sources.fingerprints()


def _read(options: CompressOptions) -> _Inputs:
    model = open_model(options.model)
    model.classifier()  # refuses a model with no trained head
    check_size(model, int8=False)
    files = Files.read(options, model.manifest.known, labelled="others")
    known = replace(model.manifest.known, columns=files.data.columns)
    return _Inputs(model, Sources.read(files, options, known))


def _prepare(inputs: _Inputs, options: CompressOptions) -> Parties:
    model, files = inputs.model, inputs.sources.files
    data, manifest = files.data, model.manifest
    if options.seeks_drop and data.labels is None and not files.evaluations:
        raise InputError(
            f"{options.data} has no labels to measure a drop with. Give --label or --eval, or use --speedup."
        )
    if not options.seeks_drop and options.label is None and data.labels and not manifest.its_task().matches(data):
        files = replace(files, data=without_labels(data, "It holds none of the model's classes."))
    files.report_repeats()
    model = replace(model, manifest=replace(manifest, columns=manifest.columns or files.data.columns))
    model = with_length(model, options.max_length)
    files.warn_if_trained_on(model)
    sets = Sets.encode(files, model, options.layout, options.seed)
    if not sets.split.unseen:
        log.warning(
            f"{model.name} may have been trained on the rows of {options.data}, which would hide what is lost. "
            "Give --eval with rows that it has not seen."
        )
    return gather(model, replace(inputs.sources, files=files), sets, options)


def _compress(parties: Parties, options: CompressOptions, run: RunFolder[CompressResult]) -> CompressResult:
    run.start()
    shipment = shrink(parties, options, run, MetricsLog(run.path, run.world))

    def write() -> CompressResult:
        assert shipment
        return shipment.write(run, options.model)

    return run.finish(write)
