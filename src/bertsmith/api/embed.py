"""bertsmith embed: a vector for each row, in a file or in memory."""

from bertsmith.api.verb import verb
from bertsmith.inference.vector_files import WRITERS
from bertsmith.inference.writers import check_out_path
from bertsmith.options import EmbedOptions
from bertsmith.pretraining.embedding import gather_vectors, load_embedder, open_texts, write_vectors
from bertsmith.results import EmbedResult


@verb(EmbedOptions)
def embed(options: EmbedOptions) -> EmbedResult:
    out = None if options.out is None else check_out_path(options.out, options, WRITERS)
    embedder, vectors = load_embedder(options), None
    with open_texts(embedder, options) as (table, text_columns, rows):
        if out is None:
            count = len(vectors := gather_vectors(embedder, table, rows))
        else:
            count = write_vectors(embedder, table, text_columns, rows, out, options)
    network = embedder.network
    return EmbedResult(examples=count, dimensions=network.dimensions, pooling=network.pooling, vectors=vectors)
