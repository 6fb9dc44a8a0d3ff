"""Fine-tuning speed and memory, beside transformers' Trainer.

Each contender is a process of its own, so that its peak memory is its own. They take turns step by step, so that
a machine's changing load hits them alike.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, data, spread, table, verdict, wait_for_peak

STEPS = 50  # Trainer sorts 50 batches at a time by length: any other number would favour long or short rows
SETS = {
    "Banking77": ("banking77/train.csv", ["text"], "category", 2.7),
    "MRPC": ("glue/MRPC/train.tsv", ["#1 String", "#2 String"], "Quality", 2.0),
}
CONTENDERS = ("bertsmith", "defaults", "grouped")


def run(scratch: Path) -> str:
    speeds, memories = [], []
    for name, (*_, target) in SETS.items():
        (ours, defaults, grouped), peaks = _race(name, scratch)
        rates = [f"{STEPS * BATCH_SIZE / seconds.sum():.1f}" for seconds in (ours, defaults, grouped)]
        ratios = defaults / ours
        met = verdict(f"{target}", np.median(ratios) >= target)
        speeds.append([name, *rates, spread(ratios), met, f"{grouped.sum() / ours.sum():.2f}"])
        memories.append([name, *(f"{peak / 1e6:,.0f}" for peak in peaks), verdict("no more", peaks[0] <= peaks[1])])
    contenders = ["bertsmith", "`Trainer`", "`Trainer`, length grouping"]
    return "\n\n".join(
        [
            table(["Examples/s", *contenders, "Ratio to `Trainer`", "Target", "Ratio to length grouping"], speeds),
            table(["Peak memory, MB", *contenders, "Target"], memories),
        ]
    )


def _race(name: str, scratch: Path) -> tuple[np.ndarray, list[int]]:
    """Seconds [contenders, steps], and each contender's peak memory."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, contender, name, str(scratch / f"{contender}-{name}")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for contender in CONTENDERS
    ]
    for process in processes:
        _answer(process)  # all are loaded before any is timed
    seconds = [[_turn(process) for process in processes] for _ in range(STEPS)]
    for process in processes:
        print(file=process.stdin, flush=True)
    return np.array(seconds).T, [wait_for_peak(process) for process in processes]


def _turn(process: subprocess.Popen[str]) -> float:
    time.sleep(0.1)  # the last contender's threads spin for a moment
    print(file=process.stdin, flush=True)
    return _answer(process)


def _answer(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    return float(process.stdout.readline())


class _Turns:
    """In a contender: reports the time of each turn, and waits for the next."""

    def __init__(self) -> None:
        self.started = 0.0
        self.answers, sys.stdout = sys.stdout, sys.stderr

    def wait(self) -> None:
        print(time.perf_counter() - self.started, file=self.answers, flush=True)
        sys.stdin.readline()
        self.started = time.perf_counter()


def _bertsmith(name: str, out: str, turns: _Turns) -> None:
    import bertsmith
    from bertsmith.training.loop import Stepper

    step = Stepper.step

    def step_in_turn(self: Stepper[Any], rate: float) -> None:
        if not turns.started:
            turns.wait()
        step(self, rate)
        turns.wait()

    Stepper.step = step_in_turn
    file, texts, label, _ = SETS[name]
    bertsmith.finetune(data(file), out=out, model=MINILM, text=texts, label=label, steps=STEPS, batch_size=BATCH_SIZE)


def _trainer(name: str, out: str, turns: _Turns, *, grouped: bool) -> None:
    import transformers

    from benchmarks import peers

    class InTurn(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            turns.wait()

    file, texts, label, _ = SETS[name]
    trainer = peers.trainer(file, texts, label, Path(out), grouped=grouped, max_steps=STEPS)
    trainer.add_callback(InTurn())
    trainer.train()


if __name__ == "__main__":
    contender, name, out = sys.argv[1:]
    if contender == "bertsmith":
        _bertsmith(name, out, _Turns())
    else:
        _trainer(name, out, _Turns(), grouped=contender == "grouped")
