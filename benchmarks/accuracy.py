"""A whole default `finetune` on Banking77, beside Trainer with settings that suit it."""

import time
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import MINILM, Run, bertsmith, data, read, table, verdict

SEEDS = (0, 1, 2)
ACCURACY, SHARE = 0.925, 0.25


def run(scratch: Path) -> str:
    """The peer runs between ours, so that a drifting machine favours neither."""
    first = _ours(SEEDS[0], scratch)
    accuracy, seconds = _theirs(scratch)
    runs = [first, *(_ours(seed, scratch) for seed in SEEDS[1:])]
    scores, shares = np.array([(each.result["test_metrics"]["accuracy"], each.seconds / seconds) for each in runs]).T
    lines = [
        [f"`bertsmith finetune --seed {seed}`", f"{score:.2%}", f"{each.seconds:.0f}", f"{share:.2f}"]
        for seed, each, score, share in zip(SEEDS, runs, scores, shares, strict=True)
    ]
    return table(
        ["", "Test accuracy", "Seconds", "Share of `Trainer`'s time"],
        [
            ["`Trainer`, length grouping, 3 epochs at 2e-4", f"{accuracy:.2%}", f"{seconds:.0f}", ""],
            *lines,
            ["Mean", f"{scores.mean():.2%}", f"{shares.mean() * seconds:.0f}", f"{shares.mean():.2f}"],
            ["Target", verdict("92.5%", scores.mean() >= ACCURACY), "", verdict(f"{SHARE}", shares.mean() <= SHARE)],
        ],
    )


def _ours(seed: int, scratch: Path) -> Run:
    files = data("banking77/train.csv"), "--test", data("banking77/test.csv")
    return bertsmith("finetune", *files, "--seed", seed, "--out", scratch / str(seed))


def _theirs(scratch: Path) -> tuple[float, float]:
    started = time.perf_counter()
    trainer = peers.trainer("banking77/train.csv", ["text"], "category", scratch, grouped=True, learning_rate=2e-4)
    trainer.train()
    rows = read("banking77/test.csv")
    texts = [row["text"] for row in rows]
    logits = peers.answers(
        peers.stock(trainer.model, trainer.processing_class), texts, peers.sorted_batches(texts, MINILM)
    )
    names = trainer.model.config.id2label
    right = [names[index] == row["category"] for index, row in zip(logits.argmax(1), rows, strict=True)]
    return float(np.mean(right)), time.perf_counter() - started
