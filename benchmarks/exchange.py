"""Step times over slow links, beside stock DDP and the cost model's predictions."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import table
from benchmarks.link import slow_link
from bertsmith.distributed.launch import launch
from bertsmith.results import NO_EXCHANGE

LINKS = {"100": "100 Mbit/s", "1000": "1 Gbit/s", "loopback": "Loopback"}
PEERS = {"none": "transformers with DDP", "powersgd": "The same with PyTorch's PowerSGD hook"}
SHOWN = (NO_EXCHANGE, "allreduce", "fp16", "powersgd:8", "topk:0.01", "signsgd", "local:16", "sparseloco:8")

Runs = list[dict[str, Any]]


def run(scratch: Path) -> str:
    node = ["-m", "benchmarks.exchange_node", str(scratch)]
    with slow_link() as link:
        statuses = [process.wait() for process in link.start([*node, "100", "1000"])]
    if any(statuses) or launch([*node, "loopback"], workers=2)[0]:
        raise SystemExit("A node failed.")
    return _table({name: json.loads((scratch / f"{name}.json").read_text()) for name in LINKS})


def _table(links: dict[str, Runs]) -> str:
    def median(runs: Runs, name: str, key: str) -> float:
        return float(np.median([run["ours"][name][key] for run in runs]))

    def cell(runs: Runs, name: str) -> str:
        return f"{1000 * median(runs, name, 'seconds'):,.0f} ({1000 * median(runs, name, 'predicted'):,.0f})"

    slowest = links["100"]
    rows = [
        [
            "No exchange" if name == NO_EXCHANGE else f"`{name}`",
            f"{median(slowest, name, 'bytes') / 1e6:.2f}",
            *(cell(runs, name) for runs in links.values()),
        ]
        for name in SHOWN
    ]
    rows += [
        [name, "", f"{1000 * np.median([run['peers'][hook] for run in slowest]):,.0f}", "", ""]
        for hook, name in PEERS.items()
    ]
    choices = (Counter(run["auto"] for run in runs).most_common(1)[0][0] for runs in links.values())
    rows.append(["`auto` chooses", "", *(f"`{name}`" for name in choices)])
    return table(["Step in ms (predicted)", "MB sent", *LINKS.values()], rows)
