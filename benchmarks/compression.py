"""`export` and pruning without training on DistilBERT for SST-2, beside stock transformers."""

from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import SST2_MODEL, bertsmith, data, read, spread, table

DEV = "glue/SST-2/dev.tsv"
FLAGS = "--method prune --speedup 4 --steps 0"


def run(scratch: Path) -> str:
    folders = {"fp32": scratch / "fp32", "int8": scratch / "int8", "small": scratch / "small"}
    bertsmith("export", SST2_MODEL, "--out", folders["fp32"])
    bertsmith("export", SST2_MODEL, "--out", folders["int8"], "--int8")
    training = data("glue/SST-2/train.tsv")
    bertsmith("compress", SST2_MODEL, training, "--layout", "sst2", "--out", folders["small"], *FLAGS.split())

    rows = read(DEV)
    texts, targets = [row["sentence"] for row in rows], np.array([int(row["label"]) for row in rows])
    batches = peers.sorted_batches(texts, SST2_MODEL)
    runners = [peers.stock_from_hub(SST2_MODEL), *map(peers.plain_onnxruntime, folders.values())]
    accuracies = [np.mean(peers.answers(runner, texts, batches).argmax(1) == targets) for runner in runners]
    seconds = peers.race(runners, texts, batches)
    ratios = seconds[0] / seconds
    megabytes = [(folder / "model.onnx").stat().st_size / 1e6 for folder in folders.values()]

    names = ["transformers", "`export`", "`export --int8`", f"`compress {FLAGS}`"]
    models = [
        [name, f"{accuracy:.2%}", f"{len(texts) / np.median(spent):.0f}", spread(ratio), size]
        for name, accuracy, spent, ratio, size in zip(
            names, accuracies, seconds, ratios, ["", *(f"{size:.1f}" for size in megabytes)], strict=True
        )
    ]
    return table(["", "Dev accuracy", "Examples/s", "Ratio to transformers", "model.onnx, MB"], models)
