"""Timing steps under each exchange, beside what the cost model says of them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import mean, median

import numpy as np

from bertsmith.distributed.cost import BYTES_IN_MBIT, Link, Mode, break_even
from bertsmith.report.terminal import progress
from bertsmith.results import NO_EXCHANGE, Breakdown, ExchangeTiming, Forecast
from bertsmith.training.forecast import Forecaster
from bertsmith.training.job import TrainingState
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import Local, TrainingSetup, can_overlap

Timing = dict[str, float]  # of one step in one process: seconds by phase, and bytes_sent

ENOUGH_SECONDS = 3.0  # for one exchange in one round
FORECAST_PROCESSES = (2, 4, 8, 16)
FORECAST_MBITS = np.geomspace(10, 100_000, 25).tolist()


def modes_of(exchanges: Sequence[str]) -> list[Mode]:
    both = ((name, overlap) for name in exchanges for overlap in (True, False) if can_overlap(name) or not overlap)
    return [(NO_EXCHANGE, False), *both]


def time_modes(setting: TrainingSetup, modes: Sequence[Mode], steps: int, rounds: int) -> dict[Mode, list[Timing]]:
    """They take turns on the same batches, so that a machine's changing load hits them alike."""
    timings: dict[Mode, list[Timing]] = {mode: [] for mode in modes}
    with progress("Timing", rounds * len(modes)) as show:
        for done, mode in enumerate([*modes] * rounds, start=1):
            timings[mode] += time_steps(setting, mode, steps)
            show(done, mode[0])
    return timings


def time_steps(setting: TrainingSetup, mode: Mode, steps: int, first: int = 0) -> list[Timing]:
    timings: list[Timing] = []
    with StepRunner(setting, TrainingState(exchange=mode[0], overlap=mode[1], steps=first)) as stepper:
        stepper.trial()  # loads the kernels and touches the memory
        while len(timings) < steps and sum(each["slowest"] for each in timings) < ENOUGH_SECONDS:
            timing, cost = stepper.trial(), stepper.update.cost
            timing["backward"] -= cost.exposed
            if not stepper.update.in_backward:
                timing["optimizer"] -= cost.encode + cost.communicate + cost.decode
            timings.append(timing | asdict(cost) | {"slowest": setting.world.largest(timing["step"])})
        if isinstance(stepper.update, Local):
            timings = _with_share_of_meeting(timings, stepper.update, setting)
    return timings


def _with_share_of_meeting(timings: list[Timing], local: Local, setting: TrainingSetup) -> list[Timing]:
    """A few steps hold a meeting only by chance, so one is timed apart and spread over the steps that it serves."""
    setting.world.sum(0)
    local.meet()
    share = {name: value / local.every for name, value in asdict(local.cost).items()}
    extra = share["communicate"] + share["decode"]
    spread = []
    for timing in timings:
        step = timing["step"] - timing["communicate"] - timing["decode"] + extra
        spread.append(timing | share | {"step": step, "slowest": setting.world.largest(step)})
    return spread


def summary(mode: Mode, timings: Sequence[Sequence[Timing]], forecaster: Forecaster) -> ExchangeTiming:
    """`timings` is [processes, steps]. A step takes as long as its slowest process."""
    (name, overlap), processes = mode, len(timings)

    def typical(key: str) -> float:
        return median(mean(each[key] for each in step) for step in zip(*timings, strict=True))

    def at(name: str, link: Link) -> float:
        return forecaster.seconds(name, overlap or name == "allreduce", max(2, processes), link)

    even = break_even(lambda link: at(name, link), lambda link: at("allreduce", link), forecaster.link)
    return ExchangeTiming(
        name=name,
        overlap=overlap,
        step_ms=1000 * typical("slowest"),
        predicted_step_ms=1000 * forecaster.seconds(name, overlap, processes),
        bytes_per_step=round(typical("bytes_sent")),
        breakdown=Breakdown(**{key: 1000 * typical(key.removesuffix("_ms")) for key in Breakdown.__annotations__}),
        break_even_mbit=even / BYTES_IN_MBIT if even and name not in (NO_EXCHANGE, "allreduce") else None,
    )


def forecasts(forecaster: Forecaster, modes: Sequence[Mode], processes: int) -> list[Forecast]:
    def forecast(count: int, mbit: float) -> Forecast:
        link = replace(forecaster.link, bandwidth=mbit * BYTES_IN_MBIT)
        times = {mode: 1000 * forecaster.seconds(*mode, count, link) for mode in modes}
        best = {name: min(ms for mode, ms in times.items() if mode[0] == name) for name, _ in modes}
        return Forecast(processes=count, bandwidth_mbit=mbit, step_ms=best)

    return [
        forecast(count, mbit) for count in sorted({*FORECAST_PROCESSES, processes} - {1}) for mbit in FORECAST_MBITS
    ]
