"""bertsmith build"""

from bertsmith.commands.finetune import prepare, tune
from bertsmith.commands.inputs import Files
from bertsmith.commands.run_folder import RunFolder
from bertsmith.commands.shrink import shrink
from bertsmith.commands.verb import verb
from bertsmith.model.export import check_size
from bertsmith.options import BuildOptions
from bertsmith.results import BuildResult
from bertsmith.runtime.hub import ONNX_FILE
from bertsmith.training.metrics_log import METRICS_FILE


@verb(BuildOptions)
def build(options: BuildOptions) -> BuildResult:
    files = Files.read(options)
    with RunFolder("build", options, files.fingerprints(), BuildResult, [METRICS_FILE, ONNX_FILE]) as run:
        if run.earlier_result:
            return run.earlier_result
        model, sets = prepare(files, options)
        check_size(model, int8=False)
        # Training's last checkpoint stays until `finish`, so a run that resumes later than this takes no step here.
        model, tuning = tune(model, sets, options, run)
        with run.new_model() as folder:  # usable while compression runs, and if it is interrupted
            model.save(folder)
        with run.new_model() as folder:
            shrunk = shrink(model, sets, options, folder)
        return run.finish(BuildResult(finetune=tuning, **vars(shrunk)))
