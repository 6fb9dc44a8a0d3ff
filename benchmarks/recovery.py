"""`compress` with training on DistilBERT for SST-2, beside stock transformers."""

from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import SST2_MODEL, bertsmith, data, read, spread, table, verdict

WITH_TARGET = "--speedup 7 --minutes 20"
SETTINGS = (WITH_TARGET, "--speedup 14 --minutes 6")


def run(scratch: Path) -> str:
    folders = [scratch / str(number) for number in range(len(SETTINGS))]
    runs = [
        bertsmith("compress", SST2_MODEL, data("glue/SST-2/train.tsv"), "--out", folder, *flags.split())
        for flags, folder in zip(SETTINGS, folders, strict=True)
    ]
    rows = read("glue/SST-2/dev.tsv")
    texts, targets = [row["sentence"] for row in rows], np.array([int(row["label"]) for row in rows])
    batches, runners = peers.sorted_batches(texts, SST2_MODEL), list(map(peers.plain_onnxruntime, folders))
    stock, *ours = peers.race([peers.stock_from_hub(SST2_MODEL), *runners], texts, batches)
    found = []
    for flags, done, runner, seconds in zip(SETTINGS, runs, runners, ours, strict=True):
        accuracy = np.mean(peers.answers(runner, texts, batches).argmax(1) == targets)
        met = verdict("8 times at 89.5%", np.median(stock / seconds) >= 8 and accuracy >= 0.895)
        cells = [f"`{flags}`", f"{accuracy:.2%}", spread(stock / seconds), f"{done.result['after']['bytes'] / 1e6:.1f}"]
        found.append([*cells, f"{done.result['steps']:,}", f"{done.seconds / 60:.1f}", met * (flags == WITH_TARGET)])
    headings = ["", "Dev accuracy", "Ratio to transformers", "model.onnx, MB", "Steps", "Minutes taken", "Target"]
    return table(headings, found)
