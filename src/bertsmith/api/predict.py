"""bertsmith predict"""

import logging
import os
from collections.abc import Iterator
from typing import Any

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.data.batching import as_they_arrive, in_chunks
from bertsmith.data.examples import TextRow, Words, stream_rows
from bertsmith.data.formats.files import disk_path
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.predictor import Chunk, predict_chunks
from bertsmith.inference.writers import WRITERS, check_out_path
from bertsmith.options import PredictOptions
from bertsmith.results import Answer

log = logging.getLogger(__name__)


@verb(PredictOptions)
def predict(options: PredictOptions) -> list[Any]:
    return [prediction for chunk in stream(options) for prediction in chunk]


def stream(options: PredictOptions) -> Iterator[list[Answer]]:
    """Yield the predictions in input order, a chunk at a time. The file at --out appears once it is complete."""
    out = None if options.out is None else check_out_path(options.out, options, WRITERS)
    bulk = str(options.data) != "-"
    if bulk and not os.path.exists(disk_path(options.data)):  # noqa: PTH110 (Path raises on a long sentence)
        raise InputError(
            f"Cannot find {options.data}. Check the path. To answer a text, pipe it in and give - as DATA."
        )
    model = load_model(options.model, options.backend, options.device, options.max_length, bulk=bulk)
    rows = stream_rows(options.data, options, model.manifest.schema)
    texts = map(_to_chunk, in_chunks(rows) if bulk else as_they_arrive(rows))
    chunks = predict_chunks(model, model.manifest.make_task(), texts, prefetch=bulk)
    if out is None:
        yield from chunks
        return
    count = 0
    with atomic(out) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        write = WRITERS[out.suffix.lower()](file, model.manifest.task)
        for chunk in chunks:
            write(chunk)
            count += len(chunk)
            yield chunk
    log.info(f"Wrote {count:,} predictions to {out}")


def _to_chunk(rows: list[TextRow]) -> Chunk:
    texts = [text[0] if len(text) == 1 and not isinstance(text, Words) else text for text, _, _ in rows]
    return Chunk(texts, lambda index: rows[index].place)
