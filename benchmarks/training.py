"""Fine-tuning speed and memory, beside transformers' Trainer."""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import BATCH_SIZE, BERT_BASE, MINILM, data, read, spread, table, verdict
from benchmarks.turns import Turns, race

SETS = {
    "Banking77": ("banking77/train.csv", ["text"], "category"),
    "MRPC": ("glue/MRPC/train.tsv", ["#1 String", "#2 String"], "Quality"),
}
MODELS = {"MiniLM-L6": MINILM, "BERT-base": BERT_BASE}
GROUPED_STEPS = 50  # Trainer sorts 50 batches at a time by length: any other number would favour long or short rows
# The steps, and the targets for the ratio to Trainer's defaults and to its length grouping.
RACES = {
    ("MiniLM-L6", "Banking77"): (GROUPED_STEPS, 3.5, 1.6),
    ("MiniLM-L6", "MRPC"): (GROUPED_STEPS, 2.4, None),
    ("BERT-base", "Banking77"): (10, 2.9, None),
    ("BERT-base", "MRPC"): (6, 2.1, None),
}


def run(scratch: Path) -> str:
    speeds, memories = [], []
    for (model, name), (steps, target, grouped_target) in RACES.items():
        peers = ["defaults", "grouped"] if steps == GROUPED_STEPS else ["defaults"]
        contenders = [(each, model, name, scratch / f"{each}-{model}-{name}") for each in ["bertsmith", *peers]]
        ours, *theirs = race(__name__, contenders, steps)
        for peer, finish in zip(peers, theirs, strict=True):
            # Length grouping makes the steps unequal, so only their totals compare.
            combine = (lambda seconds: seconds.sum(keepdims=True)) if peer == "grouped" else np.asarray
            ratios = combine(finish.seconds) / combine(ours.seconds)
            wanted = grouped_target if peer == "grouped" else target
            cells = [f"{model}, {name}", "length grouping" if peer == "grouped" else peer]
            speeds.append(
                [
                    *cells,
                    *(f"{steps * BATCH_SIZE / each.seconds.sum():.1f}" for each in (finish, ours)),
                    spread(ratios) if len(ratios) > 1 else f"{ratios[0]:.2f}",
                    verdict(f"{wanted}", np.median(ratios) >= wanted) if wanted else "",
                ]
            )
        peaks = ours.peak_bytes, min(finish.peak_bytes for finish in theirs)
        met = verdict("no more", peaks[0] <= peaks[1])
        memories.append([f"{model}, {name}", *(f"{peak / 1e6:,.0f}" for peak in peaks), met])
    return "\n\n".join(
        [
            table(["", "`Trainer`", "Its examples/s", "Ours", "Ratio", "Target"], speeds),
            table(["Peak memory, MB", "bertsmith", "`Trainer`, at least", "Target"], memories),
        ]
    )


def only_steps(name: str, scratch: Path) -> dict[str, Any]:
    """Options for `finetune`. A probe and a whole evaluation would take longer than the steps."""
    file, texts, label = SETS[name]
    few = scratch.with_name(f"{scratch.name}.csv")
    with few.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, [*texts, label], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(read(file)[::100])
    columns = {"data": data(file), "text": texts, "label": label}
    return columns | {"out": scratch, "eval": few, "head_init": "random", "batch_size": BATCH_SIZE}


def _contend(contender: str, model: str, name: str, out: str) -> None:
    turns, (steps, *_) = Turns(), RACES[model, name]
    if contender == "bertsmith":
        turns.call("finetune", model=MODELS[model], steps=steps, precision="fp32", **only_steps(name, Path(out)))
    else:
        from benchmarks import peers

        grouped = contender == "grouped"
        turns.train(peers.trainer(*SETS[name], Path(out), name=MODELS[model], max_steps=steps, grouped=grouped))
    turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
