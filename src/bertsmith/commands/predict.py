"""bertsmith predict"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.commands.load import load_parts
from bertsmith.commands.verb import verb
from bertsmith.data.chunks import as_they_arrive, in_chunks
from bertsmith.data.examples import Words, stream_texts
from bertsmith.errors import InputError
from bertsmith.options import PredictOptions
from bertsmith.report.predictions import WRITERS
from bertsmith.results import Answer
from bertsmith.runtime.files import atomic
from bertsmith.runtime.predictor import Predictor

log = logging.getLogger(__name__)


@verb(PredictOptions)
def predict(options: PredictOptions) -> list[Any]:
    return [prediction for chunk in stream(options) for prediction in chunk]


def stream(options: PredictOptions) -> Iterator[list[Answer]]:
    """In input order, a chunk at a time. The file at --out appears once all of it is written."""
    out = _checked_out(options)
    model = load_parts(options.model, options.backend, options.device, options.max_length)
    rows = stream_texts(options.data, options, model.manifest.known)
    texts = (row[0] if len(row) == 1 and not isinstance(row, Words) else row for row in rows)
    chunks = map(Predictor(model).predict, as_they_arrive(texts) if str(options.data) == "-" else in_chunks(texts))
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


def _checked_out(options: PredictOptions) -> Path | None:
    if options.out is None:
        return None
    out = Path(options.out)
    if out.suffix.lower() not in WRITERS or out.is_dir():
        raise InputError(f"--out {out} must be a file whose name ends in {' or '.join(WRITERS)}.")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(
            f"--out {out}: {out.parent} is not a folder that can be written to. Make it, or choose another."
        )
    if out.exists() and Path(options.data).exists() and out.samefile(options.data):
        raise InputError(f"--out {out} is the input. Choose another name.")
    if out.exists() and not options.overwrite:
        raise InputError(f"--out {out} exists. Choose another name, or add --overwrite.")
    return out
