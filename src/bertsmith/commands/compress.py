"""bertsmith compress"""

import logging
from dataclasses import replace

from bertsmith.commands.inputs import Files, Sets, with_length
from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.shrink import shrink
from bertsmith.commands.verb import verb
from bertsmith.data.examples import without_labels
from bertsmith.errors import InputError
from bertsmith.model.export import check_size
from bertsmith.model.folder import MODEL_FILES, Model, open_model
from bertsmith.options import CompressOptions
from bertsmith.results import CompressResult
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.training.hardware import choose_device

log = logging.getLogger(__name__)


@verb(CompressOptions)
def compress(options: CompressOptions) -> CompressResult:
    choose_device(options.device)
    model = open_model(options.model)
    model.classifier()  # refuses a model with no trained head
    check_size(model, int8=False)
    files = Files.read(options, model.manifest.known)
    if options.speedup is None and files.data.labels is None and not files.evaluations:
        raise InputError(
            f"{options.data} has no labels to measure a drop with. Give --label or --eval, or use --speedup."
        )
    with RunFolder("compress", options, files.fingerprints(), CompressResult, [*MODEL_FILES, ONNX_FILE]) as run:
        if run.earlier_result:
            return run.earlier_result
        model, sets = _prepare(model, files, options)
        run.start()
        with run.new_model() as folder:
            result = shrink(model, sets, options, folder)
        return run.finish(lambda: result)


def _prepare(model: Model, files: Files, options: CompressOptions) -> tuple[Model, Sets]:
    data, manifest = files.data, model.manifest
    if options.speedup and options.label is None and data.labels and not manifest.its_task().matches(data):
        files = replace(files, data=without_labels(data, "It holds none of the model's classes."))
    files.report_repeats()
    model = replace(model, manifest=replace(manifest, columns=manifest.columns or files.data.columns))
    model = with_length(model, options.max_length)
    held_out = files.held_out(manifest.held_out, options.seed)
    if held_out.rows and held_out is not manifest.held_out:
        log.warning(
            f"{model.name} may have been trained on the rows of {options.data}, which would hide what is lost. "
            "Give --eval with rows that it has not seen."
        )
    return model, Sets.encode(files, held_out, model, options.layout)
