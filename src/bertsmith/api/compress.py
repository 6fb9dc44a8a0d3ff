"""bertsmith compress"""

from bertsmith.api.verb import verb
from bertsmith.compression import pipeline
from bertsmith.compression.embedding.inputs import EmbedderInputs
from bertsmith.compression.inputs import as_started, open_original, read_inputs, recipes_options, tokenize_inputs
from bertsmith.compression.output import OUTPUTS
from bertsmith.compression.setup import prepare
from bertsmith.inference.ranking import with_implied_ranking
from bertsmith.options import CompressOptions
from bertsmith.results import CompressResult
from bertsmith.runs.run import Run, join_processes


@verb(CompressOptions, defaults=recipes_options)
def compress(options: CompressOptions) -> CompressResult:
    with join_processes("compress", options) as world:
        with world.share_errors(no_timeout=True):
            options = with_implied_ranking(options)
            model = open_original(options.model, options.task)
            inputs = EmbedderInputs.read(options) if model.manifest.embedding else read_inputs(model, options)
        with Run("compress", options, inputs.fingerprints(), CompressResult, OUTPUTS, world) as run:
            if run.earlier_result:
                return run.earlier_result
            options = as_started(options, run.started_by)
            with world.share_errors(no_timeout=True):
                if isinstance(inputs, EmbedderInputs):
                    setup = inputs.prepare(model, options)
                else:
                    setup = prepare(*tokenize_inputs(model, inputs, options, run.started_by), options)
            run.start()
            return run.save(pipeline.compress(setup, options, run))
