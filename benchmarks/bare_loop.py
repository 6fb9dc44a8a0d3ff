"""A tuned loop from a CSV file to a classifier's answers, without bertsmith: python bare_loop.py MODEL DATA OUT

It needs tokenizers 1.0, takes the text from the last column, and checks nothing.
"""

import csv
import gc
import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

CHUNK_ROWS, BATCH_TOKENS = 4096, 4096

Batch = tuple[np.ndarray, Future[list[np.ndarray]]]  # its rows in the chunk, and their logits


def main(folder: Path, data: Path, out: Path) -> None:
    gc.disable()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.enable_mem_pattern = 1, False
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    names = [each.name for each in session.get_inputs()]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    id2label = json.loads((folder / "config.json").read_bytes())["id2label"]
    labels = [id2label[str(index)] for index in range(len(id2label))]
    pool = ThreadPoolExecutor(int(os.environ["OMP_NUM_THREADS"]))

    def submit(rows: list[list[str]]) -> Iterator[Batch]:
        ids = [row.ids for row in tokenizer.encode_batch([row[-1] for row in rows], padding=None)]
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        flat, starts = np.fromiter(chain.from_iterable(ids), np.int64), lengths.cumsum() - lengths
        order = np.argsort(-lengths)
        while len(order):
            columns = np.arange(lengths[order[0]])
            batch, order = np.split(order, [max(1, BATCH_TOKENS // len(columns))])
            mask = (columns < lengths[batch, None]).astype(np.int64)
            padded = flat[(starts[batch, None] + columns) * mask]
            feed = {"input_ids": padded, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
            yield batch, pool.submit(session.run, None, {name: feed[name] for name in names})

    def write(rows: list[list[str]], batches: list[Batch]) -> None:
        logits = np.empty((len(rows), len(labels)), np.float32)
        for batch, future in batches:
            logits[batch] = future.result()[0]
        scores = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        answers = zip(logits.argmax(1).tolist(), scores.tolist(), rows, strict=True)
        writer.writerows([(labels[best], f"{score:.6f}", *row) for best, score, row in answers])

    with data.open(newline="", encoding="utf-8") as source, out.open("w", newline="", encoding="utf-8") as target:
        reader, writer, running = csv.reader(source), csv.writer(target), None
        writer.writerow(["label", "score", *next(reader)])
        while rows := list(islice(reader, CHUNK_ROWS)):
            earlier, running = running, (rows, list(submit(rows)))
            if earlier:
                write(*earlier)
        if running:
            write(*running)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
