"""The exchanges, trained to the end on Banking77 from a random head, on two processes."""

import os
import re
from pathlib import Path

from benchmarks.common import PAGE, bertsmith, data, table

SETTINGS = (
    "allreduce", "fp16", "powersgd:4", "topk:0.01", "topk-global:0.01", "randomk:0.1", "signsgd", "local:16",
    "sparseloco:8", "allreduce --lr 4e-4",
)  # fmt: skip


def run(scratch: Path) -> str:
    """BERTSMITH_EXCHANGES may name those to measure again, with spaces between. The others keep their scores."""
    runs = Path(os.environ.get("BERTSMITH_RUNS", scratch))  # kept there, a finished run is only reprinted
    chosen, scores = os.environ.get("BERTSMITH_EXCHANGES", "").split(), _last_measured()
    for setting in SETTINGS:
        if not chosen or setting.split()[0] in chosen:
            files = data("banking77/train.csv"), "--test", data("banking77/test.csv"), "--out", runs / setting
            done = bertsmith(
                "finetune", *files, "--workers", 2, "--head-init", "random", "--exchange", *setting.split()
            )
            scores[setting] = round(100 * done.result["test_metrics"]["accuracy"], 2)
    return table(
        ["`--exchange`", *(f"`{name}`" for name in SETTINGS)],
        [["Accuracy", *(f"{scores[name]:.2f}%" for name in SETTINGS)]],
    )


def _last_measured() -> dict[str, float]:
    section = re.search(r"<!-- exchange_accuracy -->(.*?)<!-- end -->", PAGE.read_text(), re.DOTALL)
    assert section
    names, scores = re.findall(r"`(.+?)`", section[1])[1:], re.findall(r"([\d.]+)%", section[1])
    return dict(zip(names, map(float, scores), strict=False))
