"""Every exchange, trained to the end on Banking77 from a random head, on two processes."""

import os
import re
from pathlib import Path

from benchmarks.common import PAGE, bertsmith, data, table
from bertsmith.options import EXCHANGE_NAMES
from bertsmith.training.updates import full_name

HIGHER_RATE = " --lr 4e-4"
SETTINGS = [
    *map(full_name, EXCHANGE_NAMES.split(", ")),
    "powersgd:16",
    *(name + HIGHER_RATE for name in ("allreduce", "powersgd:8")),
]


def run(scratch: Path) -> str:
    runs = Path(os.environ.get("BERTSMITH_RUNS", scratch))  # kept there, a finished run is only reprinted
    wanted, scores = os.environ.get("BERTSMITH_EXCHANGES", "").split(), _last_measured()
    for setting in SETTINGS:
        if not wanted or setting.split()[0] in wanted:
            files = data("banking77/train.csv"), "--test", data("banking77/test.csv"), "--out", runs / setting
            done = bertsmith(
                "finetune", *files, "--workers", 2, "--head-init", "random", "--exchange", *setting.split()
            )
            scores[setting] = round(100 * done.result["test_metrics"]["accuracy"], 2)
    return table(
        ["", "Test accuracy", "Beside `allreduce` with the same flags", "Within 1 point"],
        (
            [f"`{name}`", f"{scores[name]:.2f}%", f"{gap:+.2f}", "yes" if gap >= -1 else "**no**"]
            for name, gap in _gaps({name: scores[name] for name in SETTINGS}).items()
        ),
    )


def accurate_exchanges() -> set[str]:
    return {setting.split()[0] for setting, gap in _gaps(_last_measured()).items() if gap >= -1}


def _gaps(scores: dict[str, float]) -> dict[str, float]:
    return {name: score - scores[re.sub(r"^\S+", "allreduce", name)] for name, score in scores.items()}


def _last_measured() -> dict[str, float]:
    section = re.search(r"<!-- exchange_accuracy -->(.*?)<!-- end -->", PAGE.read_text(), re.DOTALL)
    assert section
    return {name: float(score) for name, score in re.findall(r"\| `(.+?)` \| ([\d.]+)%", section[1])}
