"""Turns texts into vectors, through either backend and in the batches that prediction uses."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from bertsmith.data.batching import CHUNK_ROWS
from bertsmith.errors import InputError
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.predictor import Chunk, CutRows, LoadedModel, predict_chunks
from bertsmith.tasks.embedding.settings import QUERY, EmbeddingSettings
from bertsmith.tasks.embedding.task import Embedding

FIRST_CHUNK_ROWS = 256  # the other cores are idle until it is tokenized


def embedding_settings(manifest: Manifest) -> EmbeddingSettings:
    """Return an embedder's settings, and refuse any other model."""
    if not manifest.embedding:
        raise InputError(
            f"This model is for {manifest.task}, and gives no vectors. For those of its encoder, load it with "
            'task="embedding", or write them a graph: bertsmith export MODEL --task embedding --out DIR'
        )
    return manifest.embedding


def has_query_side(manifest: Manifest) -> bool:
    """Tell whether a student answers the model's queries."""
    return bool(manifest.student and manifest.student.queries_only)


def for_side(model: LoadedModel, *, query: bool) -> LoadedModel:
    """Return the model as it answers queries, or other texts."""
    if not (query and has_query_side(model.manifest)):
        return model
    return model._replace(network=cast(Any, model.network).for_queries())  # a `Session`, or PyTorch's `TwoSided`


def named_prompts(manifest: Manifest) -> dict[str, str]:
    """Return the prompts that can be asked for. "query" is always one, so that a caller need not know of a student."""
    settings = embedding_settings(manifest)
    names = [name for name in QUERY if has_query_side(manifest) or name not in settings.prompts]
    return {**settings.prompts, **dict.fromkeys(names, settings.search_prompt(query=True))}


def embed_chunks(
    model: LoadedModel, chunks: Iterable[Chunk], prompt: str, cuts: CutRows | None = None
) -> Iterator[np.ndarray]:
    """Yield each chunk's vectors [rows, dimensions]. The next chunk is read and tokenized while the model runs."""
    task, unanswered = Embedding.of(embedding_settings(model.manifest), prompt), []

    def remember(chunk: Chunk) -> Chunk:
        unanswered.append(chunk)
        return chunk

    answers = predict_chunks(model, task, map(remember, chunks), prefetch=True, decode=lambda x, *_: [x], cuts=cuts)
    for (vectors,) in answers:
        place = unanswered.pop(0).place
        if not (finite := np.isfinite(vectors).all(1)).all():
            raise InputError(f"{place(int(finite.argmin()))}: the model's vector is not finite. Train the model again.")
        yield vectors


def embed_texts(
    model: LoadedModel, texts: Iterable[object], *, query: bool = False, cuts: CutRows | None = None
) -> np.ndarray:
    """Return the vectors [texts, dimensions] of documents, or of queries."""
    settings, rows, model = embedding_settings(model.manifest), list(texts), for_side(model, query=query)

    def chunk(start: int, end: int) -> Chunk:
        return Chunk(rows[start:end], lambda index: f"Text {start + index + 1}")

    starts = [0, *range(FIRST_CHUNK_ROWS, len(rows) - FIRST_CHUNK_ROWS // 2, CHUNK_ROWS)] if rows else []
    chunks = map(chunk, starts, [*starts[1:], len(rows)])
    return join_vectors(embed_chunks(model, chunks, settings.search_prompt(query=query), cuts), settings.dimensions)


def join_vectors(chunks: Iterable[np.ndarray], dimensions: int) -> np.ndarray:
    return np.concatenate([np.empty((0, dimensions), np.float32), *chunks], dtype=np.float32)
