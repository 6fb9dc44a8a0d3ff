"""--objectives and --task-schedule: which objectives a run has, and which of them each step has."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bertsmith.choices import TaskSchedule
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import ObjectiveOptions
from bertsmith.pretraining.corpus.passages import ExampleFormat
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.training.job import TrainingState

Tasks = Sequence[str]


def continual_budgets(tasks: int, total: float) -> np.ndarray:
    """Divide `total` into a budget for each stage and task, [stages, tasks], as in ERNIE 2.0."""
    return (np.tri(tasks) + np.diag(np.arange(1, tasks + 1))) * total / (tasks * (tasks + 1))


def _continual(tasks: Tasks, state: TrainingState, rng: np.random.Generator) -> Tasks:
    """Draw a task in proportion to its budget left in this stage. An overshoot comes out of its next budget."""
    spent = [state.done_by_task.get(name, 0) for name in tasks]
    left = (continual_budgets(len(tasks), _planned(state)).cumsum(0) - spent).clip(0)
    stage = left[left.any(1).argmax()]
    return [tasks[rng.choice(len(tasks), p=stage / stage.sum())]]


def _planned(state: TrainingState) -> int:
    """Return the run's length, or a stand-in for the steps that are timed before it is known."""
    return max(state.planned, state.done + 1)


SCHEDULES: dict[TaskSchedule, Callable[[Tasks, TrainingState, np.random.Generator], Tasks]] = {
    "sum": lambda tasks, state, rng: tasks,
    "incremental": lambda tasks, state, rng: tasks[: 1 + len(tasks) * state.done // _planned(state)],
    "alternating": lambda tasks, state, rng: [tasks[state.steps % len(tasks)]],
    "continual": _continual,
}


@dataclass(frozen=True)
class ObjectiveMix:
    """A run's objectives, with their weights and their schedule."""

    weights: dict[str, float]  # of all that are listed, in that order
    schedule: TaskSchedule = "sum"
    always_mlm: bool = True
    no_aux: bool = False

    @classmethod
    def of(cls, options: ObjectiveOptions) -> Self:
        """Parse the options, and refuse objectives that cannot share a step."""
        mix = cls(_parse_weights(options), options.task_schedule, options.always_mlm is not False, options.no_aux)
        for flag, given in (("--always-mlm", options.always_mlm), ("--no-aux", options.no_aux)):
            if given and "mlm" not in mix.weights:
                raise InputError(f"{flag} trains mlm, and --objectives lacks it. Add mlm there.")
        if mix.no_aux and not mix.always_mlm:
            raise InputError("--no-aux trains mlm on every step. Leave out --no-always-mlm.")
        for tasks in mix.fullest_steps():
            form = format_of(tasks)
            if form.partners and form.pair not in (None, "so"):
                partnered = next(name for name in tasks if OBJECTIVES[name].needs == "partners")
                raise InputError(
                    f"{form.pair} and {partnered} cannot share a step: {partnered} needs rows that are consecutive "
                    f"passages, and {form.pair} fills them from elsewhere. Use so in its place, or "
                    "--task-schedule alternating or continual."
                )
        return mix

    @property
    def trained(self) -> list[str]:
        """The objectives whose losses are trained on."""
        return ["mlm"] if self.no_aux else list(self.weights)

    @property
    def scheduled(self) -> list[str]:
        """The objectives that the schedule chooses among."""
        return [name for name in self.weights if not (self.always_mlm and name == "mlm")] or ["mlm"]

    def tasks(self, state: TrainingState, rng: np.random.Generator) -> list[str]:
        """Choose the objectives of the next step."""
        return self._resolve(SCHEDULES[self.schedule](self.scheduled, state, rng), state.steps)

    def fullest_steps(self) -> list[list[str]]:
        """List the largest sets of objectives in one step. Every step has one of them, or a subset."""
        if self.schedule in ("sum", "incremental"):
            return [self._resolve(self.scheduled, turn) for turn in range(len(self.scheduled))]
        return [self._resolve([name], 0) for name in self.scheduled]

    def _resolve(self, tasks: Tasks, turn: int) -> list[str]:
        """Add mlm if it is always on, and let the objectives that exclude each other take turns."""
        exclusive = [name for name in tasks if OBJECTIVES[name].exclusive]
        waiting = {name for at, name in enumerate(exclusive) if at != turn % len(exclusive)}
        always = {"mlm"} if self.always_mlm else set()
        return [name for name in self.weights if name in {*tasks, *always} - waiting]


def format_of(tasks: Tasks) -> ExampleFormat:
    """Return the format of the examples that these objectives need together."""
    needs = {OBJECTIVES[name].needs: name for name in tasks}
    return ExampleFormat(needs.get("pair"), "partners" in needs)


def _parse_weights(options: ObjectiveOptions) -> dict[str, float]:
    weights: dict[str, float] = {}
    for item in filter(None, map(str.strip, re.split("[,;]", ",".join(as_list(options.objectives))))):
        name, colon, weight = (part.strip() for part in item.lower().partition(":"))
        if (name := name.replace("-", "_")) not in OBJECTIVES:
            raise InputError(f"--objectives: there is no objective {name!r}. Choose from {', '.join(OBJECTIVES)}.")
        if name in weights:
            raise InputError(f"--objectives names {name} twice. For more weight, write {name}:2.")
        try:
            weights[name] = float(weight) if colon else 1.0
        except ValueError:
            weights[name] = math.nan
        if not 0 < weights[name] < math.inf:
            raise InputError(f"--objectives {item}: a weight is a number above 0, as in {name}:0.5.")
    if not weights:
        raise InputError(f"--objectives names none. Choose from {', '.join(OBJECTIVES)}.")
    return weights
