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
from bertsmith.training.updates import LocalStepsUpdate, TrainingSetup

Timing = dict[str, float]  # of one step in one process: seconds by phase, and bytes_sent

ENOUGH_SECONDS = 3.0  # for one exchange in one round
FORECAST_PROCESSES = (2, 4, 8, 16)
FORECAST_MBITS = np.geomspace(10, 100_000, 25).tolist()


def time_modes(setup: TrainingSetup, modes: Sequence[Mode], steps: int, rounds: int) -> dict[Mode, list[Timing]]:
    """Time every mode. They take turns on the same batches, so that a machine's changing load hits them alike."""
    timings: dict[Mode, list[Timing]] = {mode: [] for mode in modes}
    with progress("Timing", rounds * len(modes)) as show:
        for done, mode in enumerate([*modes] * rounds, start=1):
            timings[mode] += time_steps(setup, mode, steps)
            show(done, mode[0])
    return timings


def time_steps(setup: TrainingSetup, mode: Mode, steps: int) -> list[Timing]:
    """Time up to `steps` steps in one mode, and fewer if they are slow."""
    timings: list[Timing] = []
    with StepRunner(setup, TrainingState(exchange=mode[0], overlap=mode[1])) as stepper:
        stepper.time_step()  # loads the kernels and touches the memory
        while len(timings) < steps and sum(each["slowest"] for each in timings) < ENOUGH_SECONDS:
            timing, cost = stepper.time_step(), stepper.update.cost
            timing["backward"] -= cost.exposed
            if not stepper.update.in_backward:
                timing["optimizer"] -= cost.encode + cost.communicate + cost.decode
            timings.append(timing | asdict(cost) | {"slowest": setup.world.max(timing["step"])})
        if isinstance(stepper.update, LocalStepsUpdate):
            timings = _amortize_sync(timings, stepper.update, setup)
    return timings


def _amortize_sync(timings: list[Timing], local: LocalStepsUpdate, setup: TrainingSetup) -> list[Timing]:
    """Time one exchange, which a few steps include only by chance, and amortize it over its local steps."""
    alone = [timing["step"] - timing["communicate"] - timing["decode"] for timing in timings]
    cost = local.measure_exchange(median(alone))
    steps = [each + cost.communicate + cost.decode for each in alone]
    return [
        timing | asdict(cost) | {"step": step, "slowest": setup.world.max(step)}
        for timing, step in zip(timings, steps, strict=True)
    ]


def summarize_timings(mode: Mode, timings: Sequence[Sequence[Timing]], forecaster: Forecaster) -> ExchangeTiming:
    """Summarize a mode's timings [processes, steps]. A step takes as long as its slowest process."""
    (name, overlap), processes = mode, len(timings)

    def median_of(key: str) -> float:
        return median(mean(each[key] for each in step) for step in zip(*timings, strict=True))

    def predict(name: str, link: Link) -> float:
        return forecaster.seconds(name, overlap or name == "allreduce", max(2, processes), link)

    break_even_bandwidth = break_even(
        lambda link: predict(name, link), lambda link: predict("allreduce", link), forecaster.link
    )
    return ExchangeTiming(
        name=name,
        overlap=overlap,
        step_ms=1000 * median_of("slowest"),
        predicted_step_ms=1000 * forecaster.seconds(name, overlap, processes),
        bytes_per_step=round(median_of("bytes_sent")),
        breakdown=Breakdown(**{key: 1000 * median_of(key.removesuffix("_ms")) for key in Breakdown.__annotations__}),
        break_even_mbit=break_even_bandwidth / BYTES_IN_MBIT
        if break_even_bandwidth and name not in (NO_EXCHANGE, "allreduce")
        else None,
    )


def forecasts(forecaster: Forecaster, modes: Sequence[Mode], processes: int) -> list[Forecast]:
    """Predict each exchange's step time for a range of cluster sizes and bandwidths."""

    def forecast(count: int, mbit: float) -> Forecast:
        link = replace(forecaster.link, bandwidth=mbit * BYTES_IN_MBIT)
        times = {mode: 1000 * forecaster.seconds(*mode, count, link) for mode in modes}
        best = {name: min(ms for mode, ms in times.items() if mode[0] == name) for name, _ in modes}
        return Forecast(processes=count, bandwidth_mbit=mbit, step_ms=best)

    return [
        forecast(count, mbit) for count in sorted({*FORECAST_PROCESSES, processes} - {1}) for mbit in FORECAST_MBITS
    ]
