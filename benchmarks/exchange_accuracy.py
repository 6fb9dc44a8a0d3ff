"""Each exchange at its own defaults, trained to the end, beside all-reduce."""

import json
import os
import statistics
import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import bertsmith
from benchmarks.common import MINILM, TINY_MODEL, data, table
from benchmarks.kept import is_due, keep, kept, runs_folder
from bertsmith.distributed.launch import loopback_only

EXCHANGES = (
    "allreduce", "fp16", "powersgd:4", "topk:0.01", "mstopk:0.01", "topk-global:0.01", "randomk:0.1", "signsgd",
    "local:16", "sparseloco:8",
)  # fmt: skip
WITH_FOUR = ("local:16", "sparseloco:8")  # what `auto` may take, and depends on the number of processes
MODELS = {"BERT-tiny": TINY_MODEL, "MiniLM": MINILM}
METRICS = {"Banking77": "accuracy", "CoNLL": "f1"}
SEEDS = 3
CONLL_SENTENCES = 3000


class Case(NamedTuple):
    model: str
    data: str
    head: str
    processes: int

    def __str__(self) -> str:
        return f"{self.data}, {self.head}" + f", {self.processes} processes" * (self.processes > 2)

    def path(self, root: Path, exchange: str, seed: int) -> Path:
        return root / "-".join(map(str, self)) / f"{exchange.partition(':')[0]}-{seed}.json"


STARTS = (*product(("Banking77", "CoNLL"), ("random", "probe"), [2]), ("Banking77", "probe", 4))
CASES = [Case(model, *start) for model in MODELS for start in STARTS]


def run(scratch: Path) -> str:
    root, sentences = runs_folder(scratch) / "exchanges", data("conll2003/eng.train").read_text("utf-8").split("\n\n")
    (scratch / "train.conll").write_text("\n\n".join(sentences[:CONLL_SENTENCES]), "utf-8")
    files = {
        "Banking77": {"data": data("banking77/train.csv"), "test": data("banking77/test.csv")},
        "CoNLL": {"data": scratch / "train.conll", "test": data("conll2003/eng.testb")},
    }
    for case in CASES:
        options = files[case.data] | {"model": MODELS[case.model], "head_init": case.head, "out": scratch / "model"}
        calls = {
            str(path): options | {"exchange": exchange, "seed": seed}
            for seed, exchange in product(range(SEEDS), EXCHANGES if case.processes == 2 else WITH_FOUR)
            if is_due(path := case.path(root, exchange, seed))
        }
        if calls:  # in one start of the processes, which takes as long as a short run
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
            arguments = "--nproc-per-node", str(case.processes), "-m", __name__, json.dumps(calls, default=str)
            subprocess.run([*torchrun, *arguments], check=True, env=os.environ | loopback_only())
    return "\n\n".join(filter(None, (_table(model, root) for model in MODELS)))


def _table(model: str, root: Path) -> str:
    def scores(case: Case, exchange: str) -> list[float]:
        runs = filter(None, (kept(case.path(root, exchange, seed)) for seed in range(SEEDS)))
        return [100 * each["test"][METRICS[case.data]] for each in runs]

    columns = {}
    for case in (Case(model, *start) for start in STARTS):
        found = [scores(case, exchange) for exchange in EXCHANGES]
        if seeds := min(map(len, filter(None, found)), default=0):
            heading = f"{case} ({seeds} seed{'s' * (seeds > 1)})"
            columns[heading] = [f"{statistics.mean(each[:seeds]):.1f}" if each else "" for each in found]
    rows = [[f"`{name}`", *cells] for name, *cells in zip(EXCHANGES, *columns.values(), strict=True) if any(cells)]
    return table([model, *columns], rows) if rows else ""


def _train(calls: dict[str, dict[str, Any]]) -> None:
    """Make the calls, as one of torchrun's processes. Each key is the file for a call's figures."""
    for path, options in calls.items():
        result = bertsmith.finetune(**options, overwrite=True)
        if os.environ["RANK"] == "0":
            keep(Path(path), {"validation": result.metrics, "test": result.test_metrics})


if __name__ == "__main__":
    _train(json.loads(sys.argv[1]))
