"""A cross-encoder compressed on SelQA, beside sentence-transformers: MRR, and speed from text to answer."""

import csv
import gzip
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.common import bertsmith, data, table
from benchmarks.kept import runs_folder

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAGS = "--speedup", 4.5, "--minutes", 20  # over the fp32 graph, which is itself faster than the peer
INT8_FILE = "onnx/model_quint8_avx2.onnx"  # the model's own, which runs on any recent x86 processor
TURNS = 5
TIMED_QUERIES = 40  # in a turn
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment

Pair = tuple[str, str]
Scorer = Callable[[list[Pair]], Sequence[float]]


def run(scratch: Path) -> str:
    folder = runs_folder(scratch) / "SelQA"
    return measure(folder, data("selqa/dev.csv.gz"), data("selqa/test.csv.gz"))


def measure(folder: Path, training: Path, test: Path) -> str:
    from sentence_transformers import CrossEncoder

    from bertsmith import load

    # A finished run gives its result again, and an unfinished one resumes.
    result = bertsmith("compress", MODEL, training, "--test", test, *FLAGS, "--out", folder / "small").result
    model = load(folder / "small")

    def shipped(pairs: list[Pair]) -> list[float]:
        return [each.value for each in model.predict(pairs)]

    contenders: dict[str, Scorer] = {"sentence-transformers": CrossEncoder(MODEL, device="cpu").predict}
    if find_spec("optimum"):
        peer = CrossEncoder(MODEL, device="cpu", backend="onnx", model_kwargs={"file_name": INT8_FILE})
        contenders["sentence-transformers, ONNX int8"] = peer.predict
    contenders[f"`compress {' '.join(map(str, FLAGS))}`"] = shipped

    queries = _read(test)
    lists = list(map(list, queries))
    alone, together = defaultdict(list), defaultdict(list)
    for turn in range(TURNS):  # each has other queries
        chosen = lists[turn::TURNS][:TIMED_QUERIES]
        pairs = [pair for each in chosen for pair in each]
        for name, score in contenders.items():
            together[name].append(len(pairs) / _seconds(score, [pairs]))
            alone[name].append(len(pairs) / _seconds(score, chosen))

    def speed(rates: dict[str, list[float]], name: str) -> str:
        ratio = np.median(np.divide(rates[name], rates["sentence-transformers"]))
        return f"{statistics.median(rates[name]):,.0f} ({ratio:.1f}x)"

    def mrr(name: str) -> float:
        if name == "sentence-transformers":  # the run has scored the original, whose graph gives the same scores
            return result["before"]["test_metrics"]["mrr@10"]
        return _mrr(contenders[name], queries)

    rows = [(name, f"{mrr(name):.2%}", speed(together, name), speed(alone, name)) for name in contenders]
    low, high = sorted(-100 * end for end in result["test_drop_interval"])
    return (
        table(("", "test MRR@10", "pairs a second, in bulk", "a query at a time"), rows)
        + f"\n\nOn {len(queries):,} queries, the change is between {low:+.1f} and {high:+.1f} points (95% interval)."
    )


def _read(path: Path) -> list[dict[Pair, int]]:
    """Read each query's pairs with their labels."""
    queries: dict[str, dict[Pair, int]] = defaultdict(dict)
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            labels, pair = queries[row["query"]], (row["query"], row["passage"])
            labels[pair] = max(int(row["label"]), labels.get(pair, 0))
    return [labels for labels in queries.values() if any(labels.values())]


def _mrr(score: Scorer, queries: Sequence[dict[Pair, int]]) -> float:
    pairs = [pair for labels in queries for pair in labels]
    scores = dict(zip(pairs, score(pairs), strict=True))
    tops = ([labels[pair] for pair in sorted(labels, key=scores.__getitem__, reverse=True)[:10]] for labels in queries)
    return statistics.mean(1 / (top.index(1) + 1) if 1 in top else 0 for top in tops)


def _seconds(score: Scorer, calls: Sequence[list[Pair]]) -> float:
    time.sleep(PAUSE_SECONDS)
    return timeit.timeit(partial(list, map(score, calls)), "gc.enable()", number=1)
