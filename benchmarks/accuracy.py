"""A whole default `finetune` on Banking77, beside Trainer with settings that suit it."""

import time
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import MINILM, Run, bertsmith, read, table
from benchmarks.default_sets import write_set
from benchmarks.kept import runs_folder
from bertsmith.kernels.linear import BF16_IS_FASTER

SEEDS = (0, 1, 2)


def run(scratch: Path) -> str:
    first = _run_bertsmith(SEEDS[0], scratch)
    accuracy, seconds = _run_trainer(scratch)  # between our runs, so that a drifting machine favours neither
    runs = [first, *(_run_bertsmith(seed, scratch) for seed in SEEDS[1:])]
    scores, times = np.array([(each.result["test_metrics"]["accuracy"], each.seconds) for each in runs]).T
    span = f"{scores.mean():.2%} ({scores.min():.2%} to {scores.max():.2%})"
    return table(
        [f"In {'bf16' if BF16_IS_FASTER else 'fp32'}", "Test accuracy", "Seconds"],
        [
            ["`Trainer`, length grouping, 3 epochs at 2e-4", f"{accuracy:.2%}", f"{seconds:.0f}"],
            [f"`bertsmith finetune`, {len(SEEDS)} seeds", span, f"{times.mean():.0f}"],
        ],
    )


def _run_bertsmith(seed: int, scratch: Path) -> Run:
    training, test = write_set("Banking77", folder := runs_folder(scratch) / "Banking77")
    out = scratch / str(seed) if seed else folder / "teacher"  # the default run, which other benchmarks need too
    return bertsmith("finetune", training, "--test", test, "--seed", seed, "--out", out, "--overwrite")


def _run_trainer(scratch: Path) -> tuple[float, float]:
    started = time.perf_counter()
    settings = {"learning_rate": 2e-4, "use_cpu": True, "bf16": BF16_IS_FASTER}  # the precision that we default to
    trainer = peers.trainer("banking77/train.csv", ["text"], "category", scratch, grouped=True, **settings)
    trainer.train()
    rows = read("banking77/test.csv")
    texts = [row["text"] for row in rows]
    logits = peers.answers(
        peers.stock(trainer.model, trainer.processing_class), texts, peers.sorted_batches(texts, MINILM)
    )
    names = trainer.model.config.id2label
    right = [names[index] == row["category"] for index, row in zip(logits.argmax(1), rows, strict=True)]
    return float(np.mean(right)), time.perf_counter() - started
