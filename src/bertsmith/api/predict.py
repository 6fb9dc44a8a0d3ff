"""bertsmith predict"""

import logging
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from bertsmith.api.load import load_model
from bertsmith.api.verb import verb
from bertsmith.data.batching import as_they_arrive
from bertsmith.data.examples import TextRow
from bertsmith.data.formats.files import disk_path
from bertsmith.data.schema.other_columns import OtherColumns
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.inputs import in_large_chunks, stream_table
from bertsmith.inference.predictor import Chunk, choose_answers, predict_chunks
from bertsmith.inference.writers import WRITERS, check_out_path
from bertsmith.options import PredictOptions
from bertsmith.results import Answer, Predictions

log = logging.getLogger(__name__)

PLAIN_NAMES = ["text", "text_pair"]  # for a file that is one text or pair a line


@verb(PredictOptions)
def predict(options: PredictOptions) -> Predictions:
    return Predictions(chain.from_iterable(stream(options)))


def stream(options: PredictOptions) -> Iterator[list[Answer]]:
    """Yield the predictions in input order, a chunk at a time. The file at --out appears once it is complete."""
    out = None if options.out is None else check_out_path(options.out, options, WRITERS)
    bulk = str(options.data) != "-"
    if bulk and not os.path.exists(disk_path(options.data)):  # noqa: PTH110 (Path raises on a long sentence)
        raise InputError(
            f"Cannot find {options.data}. Check the path. To answer a text, pipe it in and give - as DATA."
        )
    model = load_model(options.model, options.backend, options.device, options.max_length, bulk=bulk)
    task = model.manifest.make_task()
    decode, fields = choose_answers(task, options.top_k)
    table, rows = stream_table(options.data, options, model.manifest.schema)
    unanswered: deque[list[TextRow]] = deque()

    def read() -> Iterator[Chunk]:
        for chunk in in_large_chunks(rows) if bulk else as_they_arrive(rows):
            unanswered.append(chunk)
            yield Chunk.of(chunk)

    chunks = predict_chunks(model, task, read(), prefetch=bulk, decode=decode)
    answered = ((unanswered.popleft(), answers) for answers in chunks)
    if out is None:
        yield from (answers for _, answers in answered)
        return
    named = replace(table, names=PLAIN_NAMES[: len(table.names)]) if table.plain else table
    columns, count = OtherColumns(named, (), taken=fields), 0
    with atomic(out) as partial, WRITERS[out.suffix.lower()](partial, fields, columns) as write:
        for chunk, answers in answered:
            write(chunk, answers)
            count += len(chunk)
            yield answers
    log.info(f"Wrote {count:,} predictions to {out}")
