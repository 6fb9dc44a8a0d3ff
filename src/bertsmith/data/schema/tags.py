"""Convert between a tag for each word, in any usual scheme, and entity spans."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Span = tuple[str, int, int]  # the type, the first word, and one past the last word

PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.IGNORECASE | re.ASCII)
SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
UNTYPED = "_"  # seqeval's name for the type of a bare B or I


@lru_cache(maxsize=4096)
def parse_tag(tag: str) -> tuple[str, str]:
    """Split a tag into its prefix (O, B, I, E or S) and its type. A tag with no prefix is of the IO scheme."""
    tag = tag.strip()
    if tag in ("O", "o"):
        return "O", ""
    if match := PREFIXED.fullmatch(tag):
        prefix = match[1].upper()
        return SYNONYMS.get(prefix, prefix), match[2] or UNTYPED
    return "I", tag


def spans(tags: Sequence[str]) -> list[Span]:
    """Decode tags into spans. As in conlleval and seqeval, an I or E that has no entity to continue starts one."""
    entities: list[Span] = []
    unfinished = None
    for index, (prefix, kind) in enumerate(map(parse_tag, tags)):
        if prefix in "IE" and kind == unfinished:
            entities[-1] = kind, entities[-1][1], index + 1
        elif prefix != "O":
            entities.append((kind, index, index + 1))
        unfinished = kind if prefix in "BI" else None
    return entities


def spans_to_tags(spans: Iterable[Span], length: int, *, ends: bool = False) -> list[str]:
    """Encode spans as BIO tags, or as BIOES with `ends`."""
    tags = ["O"] * length
    for kind, start, end in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
        if ends:
            tags[end - 1] = f"S-{kind}" if end - start == 1 else f"E-{kind}"
    return tags
