"""report.html of a profile."""

import math

from bertsmith.report.pages import render
from bertsmith.report.profile import text
from bertsmith.results import Forecast, ProfileResult

TABLE_MBIT = (10, 100, 1_000, 10_000, 100_000)


def profile_page(result: ProfileResult) -> str:
    from bertsmith.report.profile.plots import bandwidth_plot, breakdown_plot  # matplotlib is slow to import

    forecasts = text.forecasts_by_processes(result)
    return render(
        "profile.html",
        result=result,
        text=text,
        breakdown_plot=breakdown_plot(result),
        bandwidth_plot=bandwidth_plot(result, forecasts[max(result.processes, 2)]),
        grid={processes: [_nearest(row, mbit) for mbit in TABLE_MBIT] for processes, row in forecasts.items()},
    )


def _nearest(forecasts: list[Forecast], mbit: float) -> Forecast:
    return min(forecasts, key=lambda forecast: abs(math.log(forecast.bandwidth_mbit / mbit)))
