"""`evaluate` and `compress --speedup 4` on DistilBERT for SST-2, beside stock transformers."""

from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import SST2_MODEL, bertsmith, data, read, spread, table, verdict

DEV = "glue/SST-2/dev.tsv"


def run(scratch: Path) -> str:
    evaluated = bertsmith("evaluate", SST2_MODEL, data(DEV), "--layout", "sst2").result["metrics"]["accuracy"]
    folders = {"fp32": scratch / "fp32", "int8": scratch / "int8", "small": scratch / "small"}
    bertsmith("export", SST2_MODEL, "--out", folders["fp32"])
    bertsmith("export", SST2_MODEL, "--out", folders["int8"], "--int8")
    training = data("glue/SST-2/train.tsv")
    compressed = bertsmith(
        "compress", SST2_MODEL, training, "--layout", "sst2", "--out", folders["small"], "--speedup", 4, "--steps", 0
    )

    rows = read(DEV)
    texts, targets = [row["sentence"] for row in rows], np.array([int(row["label"]) for row in rows])
    batches = peers.sorted_batches(texts, SST2_MODEL)
    runners = [peers.stock_from_hub(SST2_MODEL), *map(peers.plain_onnxruntime, folders.values())]
    accuracies = [np.mean(peers.answers(runner, texts, batches).argmax(1) == targets) for runner in runners]
    seconds = peers.race(runners, texts, batches)
    ratios = seconds[0] / seconds
    megabytes = [(folder / "model.onnx").stat().st_size / 1e6 for folder in folders.values()]

    names = ["transformers", "`export`", "`export --int8`", "`compress --speedup 4 --steps 0`"]
    models = [
        [name, f"{accuracy:.2%}", f"{len(texts) / np.median(spent):.0f}", spread(ratio), size]
        for name, accuracy, spent, ratio, size in zip(
            names, accuracies, seconds, ratios, ["", *(f"{size:.1f}" for size in megabytes)], strict=True
        )
    ]
    ratio, gigabytes = np.median(ratios[-1]), compressed.peak_bytes / 1e9
    targets_met = [
        ["`evaluate`: accuracy", f"{evaluated:.4f}", verdict("0.9106", round(evaluated, 4) == 0.9106)],
        ["`compress`: ratio to transformers", f"{ratio:.2f}", verdict("4.5", ratio >= 4.5)],
        ["`compress`: accuracy", f"{accuracies[-1]:.2%}", verdict("88.5%", accuracies[-1] >= 0.885)],
        ["`compress`: size", f"{megabytes[-1]:.1f} MB", verdict("45 MB", megabytes[-1] <= 45)],
        ["`compress`: time", f"{compressed.seconds:.0f} s", verdict("300 s", compressed.seconds <= 300)],
        ["`compress`: peak memory", f"{gigabytes:.1f} GB", verdict("4 GB", gigabytes <= 4)],
    ]
    return "\n\n".join(
        [
            table(["", "Dev accuracy", "Examples/s", "Ratio to transformers", "model.onnx, MB"], models),
            table(["", "Measured", "Target"], targets_met),
        ]
    )
