"""What is decided once, before the first step: how gradients travel, and how many steps there are."""

import logging
import math
from dataclasses import asdict, replace
from statistics import median

from bertsmith.distributed.cost import choose
from bertsmith.errors import InputError
from bertsmith.options import ExchangeOptions
from bertsmith.training.forecast import Forecaster
from bertsmith.training.job import TrainingState
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import Local, TrainingSetup, can_overlap, full_name

log = logging.getLogger(__name__)

TRIAL_STEPS = 8
# Rank 4 and top-k are a little faster, but lose several points in docs/benchmarks.md.
AUTOMATIC = ("allreduce", "fp16", "powersgd:8")


def checked_exchange(options: ExchangeOptions) -> str:
    name = full_name(options.exchange)
    if options.overlap and name != "auto" and not can_overlap(name):
        raise InputError(f"--exchange {name} needs all gradients at once, so it cannot overlap. Leave out --overlap.")
    return name


def make_plan(setting: TrainingSetup, epochs: float) -> TrainingState:
    """Clocks differ between processes, so that of process 0 decides."""
    name, overlap = checked_exchange(setting.options), setting.options.overlap
    if name == "auto":
        size = setting.world.size
        name, overlap = automatic(Forecaster.fit(setting), size, overlap) if size > 1 else ("allreduce", overlap)
    plan = TrainingState(exchange=name, overlap=can_overlap(name) and overlap is not False)
    plan = TrainingState(**setting.world.broadcast(asdict(plan)))
    if setting.job.planned_tokens:
        return replace(plan, planned_tokens=setting.job.planned_tokens)
    return replace(plan, **setting.world.broadcast({"planned_steps": _length(setting, plan, epochs)}))


def automatic(forecaster: Forecaster, processes: int, given: bool | None = None) -> tuple[str, bool]:
    """The exchange and whether it overlaps, unless that is `given`."""
    modes = [(name, overlap) for name in AUTOMATIC for overlap in ((True, False) if given is None else (given,))]
    times = {mode: forecaster.seconds(*mode, processes) for mode in modes}
    name, overlap = choose(times)
    best = {each: min(seconds for mode, seconds in times.items() if mode[0] == each) for each in AUTOMATIC}
    log.info(
        f"--exchange auto takes {name}{'' if overlap else ' --no-overlap'}. "
        f"The link carries {forecaster.link.mbit:,.0f} Mbit/s, and a step computes for "
        f"{1000 * forecaster.work.step:,.0f} ms. "
        f"Predicted steps: {', '.join(f'{each} {1000 * seconds:,.0f} ms' for each, seconds in best.items())}."
    )
    return name, overlap


def _length(setting: TrainingSetup, plan: TrainingState, epochs: float) -> int:
    options = setting.options
    if options.steps is not None:
        return options.steps
    if options.minutes is None:
        return math.ceil((options.epochs or epochs) * setting.job.steps_per_epoch)
    return max(1, round(60 * options.minutes / step_seconds(setting, plan)))  # the schedule needs a number of steps


def step_seconds(setting: TrainingSetup, plan: TrainingState) -> float:
    """From a few steps that change no weight."""
    with StepRunner(setting, replace(plan)) as stepper:
        seconds = median(setting.world.largest(stepper.trial()["step"]) for _ in range(TRIAL_STEPS))
        if isinstance(local := stepper.update, Local) and local.every > 2:  # the median has none of its meetings
            local.meet()
            seconds += (local.cost.communicate + local.cost.decode) / local.every
    return seconds
