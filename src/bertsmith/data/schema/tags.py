"""Convert between a tag for each word, in any usual scheme, and entity spans."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise

Span = tuple[str, int, int]  # the type, the first word, and one past the last word

PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.IGNORECASE | re.ASCII)
SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
UNTYPED = "_"  # seqeval's name for the type of a bare B or I
PARTS_OF_SPEECH = frozenset({"NOUN", "PROPN", "VERB", "ADP", "NN", "NNP", "NNS", "VBD", "VBZ"})  # universal and Penn
MAX_REPEATS = 1 / 3  # parts of speech repeat their neighbour's tag far less often, and fields of a record more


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


def word_spans(tags: Sequence[str]) -> list[Span]:
    """Make each word a span of its own."""
    return [(tag, index, index + 1) for index, tag in enumerate(tags)]


def has_prefixes(tags: Iterable[str]) -> bool:
    """Tell whether these tags mark where entities start or go on. Among others, a bare S or E is a name."""
    distinct = set(tags)
    marked = any(tag.upper().startswith(("B-", "B_", "I-", "I_")) for tag in distinct)
    return marked or all(tag in ("O", "o") or PREFIXED.fullmatch(tag) for tag in distinct)


def are_parts_of_speech(tags: Iterable[str]) -> bool:
    distinct = set(tags)
    return not has_prefixes(distinct) and not PARTS_OF_SPEECH.isdisjoint(map(str.upper, distinct))


def are_word_tags(sentences: Sequence[Sequence[str]]) -> bool:
    """Tell whether each tag is a class of one word, such as its part of speech, and no part of an entity."""
    distinct = set(chain.from_iterable(sentences))
    if are_parts_of_speech(distinct):
        return True
    if has_prefixes(distinct) or distinct & {"O", "o"}:
        return False
    repeats = [one == other for tags in sentences for one, other in pairwise(tags)]
    return sum(repeats) <= MAX_REPEATS * len(repeats)


def spans_to_tags(spans: Iterable[Span], length: int, *, ends: bool = False) -> list[str]:
    """Encode spans as BIO tags, or as BIOES with `ends`."""
    tags = ["O"] * length
    for kind, start, end in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
        if ends:
            tags[end - 1] = f"S-{kind}" if end - start == 1 else f"E-{kind}"
    return tags
