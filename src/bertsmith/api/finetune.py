"""bertsmith finetune"""

from bertsmith.api.verb import verb
from bertsmith.distributed.world import World
from bertsmith.finetuning import pipeline
from bertsmith.finetuning.embedder import pipeline as embedder
from bertsmith.finetuning.embedder.files import trains_embedder
from bertsmith.finetuning.start_model import with_default_model
from bertsmith.inference.ranking import with_implied_ranking
from bertsmith.model.io.folder import MODEL_FILES
from bertsmith.options import FinetuneOptions
from bertsmith.results import FinetuneResult
from bertsmith.runs.folder import DOCUMENTS
from bertsmith.runs.run import Run, join_processes
from bertsmith.training.metrics_log import METRICS_FILE

OUTPUTS = [*MODEL_FILES, METRICS_FILE, *DOCUMENTS]


@verb(FinetuneOptions)
def finetune(options: FinetuneOptions) -> FinetuneResult:
    with join_processes("finetune", options) as world:
        with world.share_errors(no_timeout=True):
            options = with_implied_ranking(options)
            for_vectors = trains_embedder(options)
        if for_vectors:
            return _finetune_embedder(options, world)
        with world.share_errors(no_timeout=True):
            files = pipeline.read_files(options)
            options = with_default_model(options, files)
        with Run("finetune", options, files.fingerprints(), FinetuneResult, OUTPUTS, world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):
                model, datasets = pipeline.prepare(files, options, run.started_by)
            del files  # the texts are many times the size of their tokens
            run.start()
            return run.save(pipeline.finetune(model, datasets, options, run))


def _finetune_embedder(options: FinetuneOptions, world: World) -> FinetuneResult:
    with world.share_errors(no_timeout=True):
        files, options = embedder.read_files(options)
    with Run("finetune", options, files.fingerprints(), FinetuneResult, OUTPUTS, world) as run:
        if run.earlier_result:
            return run.earlier_result
        with world.share_errors(no_timeout=True):
            model, sets = embedder.prepare(files, options)
        run.start()
        return run.save(embedder.finetune(model, sets, options, run))
