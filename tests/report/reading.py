"""What a reader sees of a page."""

import html
import re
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
    rows = (re.findall("<t[dh][^>]*>([^<]+)</t", row) for row in re.findall("(?s)<tr.*?</tr>", section))
    return [html.unescape(" | ".join(cells)) for cells in rows]
