"""--objectives and --task-schedule: which objectives a run has, and which of them each step has."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.errors import InputError
from bertsmith.options import ObjectiveOptions, TaskSchedule, listed
from bertsmith.pretraining.corpus.passages import Layout
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.training.job import TrainingState

Tasks = Sequence[str]


def continual_budgets(tasks: int, total: float) -> np.ndarray:
    """[stages, tasks], as in ERNIE 2.0."""
    return (np.tri(tasks) + np.diag(np.arange(1, tasks + 1))) * total / (tasks * (tasks + 1))


def _continual(tasks: Tasks, so_far: TrainingState, rng: np.random.Generator) -> Tasks:
    """What a step takes beyond a task's budget comes out of that task's next."""
    spent = [so_far.done_by_task.get(name, 0) for name in tasks]
    left = (continual_budgets(len(tasks), _planned(so_far)).cumsum(0) - spent).clip(0)
    stage = left[left.any(1).argmax()]
    return [tasks[rng.choice(len(tasks), p=stage / stage.sum())]]


def _planned(so_far: TrainingState) -> int:
    """Steps are timed before their number is known."""
    return max(so_far.planned, so_far.done + 1)


SCHEDULES: dict[TaskSchedule, Callable[[Tasks, TrainingState, np.random.Generator], Tasks]] = {
    "sum": lambda tasks, so_far, rng: tasks,
    "incremental": lambda tasks, so_far, rng: tasks[: 1 + len(tasks) * so_far.done // _planned(so_far)],
    "alternating": lambda tasks, so_far, rng: [tasks[so_far.steps % len(tasks)]],
    "continual": _continual,
}


@dataclass(frozen=True)
class Mix:
    weights: dict[str, float]  # of all that are listed, in that order
    schedule: TaskSchedule = "sum"
    always_mlm: bool = True
    no_aux: bool = False

    @staticmethod
    def of(options: ObjectiveOptions) -> "Mix":
        mix = Mix(_weights(options), options.task_schedule, options.always_mlm is not False, options.no_aux)
        for flag, given in (("--always-mlm", options.always_mlm), ("--no-aux", options.no_aux)):
            if given and "mlm" not in mix.weights:
                raise InputError(f"{flag} trains mlm, and --objectives lacks it. Add mlm there.")
        if mix.no_aux and not mix.always_mlm:
            raise InputError("--no-aux trains mlm on every step. Leave out --no-always-mlm.")
        for tasks in mix.fullest_steps():
            layout = layout_of(tasks)
            if layout.partners and layout.pair not in (None, "so"):
                partnered = next(name for name in tasks if OBJECTIVES[name].needs == "partners")
                raise InputError(
                    f"{layout.pair} and {partnered} cannot share a step: {partnered} needs rows that are consecutive "
                    f"passages, and {layout.pair} fills them from elsewhere. Use so in its place, or "
                    "--task-schedule alternating or continual."
                )
        return mix

    @property
    def trained(self) -> list[str]:
        return ["mlm"] if self.no_aux else list(self.weights)

    @property
    def scheduled(self) -> list[str]:
        return [name for name in self.weights if not (self.always_mlm and name == "mlm")] or ["mlm"]

    def tasks(self, so_far: TrainingState, rng: np.random.Generator) -> list[str]:
        """Those of the next step."""
        return self._completed(SCHEDULES[self.schedule](self.scheduled, so_far, rng), so_far.steps)

    def fullest_steps(self) -> list[list[str]]:
        """Any step has one of these lists of objectives, or a part of one."""
        if self.schedule in ("sum", "incremental"):
            return [self._completed(self.scheduled, turn) for turn in range(len(self.scheduled))]
        return [self._completed([name], 0) for name in self.scheduled]

    def _completed(self, tasks: Tasks, turn: int) -> list[str]:
        shaping = [name for name in tasks if OBJECTIVES[name].shapes]
        waiting = {name for at, name in enumerate(shaping) if at != turn % len(shaping)}
        always = {"mlm"} if self.always_mlm else set()
        return [name for name in self.weights if name in {*tasks, *always} - waiting]


def layout_of(tasks: Tasks) -> Layout:
    needs = {OBJECTIVES[name].needs: name for name in tasks}
    return Layout(needs.get("pair"), "partners" in needs)


def _weights(options: ObjectiveOptions) -> dict[str, float]:
    weights: dict[str, float] = {}
    for item in filter(None, map(str.strip, re.split("[,;]", ",".join(listed(options.objectives))))):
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
