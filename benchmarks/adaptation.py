"""MiniLM-L6 with and without masked-LM training on Banking77's texts, then tuned on a few labels."""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import MINILM, bertsmith, data, read, table

PER_CLASS = 10
SEEDS = 3


def run(scratch: Path) -> str:
    adapted = scratch / "adapted"
    done = bertsmith("pretrain", data("banking77/train.csv"), "--out", adapted, "--store", scratch / "stores")
    rows, flags = [], ["--test", data("banking77/test.csv"), "--out", scratch / "tuned", "--overwrite", "--epochs", 4]
    for name, model in (("As published", MINILM), (f"Adapted on {done.result['tokens']:,} tokens", adapted)):
        tuned = [
            bertsmith("finetune", _few(scratch, seed), "--model", model, "--seed", seed, *flags)
            for seed in range(SEEDS)
        ]
        scores = [each.result["test_metrics"]["accuracy"] for each in tuned]
        rows.append([name, *(f"{score:.2%}" for score in (*scores, np.mean(scores)))])
    return table(["Test accuracy", *(f"Seed {seed}" for seed in range(SEEDS)), "Mean"], rows)


def _few(scratch: Path, seed: int) -> Path:
    by_class, rng, path = defaultdict(list), np.random.default_rng(seed), scratch / "few.csv"
    for row in read("banking77/train.csv"):
        by_class[row["category"]].append(row["text"])
    chosen = [(text, name) for name, texts in by_class.items() for text in rng.choice(texts, PER_CLASS, replace=False)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *chosen])
    return path
