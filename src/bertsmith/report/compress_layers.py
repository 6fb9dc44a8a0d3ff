"""What is left of each layer, beside the layer that it came from."""

from dataclasses import dataclass

from bertsmith.results import CompressResult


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
    original, sources = result.original, result.layers
    if original is None or sources is None:
        return [_kept(result, number) for number in range(len(result.heads))]
    rows = []
    for source, (heads, width) in enumerate(zip(original.heads, original.widths, strict=True)):
        copies = [_kept(result, number, source, heads, width) for number, each in enumerate(sources) if each == source]
        rows += copies or [LayerRow(source, None, Units(0, heads), Units(0, width))]
    return rows


def _kept(
    result: CompressResult, number: int, source: int | None = None, heads: int | None = None, width: int | None = None
) -> LayerRow:
    units, shape = (Units(result.heads[number], heads), Units(result.widths[number], width)), result.compressed
    if shape is None or not any(each.left for each in units):
        return LayerRow(source, number, *units)
    return LayerRow(source, number, *units, shape.bits[number], shape.density[number])
