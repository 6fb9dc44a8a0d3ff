"""`predict` beside bare ONNX Runtime loops, and its start-up."""

import csv
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

import bertsmith
from benchmarks import common
from benchmarks.common import BATCH_SIZE, SST2_MODEL, data, read, table
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.inference.cores import usable_cores
from bertsmith.model.io.folder import open_model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

TINY_MODEL = "google/bert_uncased_L-2_H-128_A-2"
DEV = "glue/SST-2/dev.tsv"
ROUNDS = 3
BATCH_TOKENS = 1024

Feed = dict[str, np.ndarray]


def run(scratch: Path) -> str:
    whole = _export(SST2_MODEL, scratch / "whole")
    models = {
        "DistilBERT": (whole, 1_200),
        "DistilBERT, 2 heads and 384 neurons a layer": (_export(_pruned(scratch), scratch / "small"), 6_000),
        "BERT, 2 layers of width 128": (_export(_tiny(scratch), scratch / "tiny"), 30_000),
    }
    speeds = [[name, f"{rows:,}", *_speed(folder, rows, scratch)] for name, (folder, rows) in models.items()]
    return table(["Rows/s, int8", "Rows", "`predict`", "Plain loop", "Tuned loop", "Start-up, s"], speeds)


def _export(model: str | Path, out: Path) -> Path:
    bertsmith.export(model, out=out, int8=True)
    return out


def _pruned(scratch: Path) -> Path:
    model, folder = open_model(SST2_MODEL), scratch / "pruned"
    folder.mkdir()
    model.holding(slice_units(model.classifier(), [torch.arange(2), torch.arange(384)] * 6)).save(folder)
    return folder


def _tiny(scratch: Path) -> Path:
    bertsmith.finetune(data(DEV), out=scratch / "untrained", model=TINY_MODEL, steps=0, head_init="random")
    return scratch / "untrained"


def _speed(folder: Path, rows: int, scratch: Path) -> list[str]:
    every = [row["text"] for row in read("banking77/train.csv")]
    texts = list(islice(cycle(np.random.default_rng(0).permutation(every).tolist()), rows))
    large, small = _write(scratch / "large.csv", texts), _write(scratch / "small.csv", texts[:1])
    plain, single, cores = _session(folder, threads=0), _session(folder, threads=1), usable_cores()
    by_rows = _batches(folder, plain, texts, lambda _: BATCH_SIZE)
    by_tokens = _batches(folder, plain, texts, lambda longest: max(1, BATCH_TOKENS // longest))
    with ThreadPoolExecutor(cores) as pool:
        seconds = _race(
            lambda: bertsmith.predict(folder, large, out=scratch / "answers.csv", overwrite=True),
            lambda: [plain.run(None, batch) for batch in by_rows],
            lambda: list(pool.map(partial(single.run, None), by_tokens)),
        )
    start_up = np.median([common.bertsmith("predict", folder, small).seconds for _ in range(ROUNDS)])
    return [
        *(f"{rate:,.0f}" for rate in rows / np.median(seconds, axis=1)),
        f"{start_up:.2f}",
    ]


def _write(path: Path, texts: Sequence[str]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(zip(["sentence", *texts]))
    return path


def _session(folder: Path, threads: int) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(folder / "model.onnx", settings)


def _batches(
    folder: Path, session: onnxruntime.InferenceSession, texts: list[str], size: Callable[[int], int]
) -> list[Feed]:
    """The whole file sorted by length, and padded. `size` gives a batch's rows from the length of its longest."""
    rows = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch_fast(texts)
    ids, batches, start = sorted((row.ids for row in rows), key=len, reverse=True), [], 0
    while start < len(ids):
        longest = len(ids[start])
        batch = ids[start : (start := start + size(longest))]
        padded = np.array([row + [0] * (longest - len(row)) for row in batch])
        feed = {"input_ids": padded, "attention_mask": np.sign(padded), "token_type_ids": np.zeros_like(padded)}
        batches.append({each.name: feed[each.name] for each in session.get_inputs()})
    return batches


def _race(*contenders: Callable[[], object]) -> np.ndarray:
    """[contenders, rounds]: seconds."""
    seconds = np.zeros((len(contenders), ROUNDS))
    for number in range(ROUNDS):
        for index, contender in enumerate(contenders):
            time.sleep(0.1)  # the last contender's threads spin for a moment
            started = time.perf_counter()
            contender()
            seconds[index, number] = time.perf_counter() - started
    return seconds
