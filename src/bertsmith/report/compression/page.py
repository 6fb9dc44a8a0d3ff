"""Writes report.html of `compress` and `build`."""

from dataclasses import dataclass

from bertsmith.report.compression import text
from bertsmith.report.pages import fill
from bertsmith.report.quantities import Log
from bertsmith.report.scores.findings import Findings
from bertsmith.report.scores.sections import score_sections
from bertsmith.report.training_pages import tuning_plot
from bertsmith.results import CompressResult, FinetuneResult


@dataclass(frozen=True)
class Units:
    """The heads or the neurons of one layer."""

    left: int
    had: int | None  # None where no layer of the original lies behind it


@dataclass(frozen=True)
class LayerRow:
    source: int | None  # its number in the original
    number: int | None  # None for a layer that was removed
    heads: Units
    neurons: Units
    bits: float | None = None  # None for a layer without matrices
    density: float | None = None


def layer_rows(result: CompressResult) -> list[LayerRow]:
    """In the original's order, removed layers included. A recipe may take a layer twice, or out of order."""
    original, inputs = result.original, result.layers
    if original is None or inputs is None:
        return [_kept(result, number) for number in range(len(result.heads))]
    rows = []
    for source, (heads, width) in enumerate(zip(original.heads, original.widths, strict=True)):
        copies = [_kept(result, number, source, heads, width) for number, each in enumerate(inputs) if each == source]
        rows += copies or [LayerRow(source, None, Units(0, heads), Units(0, width))]
    return rows


def _kept(
    result: CompressResult, number: int, source: int | None = None, heads: int | None = None, width: int | None = None
) -> LayerRow:
    units, shape = (Units(result.heads[number], heads), Units(result.widths[number], width)), result.compressed
    if shape is None or not any(each.left for each in units):
        return LayerRow(source, number, *units)
    return LayerRow(source, number, *units, shape.bits[number], shape.density[number])


def compress_page(
    result: CompressResult,
    log: Log,
    before: Findings | None = None,
    after: Findings | None = None,
    tuning: FinetuneResult | None = None,
) -> str:
    """In `build`, `log` begins with the lines of `tuning`, which belong to no round."""
    from bertsmith.report.compression.plots import candidates_plot, training_plot  # matplotlib is slow to import

    of_tuning = [line for line in log if "round" not in line]
    start = of_tuning[-1]["step"] if of_tuning else 0
    of_rounds = [{**line, "step": line["step"] - start} for line in log if "round" in line]
    return fill(
        "compress.html",
        result=result,
        text=text,
        layers=layer_rows(result),
        sections=score_sections(after, before),
        candidates_plot=candidates_plot(result) if result.candidates else None,
        training_plot=training_plot(result, of_rounds) if of_rounds else None,
        tuning=tuning,
        tuning_plot=tuning and tuning_plot(tuning, of_tuning),
    )
