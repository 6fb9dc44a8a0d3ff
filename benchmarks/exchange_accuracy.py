"""Every exchange, trained to the end on Banking77 from a random head, on two processes."""

import os
import re
from pathlib import Path

from benchmarks.common import PAGE, bertsmith, data, table

EXCHANGES = (
    "allreduce",
    "powersgd",
    "powersgd:16",
    "topk",
    "fp16",
    "signsgd",
    "local",
    "randomk",
    "mstopk",
    "topk-global",
    "bf16",
    "ps",
)


def run(scratch: Path) -> str:
    runs, rows = Path(os.environ.get("BERTSMITH_RUNS", scratch)), []  # kept there, a finished run is only reprinted
    wanted = os.environ.get("BERTSMITH_EXCHANGES", " ".join(EXCHANGES)).split()
    for exchange in dict.fromkeys(["allreduce", *wanted]):
        files = data("banking77/train.csv"), "--test", data("banking77/test.csv"), "--out", runs / exchange
        result = bertsmith("finetune", *files, "--workers", 2, "--head-init", "random", "--exchange", exchange).result
        rows.append((result["exchange"], 100 * result["test_metrics"]["accuracy"]))
        print(*rows[-1], flush=True)
    missing = ", ".join(f"`{name}`" for name in EXCHANGES if name not in ("allreduce", *wanted))
    note = f"\n\n**Not measured:** {missing}." if missing else ""
    measured = table(
        ["", "Test accuracy", "Difference", "Within 1 point"],
        (
            [f"`{name}`", f"{score:.2f}%", f"{score - rows[0][1]:+.2f}", "yes" if score >= rows[0][1] - 1 else "**no**"]
            for name, score in rows
        ),
    )
    return measured + note


def accurate_exchanges() -> set[str]:
    """By the table as it was last measured."""
    section = re.search(r"<!-- exchange_accuracy -->(.*?)<!-- end -->", PAGE.read_text(), re.DOTALL)
    return set(re.findall(r"\| `(\S+)` \|.*\| yes \|", section[1] if section else ""))
