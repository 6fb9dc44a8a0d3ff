"""Parse character spans as the tools write them, and find the characters that their offsets mean."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from bertsmith.data.formats.table import JsonLiteral

ENDS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"), ("begin", "end"))
LABEL_KEYS = ("labels", "label", "entity_group", "entity", "type", "tag")
OFFSET = re.compile(r"(-?[0-9]{1,18})(\.0+)?")
ASTRAL = re.compile("[\U00010000-\U0010ffff]")  # two units each in UTF-16
ODD, SUSPECT, WRONG = 1, 2, 1000  # how much a sign counts against a span
INSIDE_WORD = re.compile(r"[^\W\u2e80-\u9fff]{2}")  # Han and kana do not show where words end
MAX_SHIFT = 1000  # how far from its offset a span's own text is looked for


class CharSpan(NamedTuple):
    start: int
    end: int
    label: str
    quote: str = ""  # the span's text, if the file has it


class Annotated(NamedTuple):
    number: int  # of its row
    text: str
    spans: list[CharSpan]


def parse_spans(value: Any) -> list[CharSpan] | None:
    """Return the spans in a cell's value, or None if it holds something else."""
    match value:
        case None | "":
            return []
        case {"entities": list(items)} | {"sc": list(items)} | list(items) | tuple(items):
            parsed = list(map(_parse_span, items))
        case {"start": list(), "end": list()} if all(isinstance(each, list) for each in value.values()):
            # Hugging Face datasets store a list of objects as an object of lists.
            parsed = [_parse_span(dict(zip(value, each, strict=True))) for each in zip(*value.values(), strict=False)]
        case _:
            return None
    return None if None in parsed else [span for spans in parsed for span in spans or ()]


def _parse_span(item: Any) -> list[CharSpan] | None:
    """Return a span for each of an item's labels."""
    match item:
        case [start, end, str(label), *_] if not isinstance(label, JsonLiteral):
            labels, quote = [label], None
        case dict() if (ends := [keys for keys in ENDS if keys[0] in item]) and item.keys() & LABEL_KEYS:
            start, end = map(item.get, ends[0])
            given: Any = next((item[key] for key in LABEL_KEYS if item.get(key) is not None), [])
            labels, quote = given if isinstance(given, list) else [given], item.get("text")
        case _:
            return None
    first, last = OFFSET.fullmatch(str(start)), OFFSET.fullmatch(str(end))
    if not (first and last and all(isinstance(label, str | int) for label in labels)):
        return None
    names = filter(None, (str(label).strip() for label in labels))
    return [CharSpan(int(first[1]), int(last[1]), name, quote if isinstance(quote, str) else "") for name in names]


def to_code_points(rows: Sequence[Annotated]) -> tuple[list[Annotated], list[int]]:
    """Make all offsets count Python's characters. Also return the numbers of the rows that counted UTF-16 units.

    No format says which it counts, and some tools have done both. So the file takes the count by which its spans
    fit their words better, and a row takes the other only if its spans cannot be right by that one.
    """
    converted = [_from_utf16(row) for row in rows]
    gains = [0 if new == old else _misfits(old) - _misfits(new) for old, new in zip(rows, converted, strict=True)]
    in_utf16 = sum(max(-SUSPECT, min(SUSPECT, gain)) for gain in gains) > 0
    least = -WRONG / 2 if in_utf16 else WRONG / 2
    chosen = [new if gain > least else old for old, new, gain in zip(rows, converted, gains, strict=True)]
    changed = [old.number for old, new in zip(rows, chosen, strict=True) if old != new]
    return [row._replace(spans=[_to_quote(row.text, span) for span in row.spans]) for row in chosen], changed


def _from_utf16(row: Annotated) -> Annotated:
    units = [match.start() + before for before, match in enumerate(ASTRAL.finditer(row.text))]
    spans = [
        span._replace(start=span.start - bisect_left(units, span.start), end=span.end - bisect_left(units, span.end))
        for span in row.spans
    ]
    return row._replace(spans=spans)


def _misfits(row: Annotated) -> int:
    """Weigh the signs that a row's offsets are wrong."""
    text, count = row.text, 0
    for start, end, _, quote in row.spans:
        if not 0 <= start < end <= len(text) or (quote and text[start:end] != quote):
            count += WRONG
        else:
            count += sum(SUSPECT for at in (start, end) if at and INSIDE_WORD.match(text, at - 1))
            count += sum(
                SUSPECT if edge.isspace() else ODD * (not edge.isalnum()) for edge in (text[start], text[end - 1])
            )
    return count


def _to_quote(text: str, span: CharSpan) -> CharSpan:
    """Move a span to the nearest place that has its own text. Offsets shift when line breaks are converted."""
    start, quote = span.start, span.quote
    if not quote.strip() or start < 0 or text[start : span.end].strip() == quote.strip():
        return span
    before = text.rfind(quote, max(0, start - MAX_SHIFT), start + len(quote))
    after = text.find(quote, start, start + MAX_SHIFT + len(quote))
    at = min((each for each in (before, after) if each >= 0), key=lambda each: abs(each - start), default=None)
    return span if at is None else span._replace(start=at, end=at + len(quote))
