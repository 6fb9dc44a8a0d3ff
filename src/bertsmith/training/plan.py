"""What is decided once, before the first step: how gradients travel, and how many steps there are."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import median

from bertsmith.distributed.cost import Mode, choose
from bertsmith.errors import InputError
from bertsmith.options import ExchangeOptions
from bertsmith.training.forecast import Forecaster
from bertsmith.training.job import TrainingState
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import LocalStepsUpdate, TrainingSetup, can_overlap, full_name

log = logging.getLogger(__name__)

TRIAL_STEPS = 8
AUTOMATIC = ("allreduce", "fp16", "local:16", "sparseloco:8")  # those that keep the accuracy in docs/benchmarks.md
AUTOMATIC_WITHOUT_LOCAL_STEPS = ("allreduce", "fp16", "powersgd:8")  # a lower rank and top-k lose more


def check_exchange(options: ExchangeOptions) -> str:
    """Return the full name of --exchange. Refuse one that is unknown, or that cannot do --overlap."""
    name = full_name(options.exchange)
    if options.overlap and name != "auto" and not can_overlap(name):
        raise InputError(f"--exchange {name} needs all gradients at once, so it cannot overlap. Leave out --overlap.")
    return name


def make_plan(setup: TrainingSetup, epochs: float) -> TrainingState:
    """Choose the exchange and the run's length. Clocks differ between ranks, so rank 0's decides."""
    name, overlap = check_exchange(setup.options), setup.options.overlap
    if name == "auto":
        name, overlap = (
            choose_exchange(setup, Forecaster.fit(setup)) if setup.world.size > 1 else ("allreduce", overlap)
        )
    plan = TrainingState(exchange=name, overlap=can_overlap(name) and overlap is not False)
    plan = TrainingState(**setup.world.broadcast(asdict(plan)))
    if setup.job.planned_tokens:
        return replace(plan, planned_tokens=setup.job.planned_tokens)
    return replace(plan, **setup.world.broadcast({"planned_steps": _length(setup, plan, epochs)}))


def choose_exchange(setup: TrainingSetup, forecaster: Forecaster) -> tuple[str, bool]:
    """Choose the exchange for --exchange auto, and whether it overlaps unless the options say."""
    names = AUTOMATIC if setup.job.suits_local_steps else AUTOMATIC_WITHOUT_LOCAL_STEPS
    modes = [mode for mode in list_modes(names) if setup.options.overlap in (None, mode[1])]
    times = {mode: forecaster.seconds(*mode, setup.world.size) for mode in modes}
    name, overlap = choose(times)
    best = {each: min(seconds for mode, seconds in times.items() if mode[0] == each) for each, _ in modes}
    log.info(
        f"--exchange auto takes {name}{' --no-overlap' if can_overlap(name) and not overlap else ''}. "
        f"The link carries {forecaster.link.mbit:,.0f} Mbit/s, and a step computes for "
        f"{1000 * forecaster.alone:,.0f} ms. "
        f"Predicted steps: {', '.join(f'{each} {1000 * seconds:,.0f} ms' for each, seconds in best.items())}."
    )
    return name, overlap


def list_modes(exchanges: Sequence[str]) -> list[Mode]:
    """List each exchange with overlap, if it can have it, and without."""
    return [(name, overlap) for name in exchanges for overlap in (True, False) if can_overlap(name) or not overlap]


def _length(setup: TrainingSetup, plan: TrainingState, epochs: float) -> int:
    """Return the number of steps, from --steps, --minutes or the epochs."""
    options = setup.options
    if options.steps is not None:
        return options.steps
    if options.minutes is None:
        return math.ceil((options.epochs or epochs) * setup.job.steps_per_epoch)
    return max(1, round(60 * options.minutes / step_seconds(setup, plan)))  # the schedule needs a number of steps


def step_seconds(setup: TrainingSetup, plan: TrainingState) -> float:
    """Measure a step's time, in a few steps that change no weight."""
    with StepRunner(setup, replace(plan)) as stepper:
        seconds = median(setup.world.max(stepper.time_step()["step"]) for _ in range(TRIAL_STEPS))
        if isinstance(local := stepper.update, LocalStepsUpdate) and local.every > 2:  # the median misses its exchanges
            cost = local.measure_exchange(seconds)
            seconds += cost.communicate + cost.decode
    return seconds
