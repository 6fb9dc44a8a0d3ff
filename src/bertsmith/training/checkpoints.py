"""--out/checkpoints: when to save, which checkpoints to keep, and which to resume from."""

import logging
import time
from pathlib import Path

from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.runtime.files import explaining_full_disk, remove_partials, sync
from bertsmith.training.checkpoint_file import DamagedError, read_checkpoint, write_checkpoint
from bertsmith.training.state import DIVERGENCE_ADVICE, Part

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
NAME = "step-{}.safetensors"
SECONDS_BETWEEN_SAVES = 120


class Checkpoints:
    def __init__(self, out: Path, every: int | None, **parts: Part) -> None:
        self._out, self._every, self._parts = out, every, parts
        self._whole: Path | None = None  # the latest that is known to be
        self._saved_at = time.monotonic()

    def resume(self) -> bool:
        """Loads the latest whole checkpoint into the parts, if there is one."""
        remove_partials(self._out / CHECKPOINTS, NAME.format("*"))
        found = saved_checkpoints(self._out)
        for step, path in sorted(found.items(), reverse=True):
            try:
                states = read_checkpoint(path)
            except DamagedError as error:
                log.warning(f"The checkpoint {path} is damaged ({error}), and is not used.")
                continue
            for name, part in self._parts.items():
                part.load_state_dict(states[name])
            self._whole = path
            log.info(f"Resuming from step {step:,}")
            return True
        if found:
            log.warning("No checkpoint is whole, so training starts again.")
        return False

    def due(self, step: int) -> bool:
        if self._every:
            return step > 0 and step % self._every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, step: int) -> None:
        """Keeps this one and the last whole one, whichever steps any damaged ones are named for."""
        path = self._out / CHECKPOINTS / NAME.format(f"{step:08}")
        if path == self._whole:
            return
        states = {name: part.state_dict() for name, part in self._parts.items()}
        tensors = (value for state in states.values() for value in state.values() if isinstance(value, Tensor))
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(f"The loss, gradients or weights are not finite at step {step}. {DIVERGENCE_ADVICE}")
        with explaining_full_disk(path.parent):
            path.parent.mkdir(exist_ok=True)
            sync(self._out)
        write_checkpoint(path, states)
        for other in set(saved_checkpoints(self._out).values()) - {path, self._whole}:
            other.unlink()
        self._whole, self._saved_at = path, time.monotonic()


def saved_checkpoints(out: Path) -> dict[int, Path]:
    steps = {path.stem.partition("-")[2]: path for path in (out / CHECKPOINTS).glob(NAME.format("*"))}
    return {int(step): path for step, path in steps.items() if step.isdecimal()}


def remove_checkpoints(out: Path) -> None:
    """Files that users put among them stay."""
    folder = out / CHECKPOINTS
    remove_partials(folder, NAME.format("*"))
    for path in saved_checkpoints(out).values():
        path.unlink()
    if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        folder.rmdir()
