"""`compress --speedup 7 --minutes 20` on DistilBERT for SST-2, beside stock transformers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import SST2_MODEL, bertsmith, data, read, spread, table, verdict

HEADINGS = ["", "Dev accuracy", "Ratio to transformers", "model.onnx, MB", "Steps", "Minutes taken"]


def measure(scratch: Path, settings: Sequence[tuple[float, float]]) -> list[tuple[float, float, list[object]]]:
    """For each --speedup and --minutes: the accuracy, the ratio, and the table's row."""
    names = [f"--speedup {speedup:g} --minutes {minutes:g}" for speedup, minutes in settings]
    folders = [scratch / str(number) for number in range(len(names))]
    runs = [
        bertsmith("compress", SST2_MODEL, data("glue/SST-2/train.tsv"), "--out", folder, *name.split())
        for name, folder in zip(names, folders, strict=True)
    ]
    rows = read("glue/SST-2/dev.tsv")
    texts, targets = [row["sentence"] for row in rows], np.array([int(row["label"]) for row in rows])
    batches, runners = peers.sorted_batches(texts, SST2_MODEL), list(map(peers.plain_onnxruntime, folders))
    stock, *ours = peers.race([peers.stock_from_hub(SST2_MODEL), *runners], texts, batches)
    found = []
    for name, run, runner, seconds in zip(names, runs, runners, ours, strict=True):
        accuracy = np.mean(peers.answers(runner, texts, batches).argmax(1) == targets)
        cells = [f"`{name}`", f"{accuracy:.2%}", spread(stock / seconds), f"{run.result['after']['bytes'] / 1e6:.1f}"]
        cells += [f"{run.result['steps']:,}", f"{run.seconds / 60:.1f}"]
        found.append((accuracy, np.median(stock / seconds), cells))
    return found


def run(scratch: Path) -> str:
    ((accuracy, ratio, cells),) = measure(scratch, [(7, 20)])
    return table([*HEADINGS, "Target"], [[*cells, verdict("8 times at 89.5%", ratio >= 8 and accuracy >= 0.895)]])
