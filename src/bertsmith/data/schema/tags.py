"""Between a tag for each word, in any usual scheme, and the entities that the tags mean."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Span = tuple[str, int, int]  # the type, the first word, and one past the last word

PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.IGNORECASE | re.ASCII)
SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
UNTYPED = "_"  # seqeval's name for the type of a bare B or I


@lru_cache(maxsize=4096)
def parsed(tag: str) -> tuple[str, str]:
    """One of O, B, I, E and S, and the type. A tag with no prefix is of the IO scheme."""
    tag = tag.strip()
    if tag in ("O", "o"):
        return "O", ""
    if match := PREFIXED.fullmatch(tag):
        prefix = match[1].upper()
        return SYNONYMS.get(prefix, prefix), match[2] or UNTYPED
    return "I", tag


def spans(tags: Sequence[str]) -> list[Span]:
    """Lenient, as conlleval and seqeval are: an I or E that has no entity to continue starts one."""
    found: list[Span] = []
    unfinished = None
    for index, (prefix, kind) in enumerate(map(parsed, tags)):
        if prefix in "IE" and kind == unfinished:
            found[-1] = kind, found[-1][1], index + 1
        elif prefix != "O":
            found.append((kind, index, index + 1))
        unfinished = kind if prefix in "BI" else None
    return found


def tags_of(spans: Iterable[Span], length: int, *, ends: bool = False) -> list[str]:
    """BIO tags, or BIOES with `ends`."""
    tags = ["O"] * length
    for kind, start, end in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
        if ends:
            tags[end - 1] = f"S-{kind}" if end - start == 1 else f"E-{kind}"
    return tags
