"""Compressing MiniLM on SciFact: the whole model, and the query side alone. Speed is from text to vector."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, bertsmith, data, table
from benchmarks.kept import runs_folder
from benchmarks.search import read_split, write_scifact

Embed = Callable[[list[str]], np.ndarray]

MINUTES = 20
SPEEDUP = 4  # over sentence-transformers
MARGIN = 1.05  # for tokenizing, which --speedup leaves out
TIMED_DOCUMENTS = 128
TURNS = 5
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment
INT8_FILE = "onnx/model_quint8_avx2.onnx"  # as its makers publish it
STOCK, STOCK_INT8, SHIPPED = "sentence-transformers", "its ONNX int8 backend", "bertsmith"


def run(scratch: Path) -> str:
    from bertsmith import export, load

    root, source = runs_folder(scratch) / "SciFact", write_scifact(scratch / "scifact")
    root.mkdir(parents=True, exist_ok=True)
    test, peers = read_split(source, "test"), _peers()
    corpus, queries = list(test.corpus.values()), list(test.queries.values())
    documents = corpus[:: len(corpus) // TIMED_DOCUMENTS]

    def speedup() -> str:
        """Convert the target: --speedup counts from the model's own fp32 graph. It is kept, so that a run resumes."""
        if not (path := root / "speedup.txt").exists():
            export(MINILM, out=scratch / "fp32", task="embedding")
            rates = _rates({STOCK: peers[STOCK], SHIPPED: lambda: load(scratch / "fp32").embed}, documents)
            path.write_text(f"{max(1, MARGIN * SPEEDUP * rates[STOCK] / rates[SHIPPED]):.2f}")
        return path.read_text()

    def index_of(name: str, embed: Embed) -> np.ndarray:
        if not (path := root / f"{name}.npy").exists():
            np.save(path, embed(corpus))
        return np.load(path)

    index, rows = index_of("teacher", teacher := peers[STOCK]()), []
    before = test.ndcg(teacher(queries), index)
    for name, texts, flags in (
        ("small", documents, ("--method", "prune", "--speedup", speedup(), "--minutes", MINUTES)),
        ("queries", queries, ("--method", "student")),
    ):
        if not (folder := root / name).joinpath("model.onnx").exists():
            bertsmith("compress", MINILM, data("scifact"), *flags, "--out", folder)
        asked = load(folder).embed(queries, query=True)
        in_index = test.ndcg(asked, index)
        own = test.ndcg(asked, index_of(name, load(folder).embed)) if texts is documents else None
        rates = _rates(peers | {SHIPPED: partial(_load_anew, folder, query=texts is queries)}, texts)
        scores = (f"{100 * each:.2f} ({each / before:.1%})" if each else "" for each in (own, in_index))
        speeds = (f"{rate:,.0f} ({rate / rates[STOCK]:.1f}x)" for rate in rates.values())
        rows.append([f"`{' '.join(map(str, flags))}`", *scores, "documents" if own else "queries", *speeds])
    headings = [f"nDCG@10, of the teacher's {100 * before:.2f}", "Own index", "Teacher's index", "Timed on"]
    return table([*headings, *(f"{each}, texts/s" for each in (*peers, SHIPPED))], rows)


def _load_anew(folder: Path, *, query: bool) -> Embed:
    """Load the model again, so that no word that an earlier turn has cached helps."""
    from bertsmith import load

    return partial(load(folder).embed, query=query)


def _peers() -> dict[str, Callable[[], Embed]]:
    from sentence_transformers import SentenceTransformer

    peers = {STOCK: SentenceTransformer(MINILM, device="cpu")}
    try:
        from optimum.onnxruntime import ORTModelForFeatureExtraction  # noqa: F401
    except ImportError as error:  # optimum-onnx 0.1 needs transformers 4
        print(f"Without {STOCK_INT8}: {error}", file=sys.stderr)
    else:
        settings = {"file_name": INT8_FILE}
        peers[STOCK_INT8] = SentenceTransformer(MINILM, device="cpu", backend="onnx", model_kwargs=settings)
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
