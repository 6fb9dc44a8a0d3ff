"""Fine-tuning speed and memory, beside transformers' Trainer."""

import csv
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import BATCH_SIZE, BERT_BASE, MINILM, data, read, spread, table
from benchmarks.turns import Turns, race

SETS = {
    "Banking77": ("banking77/train.csv", ["text"], "category"),
    "MRPC": ("glue/MRPC/train.tsv", ["#1 String", "#2 String"], "Quality"),
}
MODELS = {"MiniLM-L6": MINILM, "BERT-base": BERT_BASE}
GROUPED_STEPS = 50  # Trainer sorts 50 batches at a time by length: any other number would favour long or short rows
STEPS = {
    ("MiniLM-L6", "Banking77"): GROUPED_STEPS,
    ("MiniLM-L6", "MRPC"): GROUPED_STEPS,
    ("BERT-base", "Banking77"): 10,
    ("BERT-base", "MRPC"): 6,
}


def run(scratch: Path) -> str:
    lines = []
    for (model, name), steps in STEPS.items():
        peers = ["defaults", "grouped"] if steps == GROUPED_STEPS else ["defaults"]
        contenders = [(each, model, name, scratch / f"{each}-{model}-{name}") for each in ["bertsmith", *peers]]
        ours, *trainers = race(__name__, contenders, steps)
        own, default, *grouped = (f"{steps * BATCH_SIZE / each.seconds.sum():.1f}" for each in (ours, *trainers))
        ratio = spread(trainers[0].seconds / ours.seconds)
        memory = f"{ours.peak_bytes / 1e9:.1f} and {min(each.peak_bytes for each in trainers) / 1e9:.1f}"
        lines.append([f"{model}, {name}", own, default, ratio, "".join(grouped), memory])
    return table(["Examples/s", "bertsmith", "`Trainer`", "Ratio", "With length grouping", "Peak memory, GB"], lines)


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
    turns, steps = Turns(), STEPS[model, name]
    if contender == "bertsmith":
        turns.call("finetune", model=MODELS[model], steps=steps, precision="fp32", **only_steps(name, Path(out)))
    else:
        from benchmarks import peers

        grouped = contender == "grouped"
        turns.train(peers.trainer(*SETS[name], Path(out), name=MODELS[model], max_steps=steps, grouped=grouped))
    turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
