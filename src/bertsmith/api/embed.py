"""bertsmith embed: a vector for each row, in a file or in memory."""

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.choices import Backend
from bertsmith.data.schema.opening import Schema
from bertsmith.flags import as_list
from bertsmith.inference.embedding.files import WRITERS
from bertsmith.inference.embedding.rows import choose_prompt, embed_rows, open_texts, write_vectors
from bertsmith.inference.embedding.vectors import embedding_settings, for_side, join_vectors
from bertsmith.inference.hub import locate, pinned_commits
from bertsmith.inference.manifest import read_manifest
from bertsmith.inference.writers import check_out_path
from bertsmith.options import EmbedOptions
from bertsmith.registry import DEFAULT_TASK, TASKS, VECTOR_TASK, LabelKind
from bertsmith.results import EmbedResult
from bertsmith.tasks.embedding.settings import QUERY


@verb(EmbedOptions)
def embed(options: EmbedOptions) -> EmbedResult:
    out = None if options.out is None else check_out_path(options.out, options, WRITERS)
    backend: Backend | None = None if options.device in ("auto", "cpu") else "torch"
    with pinned_commits({}):
        model = load_model(
            options.model,
            backend,
            options.device,
            options.max_length,
            bulk=True,
            task=VECTOR_TASK,
            pooling=options.pooling,
        )
        schema = _input_schema(options)
    settings, vectors = embedding_settings(model.manifest), None
    prompt, model = choose_prompt(model.manifest, options), for_side(model, query=options.prompt_name in QUERY)
    with open_texts(model, schema, options) as (table, text_columns, rows):
        embedded = embed_rows(model, rows, prompt)
        if out is None:
            count = len(vectors := join_vectors((each for _, each in embedded), settings.dimensions))
        else:
            count = write_vectors(embedded, settings.dimensions, table, text_columns, out, options)
    pooling = options.pooling or settings.pooling
    return EmbedResult(examples=count, dimensions=settings.dimensions, pooling=pooling, vectors=vectors)


def _input_schema(options: EmbedOptions) -> Schema:
    """Use a trained model's columns only as a default: without its head, it takes one text as well as a pair."""
    given, folder = as_list(options.text), locate(options.model)
    if manifest := read_manifest(folder):
        task, columns = manifest.task, None if given or manifest.embedding else manifest.columns
    else:
        from bertsmith.model.io.config import read_config  # it imports torch, as the model itself has

        task, columns = read_config(folder, str(options.model)).task, None
    return Schema(columns, task if TASKS[task] is LabelKind.TAGS and len(given) < 2 else DEFAULT_TASK)
