"""`predict` beside bare ONNX Runtime loops, its start-up, and a million rows under tokenizers 1.0.

The last alone, for a classifier: python -m benchmarks.predict MODEL [ROWS]
"""

import csv
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from tokenizers import Tokenizer

import bertsmith
from benchmarks import common
from benchmarks.common import BATCH_SIZE, SST2_MODEL, TINY_MODEL, data, read, table
from benchmarks.kept import default_models, runs_folder
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.inference.cores import usable_cores
from bertsmith.model.io.folder import open_model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

DEV = "glue/SST-2/dev.tsv"
ROUNDS = 3
BATCH_TOKENS = 1024
MANY_ROWS = 1_000_000

Feed = dict[str, np.ndarray]


def run(scratch: Path) -> str:
    whole = _export(SST2_MODEL, scratch / "whole")
    models = {
        "DistilBERT": (whole, 1_200),
        "DistilBERT, 2 heads and 384 neurons a layer": (_export(_pruned(scratch), scratch / "small"), 6_000),
        "BERT, 2 layers of width 128": (_export(_tiny(scratch), scratch / "tiny"), 30_000),
    }
    speeds = [[name, f"{rows:,}", *_speed(folder, rows, scratch)] for name, (folder, rows) in models.items()]
    headings = ["Rows/s, int8", "Rows", "`predict`", "Plain loop", "Tuned loop", "Start-up, s"]
    _, small = default_models("Banking77", runs_folder(scratch) / "Banking77")
    return f"{table(headings, speeds)}\n\n{many_rows(small, scratch)}"


def many_rows(folder: Path, scratch: Path, rows: int = MANY_ROWS) -> str:
    """Time whole processes from file to file. A tenth of the rows shows whether memory grows."""
    path = [os.environ["BERTSMITH_TOKENIZERS_1"], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": str(usable_cores())}
    source, ours, theirs = (scratch / f"many-{name}.csv" for name in ("rows", "ours", "theirs"))
    commands = (
        ["-m", "bertsmith", "predict", folder, source, "--out", ours, "--overwrite"],
        [Path(__file__).with_name("bare_loop.py"), folder, source, theirs],
    )
    lines = []
    for count in (rows // 10, rows):
        with source.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(_texts(count))])
        rounds = ROUNDS if count < MANY_ROWS else 1
        runs = [[_time_and_peak(command, environment) for command in commands] for _ in range(rounds)]
        (seconds, peak), (bare_seconds, _) = np.median(runs, axis=0)
        _check_same_answers(ours, theirs)
        rates = (f"{count / each:,.0f}" for each in (seconds, bare_seconds))
        lines.append([f"{count:,}", *rates, f"{bare_seconds / seconds:.0%}", f"{peak / 1e6:.0f}"])
    return table(["Rows", "`predict`, rows/s", "Bare loop", "Share", "Peak memory, MB"], lines)


def _time_and_peak(arguments: Sequence[object], environment: dict[str, str]) -> tuple[float, int]:
    """Run Python, and return its seconds and its peak memory, sampled: the system's would count the parent's."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], env=environment)
    while process.poll() is None:
        time.sleep(0.02)
        peak = max(peak, process.memory_info().rss)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, peak


def _check_same_answers(*paths: Path) -> None:
    with paths[0].open(newline="", encoding="utf-8") as first, paths[1].open(newline="", encoding="utf-8") as second:
        pairs = zip(csv.DictReader(first), csv.DictReader(second), strict=True)
        same = np.mean([(ours["id"], ours["label"]) == (theirs["id"], theirs["label"]) for ours, theirs in pairs])
    if same < 0.999:
        raise RuntimeError(f"predict and the bare loop agree on only {same:.2%} of the rows.")


def _texts(rows: int) -> list[str]:
    every = [row["text"] for row in read("banking77/train.csv")]
    return list(islice(cycle(np.random.default_rng(0).permutation(every).tolist()), rows))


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
    texts = _texts(rows)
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


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        print(many_rows(Path(sys.argv[1]), Path(temporary), *map(int, sys.argv[2:])))
