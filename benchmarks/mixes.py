"""Objectives at equal tokens: their losses, and a score after fine-tuning."""

from pathlib import Path

from benchmarks.common import bertsmith, data, table
from benchmarks.from_nothing import tiny

MIXES = {
    "No pretraining": "--steps 0",
    "`mlm`": "--tokens 3M",
    "`mlm,nsp`": "--tokens 3M --objectives mlm,nsp",
    "`mlm,rg,so,tf_idf`, `continual`": "--tokens 3M --objectives mlm,rg,so,tf_idf --task-schedule continual",
}
SEEDS = 3


def run(scratch: Path) -> str:
    rows, model = [], scratch / "model"
    files = data("trec/train_5500.label"), "--test", data("trec/TREC_10.label"), "--layout", "trec"
    for name, flags in MIXES.items():
        losses = tiny(model, "--overwrite", *flags.split()).result["test_metrics"]
        tuned = [
            bertsmith("finetune", *files, "--model", model, "--out", scratch / "tuned", "--overwrite", "--seed", seed)
            for seed in range(SEEDS)
        ]
        scores = [100 * each.result["test_metrics"]["accuracy"] for each in tuned]
        mlm = f"{losses.pop('mlm_loss'):.2f}"
        others = ", ".join(f"`{key.removesuffix('_loss')}` {loss:.2f}" for key, loss in losses.items())
        rows.append([name, mlm, others, f"{sum(scores) / SEEDS:.1f}% ({min(scores):.1f} to {max(scores):.1f})"])
    return table(["Objectives", "`mlm` loss", "Other losses", "TREC accuracy"], rows)
