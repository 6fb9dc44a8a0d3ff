"""Contenders that take turns step by step, so that a machine's changing load hits them alike.

Each is a process of its own, so that its peak memory is its own. It waits for a line on standard input, and answers
with a line of JSON.
"""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.common import wait_for_peak


@dataclass(frozen=True)
class Finish:
    seconds: np.ndarray  # [steps]
    peak_bytes: int
    result: Any


def race(module: str, contenders: Sequence[Sequence[object]], steps: int) -> list[Finish]:
    """Each contender is a list of arguments to `python -m module`."""
    commands = [[sys.executable, "-m", module, *map(str, arguments)] for arguments in contenders]
    processes = [subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        for process in processes:
            _answer(process)  # all are loaded before any is timed
        seconds = np.array([[_turn(process) for process in processes] for _ in range(steps)]).T
        return [_finish(process, spent) for process, spent in zip(processes, seconds, strict=True)]
    finally:
        for process in processes:
            process.kill()  # when one fails, the others would train on alone


def _finish(process: subprocess.Popen[str], seconds: np.ndarray) -> Finish:
    result = _turn(process)
    return Finish(seconds, wait_for_peak(process), result)


def _turn(process: subprocess.Popen[str]) -> Any:
    time.sleep(0.1)  # the last contender's threads spin for a moment
    print(file=process.stdin, flush=True)
    return _answer(process)


def _answer(process: subprocess.Popen[str]) -> Any:
    assert process.stdout
    if not (line := process.stdout.readline()):
        raise subprocess.CalledProcessError(process.wait(), process.args)
    return json.loads(line)


class Turns:
    """A contender's side of the race."""

    def __init__(self) -> None:
        self._started = 0.0
        self._answers, sys.stdout = sys.stdout, sys.stderr

    def call(self, verb: str, *arguments: Any, **options: Any) -> Any:
        import bertsmith
        from bertsmith.training.stepper import StepRunner

        step = StepRunner.step

        def step_in_turn(stepper: StepRunner, rate: float) -> None:
            if not self._started:
                self.wait()
            step(stepper, rate)
            self.wait()

        StepRunner.step = step_in_turn
        return getattr(bertsmith, verb)(*arguments, **options)

    def train(self, trainer: Any) -> None:
        import transformers

        callback = transformers.TrainerCallback()
        callback.on_train_begin = callback.on_step_end = lambda *_, **__: self.wait()
        trainer.add_callback(callback)
        trainer.train()

    def answer(self, value: object = None) -> None:
        """The contender calls this once, at its end, with its result."""
        print(json.dumps(value), file=self._answers, flush=True)

    def wait(self) -> None:
        self.answer(time.perf_counter() - self._started)
        sys.stdin.readline()
        self._started = time.perf_counter()
