"""bertsmith embed: write a vector for each row of a file."""

from bertsmith.api.verb import verb
from bertsmith.inference.vector_files import WRITERS
from bertsmith.inference.writers import check_out_path
from bertsmith.options import EmbedOptions
from bertsmith.pretraining.embedding import load_embedder, open_texts, write_vectors
from bertsmith.results import EmbedResult


@verb(EmbedOptions)
def embed(options: EmbedOptions) -> EmbedResult:
    out = check_out_path(options.out, options, WRITERS)
    embedder = load_embedder(options)
    with open_texts(embedder, options) as (table, text_columns, rows):
        count = write_vectors(embedder, table, text_columns, rows, out, options)
    return EmbedResult(examples=count, dimensions=embedder.network.dimensions, pooling=embedder.network.pooling)
