"""DeepSpeed's sample configs, unchanged, on BERT-base: a few steps each, and the size of what they leave."""

import csv
from pathlib import Path

from benchmarks.common import bertsmith, data, read, table, verdict

ROWS = 64
TARGETS = {"W8A8": 3.7, "W1A8": 23}


def run(scratch: Path) -> str:
    rows, tuned = scratch / "rows.csv", scratch / "tuned"
    with rows.open("w", newline="", encoding="utf-8") as file:
        sample = [(row["sentence"], row["label"]) for row in read("glue/SST-2/train.tsv")[:ROWS]]
        csv.writer(file).writerows([("text", "label"), *sample])
    bertsmith("finetune", rows, "--out", tuned, "--model", "google-bert/bert-base-uncased", "--steps", 0)
    whole, found = (tuned / "model.safetensors").stat().st_size, []
    for config in sorted(each for each in data("deepspeed-configs").rglob("*.json") if "TEMPLATE" not in each.name):
        mode, out = "layerwise" if "lkd" in config.name else "full", scratch / config.stem
        result = bertsmith("compress", tuned, rows, "--out", out, "--recipe", config, "--distill", mode, "--steps", 2)
        size, graph = (out / "model.safetensors").stat().st_size, result.result["after"]["bytes"]
        target = next((verdict(f"{at}", whole / size >= at) for bits, at in TARGETS.items() if bits in config.name), "")
        name = config.stem.removeprefix("ds_config_")
        found.append([f"`{name}`", f"{graph / 1e6:.1f}", f"{size / 1e6:.1f}", f"{whole / size:.2f}", target])
    return table(["", "model.onnx, MB", "model.safetensors, MB", "Times smaller", "Target"], found)
