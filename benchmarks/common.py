"""What the benchmarks share: the data, running the command, and writing tables."""

import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PAGE = Path(__file__).parent.parent / "docs/benchmarks.md"
BATCH_SIZE = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY_MODEL = "google/bert_uncased_L-2_H-128_A-2"
BERT_BASE = "google-bert/bert-base-uncased"
SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def data(name: str) -> Path:
    return Path(os.environ["BERTSMITH_DATA"], name)


def read(name: str) -> list[dict[str, str]]:
    """For the peers, which must owe nothing to our reader."""
    dialect: dict[str, Any] = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if name.endswith(".tsv") else {}
    with data(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


@dataclass(frozen=True)
class Run:
    result: dict[str, Any]
    seconds: float
    peak_bytes: int


def bertsmith(*arguments: object, as_json: bool = True) -> Run:
    started = time.perf_counter()
    command = [sys.executable, "-m", "bertsmith", *map(str, arguments), *["--json"] * as_json]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert process.stdout
    output = process.stdout.read()
    peak = wait_for_peak(process)
    return Run(json.loads(output) if as_json else {}, time.perf_counter() - started, peak)


def wait_for_peak(process: subprocess.Popen[str]) -> int:
    """The most resident memory that the process ever had, in bytes."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def spread(ratios: np.ndarray) -> str:
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
