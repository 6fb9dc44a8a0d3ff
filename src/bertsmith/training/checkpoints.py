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
from bertsmith.inference.files import explaining_full_disk, remove_partials, sync
from bertsmith.training.checkpoint_file import DamagedError, flat, nested, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)

DIVERGENCE_ADVICE = "Lower --lr, or use --precision fp32."


class Part(Protocol):
    def state_dict(self) -> State:
        """The live tensors, not copies of them."""

    def load_state_dict(self, state: State) -> None:
        """Copies what it keeps: the tensors are mapped from a file that will be removed."""


CHECKPOINTS = "checkpoints"
NAME = "step-{}.safetensors"
# A run that trains more than once has a series for each student or round, and one for each search that orders them.
SEARCH, STUDENT_PLAN = "search-", "students-"
PLANS = f"(?:{SEARCH}|{STUDENT_PLAN})"
ANY_SERIES = rf"(?:(?:round|student)-\d+-|{PLANS})?"
SECONDS_BETWEEN_SAVES = 120


class Checkpoints:
    """Process 0 reads and writes them for all. A part that differs between processes is there as name@1 and so on."""

    def __init__(self, out: Path, every: int | None, world: World, series: str = "") -> None:
        self._out, self._every, self._world, self._series = out, every, world, series
        self._whole: int | None = None  # the step of the latest that is known to be
        self._saved_at = time.monotonic()

    def latest(self) -> dict[str, State]:
        """This process's view of the latest whole checkpoint. Empty if there is none."""
        states: dict[str, State] = {}
        self._whole = self._world.from_first(lambda: self._read_into(states)).get("step")
        if self._whole is None:
            return {}
        return nested(self._world.scatter(lambda rank: flat(_view(states, rank, self._world.size))))

    def due(self, step: int) -> bool:
        if self._every:
            return step > 0 and step % self._every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, step: int, parts: Mapping[str, Part], differing: Set[str]) -> None:
        if step == self._whole:
            return
        states: dict[str, State] = {}
        for name, part in parts.items():
            copies = self._world.gather(part.state_dict()) if name in differing else [part.state_dict()]
            states |= {_name(name, rank): state for rank, state in enumerate(copies)}
        self._world.from_first(lambda: self._write(step, states))
        self._whole, self._saved_at = step, time.monotonic()

    def _read_into(self, states: dict[str, State]) -> State:
        remove_partials(self._out / CHECKPOINTS, "*" + NAME.format("*"))
        found = saved_checkpoints(self._out, self._series)
        for step, path in sorted(found.items(), reverse=True):
            try:
                states |= read_checkpoint(path)
            except DamagedError as error:
                log.warning(f"The checkpoint {path} is damaged ({error}), and is not used.")
                continue
            return {"step": step}
        if found:
            log.warning("No checkpoint is whole, so training starts again.")
        return {}

    def _write(self, step: int, states: Mapping[str, State]) -> None:
        """Keeps this one and the last whole one, whichever steps any damaged ones are named for."""
        if not all(value.isfinite().all() for value in flat(states).values() if isinstance(value, Tensor)):
            raise InputError(f"The loss, gradients or weights are not finite at step {step}. {DIVERGENCE_ADVICE}")
        path = self._out / CHECKPOINTS / (self._series + NAME.format(f"{step:08}"))
        with explaining_full_disk(path.parent):
            path.parent.mkdir(exist_ok=True)
            sync(self._out)
        write_checkpoint(path, states)
        for other, its_path in saved_checkpoints(self._out, self._series).items():
            if other not in (step, self._whole):
                its_path.unlink()


def _name(part: str, rank: int) -> str:
    return f"{part}@{rank}" if rank else part


def _view(states: Mapping[str, State], rank: int, size: int) -> dict[str, State]:
    """With another number of processes each gets the mean, so that the mean of residuals stays what it was."""
    view = {}
    for part in (name for name in states if "@" not in name):
        copies = [state for name, state in states.items() if name.partition("@")[0] == part]
        view[part] = states[_name(part, rank)] if len(copies) == size else states[part] | _means(copies)
    return view


def _means(copies: Sequence[State]) -> State:
    floats = (key for key, value in copies[0].items() if isinstance(value, Tensor) and value.is_floating_point())
    return {key: torch.stack([copy[key] for copy in copies]).mean(0) for key in floats if len(copies) > 1}


def _saved(out: Path, series: str) -> Iterator[tuple[int, Path]]:
    for path in (out / CHECKPOINTS).glob("*"):
        if found := re.fullmatch(series + NAME.format(r"(\d+)"), path.name):
            yield int(found[1]), path


def saved_checkpoints(out: Path, series: str = "") -> dict[int, Path]:
    return dict(_saved(out, series))


def remove_checkpoints(out: Path, series: str = ANY_SERIES) -> None:
    """Files that users put among them stay."""
    folder = out / CHECKPOINTS
    remove_partials(folder, "*" + NAME.format("*"))
    for _, path in list(_saved(out, series)):
        path.unlink()
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
