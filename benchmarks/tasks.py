"""Score and training speed on every task, beside transformers' Trainer at equal steps and settings.

To try out some sets, leaving the docs as they are: python -m benchmarks.tasks TREC MSRA [--steps N]
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import task_pair
from benchmarks.common import spread, table
from benchmarks.task_peer import save_start
from benchmarks.task_sets import SETS
from benchmarks.turns import Finish, race

METRICS = {"classification": "accuracy", "regression": "Pearson", "multilabel": "micro-F1", "tagging": "entity F1"}
HEADINGS = ["", "Steps", "Learning rate", "bertsmith", "`Trainer`", "Speed ratio"]


def run(scratch: Path, names: Iterable[str] = SETS, steps: int | None = None) -> str:
    rows = []
    for name in names:
        rows.append(_compare(name, steps or SETS[name].steps, scratch))
        print(table(HEADINGS, rows[-1:]), flush=True)
    return table(HEADINGS, rows)


def _compare(name: str, steps: int, scratch: Path) -> list[str]:
    task_set = SETS[name]
    pairs = [_race(name, steps, seed, scratch) for seed in range(task_set.seeds)]
    ours, theirs = 100 * np.array([[finish.result[0] for finish in pair] for pair in pairs]).T  # [seeds] each
    ratios = np.concatenate([peer.seconds / own.seconds for own, peer in pairs])
    same_tokens = all(own.result[1] == peer.result[1] for own, peer in pairs)
    return [
        f"{name}, {METRICS[task_set.task]}" + ("" if same_tokens else " (**the batches differed**)"),
        f"{steps} of {task_set.batch_size} rows",
        f"{task_set.rate:g}",
        *map(_points, (ours, theirs)),
        spread(ratios),
    ]


def _race(name: str, steps: int, seed: int, scratch: Path) -> list[Finish]:
    task_set = SETS[name]
    with TemporaryDirectory(dir=scratch) as folder:
        start, (training, scored) = Path(folder, "start"), task_set.files(Path(folder))
        save_start(task_set, task_set.read(training), seed, start)
        contenders = [(each, name, steps, seed, start, training, scored) for each in task_pair.CONTENDERS]
        return race(task_pair.__name__, contenders, steps)


def _points(scores: np.ndarray) -> str:
    by_seed = ", ".join(f"{score:.1f}" for score in scores)
    return f"{scores.mean():.2f}" + (f" ({by_seed})" if len(scores) > 1 else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run(Path(scratch), arguments.sets, arguments.steps)
