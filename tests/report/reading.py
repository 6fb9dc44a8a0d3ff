"""What a reader sees of a page, and gets from a card's code."""

import html
import io
import re
from contextlib import chdir, redirect_stdout
from xml.etree import ElementTree


def plot_texts(page):
    return [
        {each.strip() for each in ElementTree.fromstring(svg).itertext()}
        for svg in re.findall("(?s)<svg.*?</svg>", page)
    ]


def sections(page):
    return dict(re.findall("(?s)<h2>(.*?)</h2>(.*?)</section>", page))


def table_rows(section):
    """The cells that hold text, with bars between them."""
    rows = (re.findall("(?s)<t[dh][^>]*>(.*?)</t[dh]>", row) for row in re.findall("(?s)<tr.*?</tr>", section))
    texts = ([re.sub("<[^>]*>", "", cell).strip() for cell in cells] for cells in rows)
    return [html.unescape(" | ".join(filter(None, cells))) for cells in texts]


def run_snippets(folder):
    """What each block of Python in the folder's card prints, when it is run there."""
    printed = []
    for code in re.findall("(?s)```python\n(.*?)```", (folder / "README.md").read_text(encoding="utf-8")):
        with chdir(folder), redirect_stdout(io.StringIO()) as output:
            exec(code, {})
        printed.append(output.getvalue())
    return printed
