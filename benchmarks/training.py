"""Fine-tuning speed and memory, beside transformers' Trainer."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, data, spread, table, verdict
from benchmarks.turns import Turns, race

STEPS = 50  # Trainer sorts 50 batches at a time by length: any other number would favour long or short rows
SETS = {
    "Banking77": ("banking77/train.csv", ["text"], "category", 2.7),
    "MRPC": ("glue/MRPC/train.tsv", ["#1 String", "#2 String"], "Quality", 2.0),
}
CONTENDERS = ("bertsmith", "defaults", "grouped")


def run(scratch: Path) -> str:
    speeds, memories = [], []
    for name, (*_, target) in SETS.items():
        finishes = race(__name__, [(each, name, scratch / f"{each}-{name}") for each in CONTENDERS], STEPS)
        ours, defaults, grouped = (finish.seconds for finish in finishes)
        peaks = [finish.peak_bytes for finish in finishes]
        rates = [f"{STEPS * BATCH_SIZE / seconds.sum():.1f}" for seconds in (ours, defaults, grouped)]
        ratios = defaults / ours
        met = verdict(f"{target}", np.median(ratios) >= target)
        speeds.append([name, *rates, spread(ratios), met, f"{grouped.sum() / ours.sum():.2f}"])
        memories.append([name, *(f"{peak / 1e6:,.0f}" for peak in peaks), verdict("no more", peaks[0] <= peaks[1])])
    contenders = ["bertsmith", "`Trainer`", "`Trainer`, length grouping"]
    return "\n\n".join(
        [
            table(["Examples/s", *contenders, "Ratio to `Trainer`", "Target", "Ratio to length grouping"], speeds),
            table(["Peak memory, MB", *contenders, "Target"], memories),
        ]
    )


def _contend(contender: str, name: str, out: str) -> None:
    turns = Turns()
    file, texts, label, _ = SETS[name]
    if contender == "bertsmith":
        turns.call(
            "finetune", data(file), out=out, model=MINILM, text=texts, label=label, steps=STEPS, batch_size=BATCH_SIZE
        )
    else:
        from benchmarks import peers

        turns.train(peers.trainer(file, texts, label, Path(out), grouped=contender == "grouped", max_steps=STEPS))
    turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
