"""Where a training step's time goes, and its useful arithmetic beside a large `torch.mm`."""

import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import bertsmith
from benchmarks.common import BATCH_SIZE, spread, table, verdict
from benchmarks.training import MODELS, only_steps
from bertsmith.training.stepper import StepRunner

WARM_UP, TIMED, PROFILED = 6, 10, 7
LARGE, TARGET = 3072, 0.8
RUNS = [("MiniLM-L6", "Banking77"), ("BERT-base", "Banking77"), ("BERT-base", "MRPC")]
PARTS = {
    "Matrix products": "aten::(add|b)?mm$|mkldnn::",
    "Attention": "_RowAttention",
    "Bias, dropout, residual and norm": "_AddNorm|_Dropout|layer_norm",
    "Bias and GELU": "_BiasGelu",
    "Converting and copying": "aten::copy_",
    "Clipping and AdamW": "adamw|vector_norm",
    "All else": "",
}


def run(scratch: Path, precision: str = "fp32") -> str:
    columns = [_measure(*each, precision, scratch / str(number)) for number, each in enumerate(RUNS)]
    return table(["", *(", ".join(each) for each in RUNS)], [[key, *(c[key] for c in columns)] for key in columns[0]])


def _measure(model: str, name: str, precision: str, out: Path) -> dict[str, str]:
    found, step = {}, StepRunner.step

    def measuring(stepper: StepRunner, rate: float) -> None:
        for _ in range(WARM_UP):
            step(stepper, rate)
        square, rounds = torch.randn(LARGE, LARGE, dtype=stepper._dtype), []
        for _ in range(TIMED):
            tokens, started = stepper.outcome.tokens, time.perf_counter()
            step(stepper, rate)
            between = time.perf_counter()
            torch.mm(square, square)
            peak = 2 * LARGE**3 / (time.perf_counter() - between)
            rounds.append((between - started, _operations(stepper, stepper.outcome.tokens - tokens), peak))
        seconds, operations, peaks = np.array(rounds).T
        profiles = [_profiled(lambda: step(stepper, rate)) for _ in range(PROFILED)]
        spent = Counter({part: np.median([each[part] for each in profiles]) for part in PARTS})
        shares = operations / seconds / peaks
        found.update(
            {"Step, ms": f"{1e3 * np.median(seconds):,.0f}"}
            | {part: f"{spent[part] / spent.total():.0%}" for part in PARTS}
            | {
                "Useful GFLOP/s": f"{np.median(operations / seconds) / 1e9:.0f}",
                "`torch.mm` in the same arithmetic, GFLOP/s": f"{np.median(peaks) / 1e9:.0f}",
                "Ratio": spread(shares),
                "Target": verdict(f"{TARGET}", np.median(shares) >= TARGET) if model == "BERT-base" else "",
            }
        )

    with mock.patch.object(StepRunner, "step", measuring):
        bertsmith.finetune(model=MODELS[model], steps=1, precision=precision, **only_steps(name, out))
    return found


def _profiled(step: Callable[[], None]) -> Counter[str]:
    """One step at a time: over many, the profiler's records fragment the heap, and copies pay for page faults."""
    with torch.profiler.profile() as profile:
        step()
    spent = Counter[str]()
    for event in profile.key_averages():
        spent[next(part for part in PARTS if re.search(PARTS[part], event.key))] += event.self_cpu_time_total
    return spent


def _operations(stepper: StepRunner, tokens: int) -> int:
    """Of the layers' matrices alone, forward and backward. The last layer is needed for one token a row."""
    *lower, last = (
        sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)
        for layer in stepper._setting.job.encoder.layers
    )
    return 6 * (tokens * sum(lower) + BATCH_SIZE * last)
