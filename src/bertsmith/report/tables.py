"""The look of the terminal's tables."""

from rich import box
from rich.table import Table


def figures_table(*headings: str) -> Table:
    """A column of names, then a column of figures for each heading."""
    table = Table("", *headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    return table
