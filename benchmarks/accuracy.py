"""A whole default `finetune` on Banking77, beside Trainer with settings that suit it."""

import time
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import MINILM, bertsmith, data, read, table, verdict


def run(scratch: Path) -> str:
    ours = bertsmith(
        "finetune", data("banking77/train.csv"), "--test", data("banking77/test.csv"), "--out", scratch / "ours"
    )
    accuracy = ours.result["test_metrics"]["accuracy"]

    started = time.perf_counter()
    trainer = peers.trainer("banking77/train.csv", ["text"], "category", scratch, grouped=True, learning_rate=2e-4)
    trainer.train()
    rows = read("banking77/test.csv")
    texts = [row["text"] for row in rows]
    logits = peers.answers(
        peers.stock(trainer.model, trainer.processing_class), texts, peers.sorted_batches(texts, MINILM)
    )
    names = trainer.model.config.id2label
    theirs = np.mean([names[index] == row["category"] for index, row in zip(logits.argmax(1), rows, strict=True)])
    seconds = time.perf_counter() - started

    return table(
        ["", "Test accuracy", "Seconds", "Target"],
        [
            ["`bertsmith finetune`", f"{accuracy:.2%}", f"{ours.seconds:.0f}", verdict("92.5%", accuracy >= 0.925)],
            ["`Trainer`, length grouping, 3 epochs at 2e-4", f"{theirs:.2%}", f"{seconds:.0f}", ""],
        ],
    )
