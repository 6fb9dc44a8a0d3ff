"""bertsmith compress"""

import logging
from dataclasses import replace

from bertsmith.commands.inputs import Files, Sets, with_length
from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.shrink import shrink
from bertsmith.commands.verb import verb
from bertsmith.data.labels import matches
from bertsmith.errors import InputError
from bertsmith.model.export import check_size
from bertsmith.model.folder import open_model
from bertsmith.options import CompressOptions
from bertsmith.results import CompressResult
from bertsmith.runtime.hub import ONNX_FILE, locate
from bertsmith.runtime.manifest import read_manifest
from bertsmith.training.hardware import choose_device

log = logging.getLogger(__name__)


@verb(CompressOptions)
def compress(options: CompressOptions) -> CompressResult:
    choose_device(options.device)
    manifest = read_manifest(locate(options.model))
    files = Files.read(options, manifest.columns if manifest else None)
    if options.speedup is None and files.data.labels is None and not files.evaluations:
        raise InputError(
            f"{options.data} has no labels to measure a drop with. Give --label or --eval, or use --speedup."
        )
    with RunFolder("compress", options, files.fingerprints(), CompressResult, [ONNX_FILE]) as run:
        if run.earlier_result:
            return run.earlier_result

        model = with_length(open_model(options.model), options.max_length, files.data.columns)
        model.classifier()  # refuses a model with no trained head
        check_size(model, int8=False)
        if options.speedup and options.label is None:
            files = _without_unrelated_labels(files, model.manifest.labels)
        model = replace(model, manifest=replace(model.manifest, columns=model.manifest.columns or files.data.columns))
        held_out = files.held_out(model.manifest.held_out, options.seed)
        if held_out.rows and held_out is not model.manifest.held_out:
            log.warning(
                f"{model.name} may have been trained on the rows of {options.data}, which would hide the accuracy lost. "
                "Give --eval with rows that it has not seen."
            )
        sets = Sets.encode(files, held_out, model)
        run.start()
        return run.finish(shrink(model, sets, options, run.path))


def _without_unrelated_labels(files: Files, classes: list[str]) -> Files:
    """--speedup needs no labels, so a column that only looked like the model's must not stop it."""
    data = files.data
    if data.labels is None or matches(data, classes):
        return files
    log.warning(f"The column {data.columns.label!r} holds none of the model's classes, and is not used.")
    return replace(files, data=replace(data, labels=None, columns=replace(data.columns, label=None)))
