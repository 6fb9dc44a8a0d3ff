"""Pruning with training on DistilBERT for SST-2, beside stock transformers."""

from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import SST2_MODEL, bertsmith, data, read, spread, table

FIRST = "--speedup 7 --minutes 20"
AGAIN = "--speedup 1.8 --minutes 2"  # of the first result, beside its own fp32 export


def run(scratch: Path) -> str:
    folders, training = [scratch / "first", scratch / "again"], data("glue/SST-2/train.tsv")
    runs = [
        bertsmith("compress", model, training, "--layout", "sst2", "--method", "prune", "--out", folder, *flags.split())
        for model, folder, flags in zip((SST2_MODEL, folders[0]), folders, (FIRST, AGAIN), strict=True)
    ]
    rows = read("glue/SST-2/dev.tsv")
    texts, targets = [row["sentence"] for row in rows], np.array([int(row["label"]) for row in rows])
    batches, runners = peers.sorted_batches(texts, SST2_MODEL), list(map(peers.plain_onnxruntime, folders))
    stock, *ours = peers.race([peers.stock_from_hub(SST2_MODEL), *runners], texts, batches)
    lines = []
    names = f"`--method prune {FIRST}`", f"That result again, `{AGAIN}`"
    for name, done, runner, seconds in zip(names, runs, runners, ours, strict=True):
        accuracy = np.mean(peers.answers(runner, texts, batches).argmax(1) == targets)
        cells = [name, f"{accuracy:.2%}", spread(stock / seconds), f"{done.result['after']['bytes'] / 1e6:.1f}"]
        lines.append([*cells, f"{done.result['steps']:,}", f"{done.seconds / 60:.1f}"])
    headings = ["", "Dev accuracy", "Ratio to transformers", "model.onnx, MB", "Steps", "Minutes taken"]
    return table(headings, lines)
