"""MiniLM on SciFact, beside sentence-transformers: its score as it is, and after tuning on the training queries."""

import csv
import gzip
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, bertsmith, data, table
from benchmarks.kept import Figures, kept, runs_folder

PUBLISHED = 0.645  # nDCG@10, by MTEB
EPOCHS, LR, WARMUP, WEIGHT_DECAY = 1, 5e-5, 0.1, 0.01  # the equal settings, which have only in-batch negatives


def run(scratch: Path) -> str:
    root, folder = runs_folder(scratch) / "search", write_scifact(scratch / "scifact")
    figures = {
        name: kept(root / f"{name}.json", partial(part, folder, root / name)) for name, (_, part) in PARTS.items()
    }
    return _table({name: each for name, each in figures.items() if each})


def write_scifact(folder: Path) -> Path:
    """Copy the data, with its corpus unpacked."""
    (folder / "qrels").mkdir(parents=True)
    for name in ("queries.jsonl", "qrels/train.tsv", "qrels/test.tsv"):
        shutil.copyfile(data(f"scifact/{name}"), folder / name)
    (folder / "corpus.jsonl").write_bytes(gzip.decompress(data("scifact/corpus.jsonl.gz").read_bytes()))
    return folder


def _evaluate(folder: Path, _: Path) -> Figures:
    scored = bertsmith("evaluate", MINILM, folder)
    return {"score": scored.result["metrics"]["ndcg@10"], "seconds": scored.seconds}


def _finetune(folder: Path, out: Path, *flags: object) -> Figures:
    tuned = bertsmith("finetune", folder, "--model", MINILM, "--test", folder, "--out", out, "--overwrite", *flags)
    figures = {name: tuned.result[name] for name in ("train_seconds", "steps", "best_step")}
    return figures | {"score": tuned.result["test_metrics"]["ndcg@10"], "seconds": tuned.seconds}


def _equal_settings(folder: Path, out: Path) -> Figures:
    """Train on every training query, as the peer does. A few serve as --eval, so the last step is kept."""
    few = folder / "qrels/few.tsv"
    few.write_text("\n".join((folder / "qrels/train.tsv").read_text().splitlines()[:101]))
    settings = "--epochs", EPOCHS, "--lr", LR, "--warmup", WARMUP, "--weight-decay", WEIGHT_DECAY
    return _finetune(folder, out, "--eval", few, "--negatives", 0, "--batch-size", BATCH_SIZE, *settings)


@dataclass(frozen=True)
class Split:
    corpus: dict[str, str]
    queries: dict[str, str]
    qrels: dict[str, dict[str, int]]

    def ndcg(self, queries: np.ndarray, documents: np.ndarray) -> float:
        """Score vectors of length 1 by pytrec_eval."""
        import pytrec_eval

        scores = zip(self.queries, (queries @ documents.T).tolist(), strict=True)
        found = {query: dict(zip(self.corpus, row, strict=True)) for query, row in scores}
        by_query = pytrec_eval.RelevanceEvaluator(self.qrels, {"ndcg_cut.10"}).evaluate(found)
        return sum(each["ndcg_cut_10"] for each in by_query.values()) / len(by_query)


def read_split(folder: Path, split: str) -> Split:
    """For the peer and the oracle, which must owe nothing to our reader."""
    corpus, queries = (
        {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in map(json.loads, lines.splitlines())}
        for lines in ((folder / name).read_bytes() for name in ("corpus.jsonl", "queries.jsonl"))
    )
    qrels: dict[str, dict[str, int]] = {}
    with (folder / f"qrels/{split}.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            qrels.setdefault(row["query-id"], {})[row["corpus-id"]] = int(row["score"])
    return Split(corpus, {query: queries[query] for query in qrels}, qrels)


def _peer_finetune(folder: Path, out: Path) -> Figures:
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    started = time.perf_counter()
    model, split = SentenceTransformer(MINILM), read_split(folder, "train")
    pairs = [
        {"anchor": text, "positive": split.corpus[each]}
        for query, text in split.queries.items()
        for each in split.qrels[query]
    ]
    arguments = Arguments(
        str(out),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LR,
        warmup_steps=WARMUP,
        weight_decay=WEIGHT_DECAY,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
        dataloader_pin_memory=False,
    )
    loss = MultipleNegativesRankingLoss(model)
    trained = SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()
    figures = {"train_seconds": trained.metrics["train_runtime"], "steps": trained.global_step}
    test = read_split(folder, "test")
    score = test.ndcg(model.encode_query([*test.queries.values()]), model.encode_document([*test.corpus.values()]))
    return figures | {"score": score, "seconds": time.perf_counter() - started}


PARTS: dict[str, tuple[str, Callable[[Path, Path], Figures]]] = {
    "evaluate": ("`evaluate`", _evaluate),
    "equal": (f"`finetune --epochs {EPOCHS} --negatives 0`", _equal_settings),
    "peer-equal": ("sentence-transformers' trainer, at those settings", _peer_finetune),
    "defaults": ("`finetune`", _finetune),
}


def _table(figures: dict[str, Figures]) -> str:
    def row(name: str, each: Figures) -> list[str]:
        trains, start, peer = "steps" in each, figures.get("evaluate"), figures.get(f"peer-{name}")
        training = f"{each['train_seconds']:,.0f}" if trains else ""
        if trains and peer:
            training += f" ({peer['train_seconds'] / each['train_seconds']:.2f} times as fast)"
        gain = f"{100 * (each['score'] - start['score']):+.2f}" if trains and start else ""
        steps = f"{each['steps']:,}" if trains else ""
        return [PARTS[name][0], f"{100 * each['score']:.2f}", gain, steps, training, f"{each['seconds']:,.0f}"]

    headings = "MiniLM-L6 on SciFact", "nDCG@10", "gain", "steps", "seconds in steps", "seconds in all"
    published = ["published", f"{100 * PUBLISHED:.1f}", *[""] * 4]
    return table(headings, [published, *(row(name, each) for name, each in figures.items())])
