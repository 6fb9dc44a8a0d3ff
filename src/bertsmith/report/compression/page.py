"""Renders report.html of `compress` and `build`."""

from dataclasses import dataclass

from bertsmith.report.compression import text
from bertsmith.report.compression.speed import tradeoff
from bertsmith.report.pages import render
from bertsmith.report.quantities import Log
from bertsmith.report.scores.findings import Findings
from bertsmith.report.scores.sections import score_sections
from bertsmith.report.training_pages import finetuning_plot
from bertsmith.results import CompressResult, FinetuneResult


@dataclass(frozen=True)
class Units:
    """The heads or the neurons of one layer."""

    left: int
    original: int | None  # None where no layer of the original lies behind it


@dataclass(frozen=True)
class LayerRow:
    """What is left of one layer."""

    source: int | None  # its number in the original
    number: int | None  # None for a layer that was removed
    heads: Units
    neurons: Units
    bits: float | None = None  # None for a layer without matrices
    density: float | None = None


def layer_rows(result: CompressResult) -> list[LayerRow]:
    """List the layers in the original's order, removed ones too. A recipe may take a layer twice or out of order."""
    original, inputs = result.original, result.layers
    if original is None or inputs is None:
        return [_kept_layer(result, number) for number in range(len(result.heads))]
    rows = []
    for source, (heads, width) in enumerate(zip(original.heads, original.widths, strict=True)):
        copies = [
            _kept_layer(result, number, source, heads, width) for number, each in enumerate(inputs) if each == source
        ]
        rows += copies or [LayerRow(source, None, Units(0, heads), Units(0, width))]
    return rows


def _kept_layer(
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
    """Render the page. The findings are of the test rows if those have labels; `tuning` is `build`'s fine-tuning."""
    from bertsmith.report.compression.plots import tradeoff_plot, training_plot  # matplotlib is slow to import

    models, logs = tradeoff(result), _split_log(log)
    titles = {"student": "The student", "round": "The encoder"}
    return render(
        "compress.html",
        result=result,
        text=text,
        findings=after,
        models=models,
        tradeoff_plot=tradeoff_plot(models, text.score_name(result)),
        layers=layer_rows(result),
        sections=score_sections(after, before),
        training_plots={title: training_plot(result, logs[kind]) for kind, title in titles.items() if logs[kind]},
        has_soft_loss=any("loss/soft" in line for line in log),
        tuning=tuning,
        tuning_plot=tuning and finetuning_plot(tuning, logs["finetuning"]),
    )


def _split_log(log: Log) -> dict[str, list[dict[str, float]]]:
    """Separate the lines of students, of the encoder's rounds and of fine-tuning. Each part counts its own steps."""
    logs: dict[str, list[dict[str, float]]] = {"student": [], "round": [], "finetuning": []}
    previous = 0.0
    for line in log:
        own = logs[next((kind for kind in logs if kind in line), "finetuning")]
        own.append({**line, "step": (own[-1]["step"] if own else 0) + line["step"] - previous})
        previous = line["step"]
    return logs
