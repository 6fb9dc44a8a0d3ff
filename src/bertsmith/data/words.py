"""From raw text to words, cut as in CoNLL files: a tagger has learnt to label only the first piece of such a word."""

import re
import unicodedata
from functools import lru_cache

# Python's patterns know neither scripts nor categories, so the text is matched with stand-ins for these two kinds.
MARK = "\u0301"  # belongs to the character before it
ALONE = "\u3002"  # is a word by itself
SCRIPTS_WITHOUT_SPACES = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA")
ABBREVIATIONS = (
    "Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|Inc|Corp|Co|Ltd|Bros|"
    "Jan|Feb|Aug|Sept|Oct|Nov|Dec|vs|etc"
)
CLITIC = r"(?i:n't|'(?:s|re|ve|ll|d|m))(?!\w)"
WORD = re.compile(
    rf"""
      (?:https?://|www\.) [^\s<>"{ALONE}]* [\w/]
    | (?: (?:[A-Za-z]\.){{2,6}} | (?:[A-HJ-Z]|{ABBREVIATIONS})\. ) (?![\w.-])
    | {CLITIC}
    | (?:(?<!\w)[@\#])? \w (?: (?!{CLITIC}) (?: [\w{MARK}] | (?:[-.'&@+]|\.-)\w | (?<=\d)[,:/]\d ) )*+
    | \.{{2,}} | -{{2,}}
    | \S {MARK}*
    """,
    re.VERBOSE,
)


def split_words(text: str, *, by_character: bool) -> list[tuple[int, int]]:
    """The offset of each word's first character, and of the one after its last."""
    if by_character:
        return [match.span() for match in re.finditer(r"\S", text)]
    return [match.span() for match in WORD.finditer(text if text.isascii() else "".join(map(_stand_in, text)))]


@lru_cache(maxsize=16384)
def _stand_in(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace():
        return " "
    if category in ("Mn", "Mc", "Me", "Cf") or name.startswith("EMOJI MODIFIER"):
        return MARK
    wide = unicodedata.east_asian_width(character) in ("W", "F")
    if name.startswith(SCRIPTS_WITHOUT_SPACES) or (wide and not character.isalnum()):
        return ALONE
    return {"\u2019": "'", "\u2010": "-", "\u2011": "-"}.get(character, character)
