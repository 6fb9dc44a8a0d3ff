"""bertsmith build"""

from bertsmith.commands.finetune import prepare, tune
from bertsmith.commands.inputs import Files, Sets
from bertsmith.commands.parallel import in_parallel
from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.shrink import shrink
from bertsmith.commands.verb import verb
from bertsmith.model.export import check_size
from bertsmith.model.folder import MODEL_FILES, Model
from bertsmith.options import BuildOptions
from bertsmith.results import BuildResult
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.training.metrics_log import METRICS_FILE


@verb(BuildOptions)
def build(options: BuildOptions) -> BuildResult:
    outputs = [*MODEL_FILES, METRICS_FILE, ONNX_FILE]
    return in_parallel("build", options, BuildResult, outputs, Files.read, _prepare, _build)


def _prepare(files: Files, options: BuildOptions) -> tuple[Model, Sets]:
    model, sets = prepare(files, options)
    check_size(model, int8=False)
    return model, sets


def _build(prepared: tuple[Model, Sets], options: BuildOptions, run: RunFolder[BuildResult]) -> BuildResult:
    # Training's last checkpoint stays until `finish`, so a run that resumes later than this takes no step here.
    model, tuning = tune(*prepared, options, run)

    def write() -> BuildResult:
        with run.new_model() as folder:  # usable while compression runs, and if it is interrupted
            model.save(folder)
        with run.new_model() as folder:
            return BuildResult(finetune=tuning, **vars(shrink(model, prepared[1], options, folder)))

    return run.finish(write)
