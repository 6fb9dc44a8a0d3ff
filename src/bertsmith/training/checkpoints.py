"""--out/checkpoints: what a checkpoint holds, when to save one, which to keep, and which to resume from."""

import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from bertsmith.distributed.world import State, World
from bertsmith.errors import InputError
from bertsmith.inference.files import explain_full_disk, remove_partials, sync
from bertsmith.training.checkpoint_file import (
    DamagedError,
    flatten_states,
    read_checkpoint,
    unflatten_states,
    write_checkpoint,
)

log = logging.getLogger(__name__)

DIVERGENCE_ADVICE = "Lower --lr, or use --precision fp32."


class Stateful(Protocol):
    """A component of a checkpoint."""

    def state_dict(self) -> State:
        """Return the live tensors, not copies of them."""

    def load_state_dict(self, state: State) -> None:
        """Restore a state by copying it: its tensors are mapped from a file that will be removed."""


CHECKPOINTS = "checkpoints"
NAME = "step-{}.safetensors"
# A run that trains more than once has a series for each student, round or fold, and for each search among them.
SEARCH, STUDENT_PLAN = "search-", "students-"
PLANS = f"(?:{SEARCH}|{STUDENT_PLAN})"
ANY_SERIES = rf"(?:(?:round|student|fold)-\d+-|{PLANS})?"
SECONDS_BETWEEN_SAVES = 120
TRAINING_PER_SAVING = 20  # over a slow link, gathering the ranks' states can take minutes


class Checkpoints:
    """A series of checkpoints, which rank 0 reads and writes for all. Other ranks' states are stored as name@rank."""

    def __init__(self, out: Path, every: int | None, world: World, series: str = "") -> None:
        self._out, self._every, self._world, self._series = out, every, world, series
        self._intact_step: int | None = None  # the step of the latest checkpoint that is known to be intact
        self._saved_at, self._saving_seconds = time.monotonic(), 0.0

    def latest(self) -> dict[str, State]:
        """Load this rank's states from the latest intact checkpoint. They are empty if there is none."""
        states: dict[str, State] = {}
        self._intact_step = self._world.run_on_first(lambda: self._read_into(states)).get("step")
        if self._intact_step is None:
            return {}
        return unflatten_states(
            self._world.scatter(lambda rank: flatten_states(_states_of_rank(states, rank, self._world.size)))
        )

    def due(self, step: int) -> bool:
        """Tell whether to save now: every --save-every steps, or else by the clock."""
        if self._every:
            return step > 0 and step % self._every == 0
        return time.monotonic() - self._saved_at >= max(
            SECONDS_BETWEEN_SAVES, TRAINING_PER_SAVING * self._saving_seconds
        )

    def save(self, step: int, parts: Mapping[str, Stateful], per_rank: Set[str]) -> None:
        """Save the components. Those named in `per_rank` are gathered from every rank."""
        if step == self._intact_step:
            return
        started, states = time.monotonic(), dict[str, State]()
        for name, component in parts.items():
            copies = self._world.gather(component.state_dict()) if name in per_rank else [component.state_dict()]
            states |= {_name(name, rank): state for rank, state in enumerate(copies)}
        self._world.run_on_first(lambda: self._write(step, states))
        self._intact_step, self._saved_at = step, time.monotonic()
        self._saving_seconds = self._saved_at - started

    def _read_into(self, states: dict[str, State]) -> State:
        remove_partials(self._out / CHECKPOINTS, "*" + NAME.format("*"))
        paths = saved_checkpoints(self._out, self._series)
        for step, path in sorted(paths.items(), reverse=True):
            try:
                states |= read_checkpoint(path)
            except DamagedError as error:
                log.warning(f"The checkpoint {path} is damaged ({error}), and is not used.")
                continue
            return {"step": step}
        if paths:
            log.warning("No checkpoint is whole, so training starts again.")
        return {}

    def _write(self, step: int, states: Mapping[str, State]) -> None:
        """Write a checkpoint, and remove all others but the previous intact one."""
        if not all(value.isfinite().all() for value in flatten_states(states).values() if isinstance(value, Tensor)):
            raise InputError(f"The loss, gradients or weights are not finite at step {step}. {DIVERGENCE_ADVICE}")
        path = self._out / CHECKPOINTS / (self._series + NAME.format(f"{step:08}"))
        with explain_full_disk(path.parent):
            path.parent.mkdir(exist_ok=True)
            sync(self._out)
        write_checkpoint(path, states)
        for other, other_path in saved_checkpoints(self._out, self._series).items():
            if other not in (step, self._intact_step):
                other_path.unlink()


def _name(component: str, rank: int) -> str:
    return f"{component}@{rank}" if rank else component


def _states_of_rank(states: Mapping[str, State], rank: int, size: int) -> dict[str, State]:
    """Return one rank's states. If the world size has changed, each gets the mean, which keeps the residuals' mean."""
    view = {}
    for component in (name for name in states if "@" not in name):
        copies = [state for name, state in states.items() if name.partition("@")[0] == component]
        view[component] = states[_name(component, rank)] if len(copies) == size else states[component] | _means(copies)
    return view


def _means(copies: Sequence[State]) -> State:
    floats = (key for key, value in copies[0].items() if isinstance(value, Tensor) and value.is_floating_point())
    return {key: torch.stack([copy[key] for copy in copies]).mean(0) for key in floats if len(copies) > 1}


def _list_checkpoints(out: Path, series: str) -> Iterator[tuple[int, Path]]:
    for path in (out / CHECKPOINTS).glob("*"):
        if match := re.fullmatch(series + NAME.format(r"(\d+)"), path.name):
            yield int(match[1]), path


def saved_checkpoints(out: Path, series: str = "") -> dict[int, Path]:
    """Return the checkpoint files of a series, by step."""
    return dict(_list_checkpoints(out, series))


def remove_checkpoints(out: Path, series: str = ANY_SERIES) -> None:
    """Remove the checkpoints of a series. Files that users put among them stay."""
    folder = out / CHECKPOINTS
    remove_partials(folder, "*" + NAME.format("*"))
    for _, path in list(_list_checkpoints(out, series)):
        path.unlink()
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
