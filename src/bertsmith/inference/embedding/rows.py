"""Embeds the rows of a file: chooses the prompt, reads the texts, and writes the vectors."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from bertsmith.data.coverage import SAMPLE_ROWS, check_readable, sample_words
from bertsmith.data.examples import TextRow, Words, open_rows
from bertsmith.data.formats.table import Table, format_count
from bertsmith.data.schema.opening import Schema
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.data.tokens import limit_length
from bertsmith.errors import InputError
from bertsmith.inference.embedding.files import EMBEDDING, WRITERS, rows_writer
from bertsmith.inference.embedding.vectors import embed_chunks, embedding_settings, named_prompts
from bertsmith.inference.files import atomic
from bertsmith.inference.inputs import in_large_chunks
from bertsmith.inference.manifest import Manifest
from bertsmith.inference.predictor import Chunk, LoadedModel
from bertsmith.inference.writers import check_free
from bertsmith.options import DataOptions, EmbedOptions
from bertsmith.report.terminal import SECONDS_BETWEEN_LINES

log = logging.getLogger(__name__)

Embedded = Iterator[tuple[list[TextRow], np.ndarray]]  # chunks of rows, each with its vectors


def choose_prompt(manifest: Manifest, options: EmbedOptions) -> str:
    settings = replace(embedding_settings(manifest), prompts=named_prompts(manifest))
    if options.prompt is not None:
        return options.prompt
    name = options.prompt_name or settings.default_prompt_name
    if name is None:
        if names := [name for name, prompt in settings.prompts.items() if prompt]:
            log.info(f"{options.model} has no default prompt. --prompt-name chooses one of: {', '.join(names)}.")
        return ""
    if name not in settings.prompts:
        known = f"Give --prompt-name one of {', '.join(settings.prompts)}"
        raise InputError(f"{options.model} has no prompt named {name}. {known}, or give the text as --prompt.")
    return settings.prompts[name]


@contextmanager
def open_texts(
    model: LoadedModel, schema: Schema, options: EmbedOptions
) -> Iterator[tuple[Table, list[int], Iterator[TextRow]]]:
    """Yield DATA's table, its text columns and its rows, after checking that the tokenizer covers the first rows."""
    reading = DataOptions(text=options.text, no_header=options.no_header, encoding=options.encoding)
    with open_rows(options.data, reading, schema) as (table, text_columns, rows):
        limit_length(model.tokenizer, model.manifest.max_length, pair=len(text_columns) == 2)
        head = list(islice(rows, SAMPLE_ROWS))
        words = sample_words([row.text for row in head])
        check_readable(str(options.model), model.tokenizer, table.source, words, flag="")
        yield table, text_columns, chain(head, rows)


def embed_rows(model: LoadedModel, rows: Iterator[TextRow], prompt: str) -> Embedded:
    """Yield chunks of rows with their vectors, and log the progress."""
    unanswered: deque[list[TextRow]] = deque()

    def read() -> Iterator[Chunk]:
        for chunk in in_large_chunks(rows):
            unanswered.append(chunk)
            yield Chunk.of(
                [row._replace(text=(" ".join(row.text),)) if isinstance(row.text, Words) else row for row in chunk]
            )

    count, last_logged = 0, time.monotonic()
    for vectors in embed_chunks(model, read(), prompt):
        yield unanswered.popleft(), vectors
        count += len(vectors)
        if time.monotonic() - last_logged >= SECONDS_BETWEEN_LINES:
            last_logged = time.monotonic()
            log.info(f"Embedded {format_count(count, 'row')} so far")


def write_vectors(
    embedded: Embedded, dimensions: int, table: Table, text_columns: list[int], out: Path, options: EmbedOptions
) -> int:
    """Write the vectors a chunk at a time, with their rows' other columns, and return how many there were."""
    vectors_only = out.suffix.lower() == ".npy"
    others = OtherColumns(table, text_columns, taken=() if vectors_only else (EMBEDDING,))
    sidecar = _choose_sidecar(out, others, options) if vectors_only else None
    files = [(WRITERS[out.suffix.lower()], out), *([(rows_writer, sidecar)] if sidecar else [])]
    count = 0
    with ExitStack() as stack:
        # All files are complete and closed before the first is renamed.
        partials = [(writer, stack.enter_context(atomic(path))) for writer, path in files]
        writes = [stack.enter_context(writer(path, others, dimensions)) for writer, path in partials]
        for chunk, vectors in embedded:
            for write in writes:
                write(chunk, vectors)
            count += len(chunk)
    also = f", and the other columns to {sidecar}" if sidecar else ""
    log.info(f"Wrote {format_count(count, 'vector')} to {out}{also}")
    return count


def _choose_sidecar(out: Path, others: OtherColumns, options: EmbedOptions) -> Path | None:
    """Return the CSV file for the columns that a .npy file cannot hold, if there are any."""
    path = out.with_suffix(".rows.csv")
    if others.names:
        check_free(path, f"--out {out} puts the other columns in {path}, which", options)
        return path
    if path.exists():
        log.warning(f"{path} is left as it is, and does not describe these rows: they have no other columns.")
    return None
