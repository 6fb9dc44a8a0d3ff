"""Step times over slow links, beside stock DDP and the cost model's predictions."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import table
from benchmarks.link import Network
from bertsmith.results import NO_EXCHANGE

NETWORKS = Network(2, 10, delay_ms=50), Network(2, 100), Network(2, 1000), Network(4, 100)
WITH_PEERS = NETWORKS[1]
PEERS = {"none": "transformers with DDP", "powersgd": "The same with PyTorch's PowerSGD hook"}
SHOWN = (NO_EXCHANGE, "allreduce", "fp16", "powersgd:8", "topk:0.01", "signsgd", "local:16", "sparseloco:8")

Runs = list[dict[str, Any]]


def run(scratch: Path) -> str:
    figures, path = {}, scratch / "runs.json"
    for network in NETWORKS:
        network.run(["-m", "benchmarks.exchange_node", str(path), *(PEERS if network == WITH_PEERS else ())])
        figures[network] = json.loads(path.read_text())
    return _table(figures)


def _table(figures: dict[Network, Runs]) -> str:
    def median(runs: Runs, name: str, key: str) -> float | None:
        values = [run["ours"][name][key] for run in runs if key in run["ours"][name]]
        return float(np.median(values)) if values else None

    def cell(runs: Runs, name: str) -> str:
        seconds, predicted = (median(runs, name, key) for key in ("seconds", "predicted"))
        return (f"{1000 * seconds:,.0f} " if seconds else "") + f"({1000 * predicted:,.0f})"

    def peer(network: Network, hook: str) -> str:
        seconds = [run["peers"][hook] for run in figures[network] if hook in run["peers"]]
        return f"{1000 * np.median(seconds):,.0f}" if seconds else ""

    rows = [
        [
            "No exchange" if name == NO_EXCHANGE else f"`{name}`",
            f"{median(figures[WITH_PEERS], name, 'bytes') / 1e6:.2f}",
            *(cell(runs, name) for runs in figures.values()),
        ]
        for name in SHOWN
    ]
    rows += [[name, "", *(peer(network, hook) for network in figures)] for hook, name in PEERS.items()]
    choices = (Counter(run["auto"] for run in runs).most_common(1)[0][0] for runs in figures.values())
    rows.append(["`auto` chooses", "", *(f"`{name}`" for name in choices)])
    return table(["Step in ms (predicted)", "MB sent", *map(str, figures)], rows)
