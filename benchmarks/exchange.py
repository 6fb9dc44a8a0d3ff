"""Step times over slow links, beside stock DDP; and how well `auto` and the cost model do there."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import spread, table, verdict
from benchmarks.exchange_accuracy import accurate_exchanges
from benchmarks.link import slow_link
from bertsmith.distributed.launch import launch
from bertsmith.training.updates import OWN_UPDATES

LINKS = {"100": "100 Mbit/s", "1000": "1 Gbit/s", "loopback": "Loopback"}
NONE = ("none", False)

Mode = tuple[str, bool]
Runs = list[dict[str, Any]]


def run(scratch: Path) -> str:
    accurate, node = accurate_exchanges(), ["-m", "benchmarks.exchange_node", str(scratch)]
    if not accurate:
        raise SystemExit("Run the benchmark exchange_accuracy first: only exchanges that keep accuracy count here.")
    with slow_link() as link:
        statuses = [process.wait() for process in link.start([*node, "100", "1000"])]
    if any(statuses) or launch([*node, "loopback"], workers=2)[0]:
        raise SystemExit("A node failed.")
    links = {name: json.loads((scratch / f"{name}.json").read_text()) for name in LINKS}
    return "\n\n".join([_steps(links), _beside_peers(links["100"], accurate), _automatic(links, accurate)])


def _by_mode(runs: Runs, key: str = "seconds") -> dict[Mode, np.ndarray]:
    return {
        tuple(each[0]["mode"]): np.array([one[key] for one in each])
        for each in zip(*(run["ours"] for run in runs), strict=True)
    }


def _name(mode: Mode) -> str:
    return "no exchange" if mode == NONE else f"`{mode[0]}`" + ("" if mode[1] else ", serial")


def _best(runs: Runs, accurate: set[str]) -> Mode:
    times = _by_mode(runs)
    return min((mode for mode in times if mode[0] in accurate), key=lambda mode: np.median(times[mode]))


def _steps(links: dict[str, Runs]) -> str:
    def cell(runs: Runs, mode: Mode) -> str:
        measured, predicted = (1000 * np.median(_by_mode(runs, key)[mode]) for key in ("seconds", "predicted"))
        return f"{measured:,.0f} ({predicted:,.0f})"

    rows = [
        [_name(mode), f"{sent[0] / 1e6:.2f}", *(cell(runs, mode) for runs in links.values())]
        for mode, sent in _by_mode(links["100"], "bytes").items()
    ]
    return table(["Step in ms (predicted)", "MB sent", *LINKS.values()], rows)


def _beside_peers(runs: Runs, accurate: set[str]) -> str:
    best, times = _best(runs, accurate), _by_mode(runs)
    stock, hooked = (np.array([run["peers"][hook] for run in runs]) for hook in ("none", "powersgd"))
    rows = [
        ("Stock transformers with DDP", stock, stock / times[best], "at least 15", lambda ratio: ratio >= 15),
        ("The same with PyTorch's PowerSGD hook", hooked, hooked / times[best], "at least 2", lambda ratio: ratio >= 2),
        (
            "Ours with no exchange (ratio inverted)",
            times[NONE],
            times[best] / times[NONE],
            "at most 1.5",
            lambda ratio: ratio <= 1.5,
        ),
    ]
    return table(
        ["At 100 Mbit/s", "Step in ms", f"Ratio to {_name(best)}", "Target"],
        (
            [name, f"{1000 * np.median(seconds):,.0f}", spread(ratios), verdict(target, meets(np.median(ratios)))]
            for name, seconds, ratios, target, meets in rows
        ),
    )


def _automatic(links: dict[str, Runs], accurate: set[str]) -> str:
    choices, errors = [], []
    for name, runs in links.items():
        times, chosen = _by_mode(runs), [tuple(run["auto"]) for run in runs]
        own = np.array([times[mode][number] for number, mode in enumerate(chosen)])
        picks = "; ".join(f"{_name(mode)} ({count})" for mode, count in Counter(chosen).most_common())
        row = [LINKS[name], picks]
        for rivals in ({each for each in accurate if each.partition(":")[0] not in OWN_UPDATES}, accurate):
            ratios = own / times[best := _best(runs, rivals)]
            met = np.median(ratios) <= 1.1 and all(mode[0] in accurate for mode in chosen)
            row += [f"{_name(best)}: {spread(ratios)}", verdict("at most 1.1", met)]
        choices.append(row)
        predicted = _by_mode(runs, "predicted")
        error = np.median([abs(each / times[mode] - 1) for mode, each in predicted.items() if mode != NONE])
        errors.append([LINKS[name], f"{error:.1%}", verdict("under 15%", error < 0.15)])
    headings = ["", "`auto` chose", "Ratio to the best that keeps AdamW", "Target", "To the best of all", "Target"]
    return f"{table(headings, choices)}\n\n{table(['', 'Median error of the cost model', 'Target'], errors)}"
