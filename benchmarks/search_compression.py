"""Compressing MiniLM on SciFact: the whole model, and the query side alone. Speed is from text to vector.

With BERTSMITH_RUNS, the two models are kept there, and a later run uses what is finished.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import BATCH_SIZE, MINILM, bertsmith, data, table

Embed = Callable[[list[str]], object]

MINUTES = 20
SPEEDUP = 4  # over sentence-transformers
MARGIN = 1.05  # for tokenizing, which --speedup leaves out
TIMED_DOCUMENTS = 128
TURNS = 5
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment
INT8_FILE = "onnx/model_quint8_avx2.onnx"  # as its makers publish it
STOCK, STOCK_INT8, SHIPPED = "sentence-transformers", "its ONNX int8 backend", "bertsmith"


def run(scratch: Path, source: Path | None = None, model: str = MINILM, minutes: float = MINUTES) -> str:
    from bertsmith import export, load
    from bertsmith.options import DataOptions
    from bertsmith.retrieval.reading import read_search_data

    root, source = Path(os.environ.get("BERTSMITH_RUNS") or scratch, "SciFact"), source or data("scifact")
    test, peers = read_search_data(source, DataOptions()), _peers(model)
    corpus = [text for _, text in test.corpus]  # type: ignore[union-attr]
    documents, queries = corpus[:: max(1, len(corpus) // TIMED_DOCUMENTS)], list(test.queries.values())  # type: ignore[union-attr]

    def compress(out: Path, flags: Callable[[], Sequence[object]]) -> dict[str, Any]:
        """Return the result of the finished run in `out`, or else run the command, which resumes an unfinished one."""
        record = json.loads((out / "run.json").read_text()) if (out / "run.json").exists() else {}
        command = "compress", model, source, "--test", source, "--minutes", minutes, "--out", out
        return record.get("result") or bertsmith(*command, *flags()).result

    def speedup_flags() -> Sequence[object]:
        """Convert the target: --speedup counts from the model's own fp32 graph. It is kept, so that a run resumes."""
        if not (path := root / "speedup.txt").exists():
            export(model, out=scratch / "fp32", task="embedding")
            rates = _rates({STOCK: peers[STOCK], SHIPPED: lambda: load(scratch / "fp32").embed}, documents)
            root.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{max(1, MARGIN * SPEEDUP * rates[STOCK] / rates[SHIPPED]):.2f}")
        return "--method", "prune", "--speedup", path.read_text()

    rows = []
    for title, name, texts, metric, flags in (
        ("Documents and queries", "small", documents, "ndcg@10", speedup_flags),
        ("Queries alone, in the teacher's index", "queries", queries, "index_ndcg@10", lambda: ("--method", "student")),
    ):
        result = compress(folder := root / name, flags)
        before, after = (result[side]["test_metrics"] for side in ("before", "after"))
        rates = _rates(peers | {SHIPPED: partial(_load_anew, folder, query=texts is queries)}, texts)
        scores = (f"{100 * each:.2f}" for each in (before[metric], after[metric], after["index_ndcg@10"]))
        speeds = (f"{rates[each]:,.0f}" if each in rates else "not run" for each in (STOCK, STOCK_INT8, SHIPPED))
        kept, speedup = after[metric] / before[metric], rates[SHIPPED] / rates[STOCK]
        rows.append([title, *scores, f"{kept:.1%}", *speeds, f"{speedup:.1f}x"])
    headings = ["SciFact's test queries", "Teacher, nDCG@10", "Shipped", "In the teacher's index", "Kept"]
    return table([*headings, *(f"{each}, texts/s" for each in (STOCK, STOCK_INT8, SHIPPED)), "Speed"], rows)


def _load_anew(folder: Path, *, query: bool) -> Embed:
    """Load the model again, so that no word that an earlier turn has cached helps."""
    from bertsmith import load

    return partial(load(folder).embed, query=query)


def _peers(model: str) -> dict[str, Callable[[], Embed]]:
    from sentence_transformers import SentenceTransformer

    peers = {STOCK: SentenceTransformer(model, device="cpu")}
    try:
        from optimum.onnxruntime import ORTModelForFeatureExtraction  # noqa: F401
    except ImportError as error:  # optimum-onnx 0.1 needs transformers 4
        print(f"Without {STOCK_INT8}: {error}", file=sys.stderr)
    else:
        settings = {"file_name": INT8_FILE}
        peers[STOCK_INT8] = SentenceTransformer(model, device="cpu", backend="onnx", model_kwargs=settings)
    return {name: partial(partial, peer.encode, batch_size=BATCH_SIZE) for name, peer in peers.items()}


def _rates(contenders: dict[str, Callable[[], Embed]], texts: list[str]) -> dict[str, float]:
    """Time the contenders in turns, and return each one's median texts a second."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, make in contenders.items():
            (embed := make())(["warm up"])
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            embed(texts)
            seconds[name].append(time.perf_counter() - started)
    return {name: len(texts) / statistics.median(each) for name, each in seconds.items()}
