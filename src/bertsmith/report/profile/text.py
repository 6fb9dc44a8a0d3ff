"""Puts a profile's result into words and figures, for the terminal and the page."""

from itertools import groupby

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from bertsmith.report.quantities import format_size
from bertsmith.report.terminal import printable
from bertsmith.results import NO_EXCHANGE, ExchangeTiming, Forecast, ProfileResult

TIMING_HEADINGS = ("exchange", "mode", "measured step", "sent per step", "predicted step", "predicted break-even")


def format_bandwidth(mbit: float) -> str:
    rounded = float(f"{mbit:.3g}")
    return f"{rounded:g} Mbit/s" if rounded < 1000 else f"{rounded / 1000:,g} Gbit/s"


def format_duration(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms"


def exchange_name(name: str) -> str:
    return "no exchange" if name == NO_EXCHANGE else name


def mode(timing: ExchangeTiming) -> str:
    return "" if timing.name == NO_EXCHANGE else "overlapped" if timing.overlap else "serial"


def is_recommended(timing: ExchangeTiming, result: ProfileResult) -> bool:
    return (timing.name, timing.overlap) == (result.recommended, result.recommended_overlap)


def recommendation(result: ProfileResult) -> str:
    if result.recommended == NO_EXCHANGE:
        return exchange_name(NO_EXCHANGE)
    return f"--exchange {result.recommended} {'--overlap' if result.recommended_overlap else '--no-overlap'}"


def setting(result: ProfileResult) -> str:
    """Describe the model, the batch and the link that were measured."""
    work = (
        f"{result.model}, {result.parameters / 1e6:,.1f} million parameters to train. "
        f"Batches of {result.batch_size:,} rows, and {result.tokens_per_step:,.0f} tokens per step."
    )
    if result.bandwidth_mbit is None or result.latency_ms is None:
        return f"{work} One process on {result.device}: no link was measured, so only predictions compare exchanges."
    link = f"{format_bandwidth(result.bandwidth_mbit)} with a latency of {format_duration(result.latency_ms)}"
    return f"{work} {result.processes} processes on {result.device}; the link measured {link}."


def timing_cells(timing: ExchangeTiming) -> tuple[str, ...]:
    """Format a timing in the order of TIMING_HEADINGS."""
    return (
        exchange_name(timing.name),
        mode(timing),
        format_duration(timing.step_ms),
        format_size(timing.bytes_per_step),
        format_duration(timing.predicted_step_ms),
        "-" if timing.break_even_mbit is None else format_bandwidth(timing.break_even_mbit),
    )


def forecasts_by_processes(result: ProfileResult) -> dict[int, list[Forecast]]:
    """Group the forecasts, fewest processes and slowest link first. One process has nothing to exchange."""
    groups: dict[int, list[Forecast]] = {}
    for forecast in sorted(result.forecasts, key=lambda each: (each.processes, each.bandwidth_mbit)):
        if forecast.processes > 1:
            groups.setdefault(forecast.processes, []).append(forecast)
    return groups


def fastest_exchange(forecast: Forecast) -> str:
    """Name the fastest exchange, among those that keep AdamW if there are any."""

    def order(name: str) -> tuple[bool, bool, float]:
        return name == NO_EXCHANGE, name == "signsgd", forecast.step_ms[name]

    return min(forecast.step_ms, key=order)


def profile_tables(result: ProfileResult) -> list[RenderableType]:
    """Lay out a profile for the terminal. The recommendation comes last, where the eye rests."""
    advice = Text.assemble((f"Recommended: {recommendation(result)}", "bold"), "\n", printable(result.reason))
    return [Text(printable(setting(result))), _timings_table(result), _fastest_table(result), advice]


def _timings_table(result: ProfileResult) -> Table:
    headings = ("\n".join(heading.rsplit(" ", 1)) for heading in TIMING_HEADINGS)
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns[2:]:
        column.justify = "right"
    for timing in result.exchanges:
        table.add_row(*timing_cells(timing), style="bold" if is_recommended(timing, result) else None)
    return table


def _fastest_table(result: ProfileResult) -> Table:
    heading = "predicted fastest exchange that keeps AdamW"
    table = Table("processes", heading, box=box.SIMPLE_HEAD, pad_edge=False)
    for processes, forecasts in forecasts_by_processes(result).items():
        table.add_row(str(processes), _describe_ranges(forecasts))
    return table


def _describe_ranges(forecasts: list[Forecast]) -> str:
    *slower, (last, _) = [(name, list(run)[-1].bandwidth_mbit) for name, run in groupby(forecasts, fastest_exchange)]
    return ", then ".join([*(f"{name} up to {format_bandwidth(mbit)}" for name, mbit in slower), last])
