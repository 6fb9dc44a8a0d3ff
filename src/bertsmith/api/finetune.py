"""bertsmith finetune, whose three steps `build` takes too. An embedder has its own form of each."""

from typing import Any, TypeVar

from bertsmith.api.verb import verb
from bertsmith.finetuning import pipeline
from bertsmith.finetuning.datasets import DataFiles, Datasets
from bertsmith.finetuning.embedder import pipeline as embedder
from bertsmith.finetuning.embedder.files import SearchFiles, with_search_task
from bertsmith.finetuning.start_model import with_default_model
from bertsmith.model.io.folder import MODEL_FILES, Model
from bertsmith.options import FinetuneOptions
from bertsmith.registry import gives_vectors
from bertsmith.results import FinetuneResult
from bertsmith.runs.folder import DOCUMENTS, RunFolder
from bertsmith.runs.run import Run, join_processes
from bertsmith.training.metrics_log import METRICS_FILE

Options = TypeVar("Options", bound=FinetuneOptions)
Files = DataFiles | SearchFiles
Sets = Datasets | embedder.SearchSets

OUTPUTS = [*MODEL_FILES, METRICS_FILE, *DOCUMENTS]


@verb(FinetuneOptions)
def finetune(options: FinetuneOptions) -> FinetuneResult:
    with join_processes("finetune", options) as world:
        with world.share_errors(no_timeout=True):
            files, options = read_files(options)
        with Run("finetune", options, files.fingerprints(), FinetuneResult, OUTPUTS, world) as run:
            if run.earlier_result:
                return run.earlier_result
            with world.share_errors(no_timeout=True):
                model, sets = prepare(files, options, run.started_by)
            del files  # the texts are many times the size of their tokens
            run.start()
            return run.save(train(model, sets, options, run))


def read_files(options: Options) -> tuple[Files, Options]:
    """Read DATA and the other files, and fill in the --task and --model that they imply."""
    if gives_vectors((options := with_search_task(options)).task):
        return embedder.read_files(options)
    files = pipeline.read_files(options)
    return files, with_default_model(options, files)


def prepare(files: Files, options: FinetuneOptions, started_by: str) -> tuple[Model, Sets]:
    if isinstance(files, SearchFiles):
        return embedder.prepare(files, options)
    return pipeline.prepare(files, options, started_by)


def train(
    model: Model, sets: Sets, options: FinetuneOptions, run: RunFolder[Any]
) -> pipeline.FinetunedModel | embedder.TunedEmbedder:
    if isinstance(sets, embedder.SearchSets):
        return embedder.finetune(model, sets, options, run)
    return pipeline.finetune(model, sets, options, run)
