"""bertsmith profile"""

from bertsmith.api.verb import verb
from bertsmith.errors import InputError
from bertsmith.finetuning.start_model import with_default_model
from bertsmith.options import ProfileOptions
from bertsmith.profiling import pipeline
from bertsmith.results import ProfileResult
from bertsmith.runs.folder import REPORT_FILE, TIMINGS_FILE
from bertsmith.runs.run import Run, join_processes


@verb(ProfileOptions)
def profile(options: ProfileOptions) -> ProfileResult:
    if options.data is None and options.length is None:
        raise InputError("Give DATA, the file to be trained on, or --length for made-up rows.")
    pipeline.exchanges_to_time(options)
    with join_processes("profile", options) as world:
        with world.share_errors(no_timeout=True):
            inputs = pipeline.read_inputs(options)
            options = with_default_model(options, inputs.files)
        with Run("profile", options, inputs.fingerprints(), ProfileResult, [REPORT_FILE, TIMINGS_FILE], world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):
                model, datasets = pipeline.prepare(inputs, options)
            run.start()
            return run.save(pipeline.profile(model, datasets, options, world))
