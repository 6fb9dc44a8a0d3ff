"""A profile, as the command prints it for people."""

from itertools import groupby

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from bertsmith.profile_results import Forecast, ProfileResult
from bertsmith.report import profile_text as text
from bertsmith.report.terminal import printable


def profile_tables(result: ProfileResult) -> list[RenderableType]:
    """The recommendation comes last, where the eye rests in a terminal."""
    advice = Text.assemble((f"Recommended: {text.recommendation(result)}", "bold"), "\n", printable(result.reason))
    return [Text(printable(text.setting(result))), _timings(result), _best_exchanges(result), advice]


def _timings(result: ProfileResult) -> Table:
    headings = ("\n".join(heading.rsplit(" ", 1)) for heading in text.TIMING_HEADINGS)
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns[2:]:
        column.justify = "right"
    for timing in result.exchanges:
        table.add_row(*text.timing_cells(timing), style="bold" if text.is_recommended(timing, result) else None)
    return table


def _best_exchanges(result: ProfileResult) -> Table:
    heading = "predicted fastest exchange that keeps the optimizer"
    table = Table("processes", heading, box=box.SIMPLE_HEAD, pad_edge=False)
    for processes, forecasts in text.forecasts_by_processes(result).items():
        table.add_row(str(processes), _ranges(forecasts))
    return table


def _ranges(forecasts: list[Forecast]) -> str:
    *slower, (last, _) = [(name, list(run)[-1].bandwidth_mbit) for name, run in groupby(forecasts, text.best)]
    return ", then ".join([*(f"{name} up to {text.rate(mbit)}" for name, mbit in slower), last])
