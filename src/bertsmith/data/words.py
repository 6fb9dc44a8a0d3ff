"""Splits raw text into words as a training file does, since a tagger learns to label only a word's first token."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

# Python's patterns know neither scripts nor categories, so text is matched with stand-ins for these kinds.
MARK = "\u0301"  # belongs to the character before it
ALONE = "\u3002"  # is a word by itself
CAPITAL, SMALL = "Q", "q"  # beyond ASCII; no abbreviation or clitic has them
SCRIPTS_WITHOUT_SPACES = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA")
MARKS_BY_NAME = ("EMOJI MODIFIER", "HANGUL JUNGSEONG", "HANGUL JONGSEONG")

TITLES = (
    "Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Gov|Sen|Rep|Rev|Lt|Col|Sgt|Capt|Inc|Corp|Co|Ltd|Bros|"
    r"Jan|Feb|Aug|Sept|Oct|Nov|Dec|vs|etc|Ph\.D"
)
ABBREVIATION = re.compile(rf"(?:[A-Za-z]\.){{2,6}}|(?:[A-HJ-Z]|{TITLES})\.")
CLITIC = r"(?i:n't|'(?:s|re|ve|ll|d|m))(?!\w)"
ELISION = r"(?i:[cdjlmnst]|qu|un|dell|all|nell|dall|sull)"
LETTER = r"[^\W\d]"

MIN_OCCURRENCES = 3
# Low, since a mark also stands alone where the text had spaces around it, as a dash does.
MIN_WHOLE_SHARE = 0.2


class Form(NamedTuple):
    """A kind of word that some files keep whole and others split. The patterns find each way among a file's words."""

    whole: str
    split: str


def _infix(side: str, mark: str) -> Form:
    return Form(rf"{side}{re.escape(mark)}{side}", rf"{side} {re.escape(mark)} {side}")


# The names are stored in model folders.
FORMS = {
    **{f"a{mark}a": _infix(LETTER, mark) for mark in "-'&@+/"},
    **{f"0{mark}0": _infix(r"\d", mark) for mark in "-.,:/"},
    "a.a": Form(r"\w\.(?:com|org|net)\b", r"\w \. (?:com|org|net)\b"),
    "Mr.": Form(rf" (?:[A-Z]|{TITLES})\.", rf" (?:[A-Z]|{TITLES}) \. \w"),
    "'s": Form(rf" {CLITIC}", r"\w(?: ' |')(?i:s|t) (?<! n't )"),
    "l'": Form(rf" {ELISION}' \w", rf" {ELISION}(?: ' |')\w\w"),
    "@a": Form(rf" [@#]{LETTER}", rf" [@#] {LETTER}"),
    "http://": Form(r"https?://", r"https? : ?/"),
    "a,": Form(r"\w\w[,;!?] ", r"\w\w [,;!?] "),  # a file that was split at spaces alone
}
USUAL_FORMS = tuple(name for name in FORMS if name not in ("a/a", "l'", "a,"))  # as in CoNLL-2003


def split_words(text: str, *, by_character: bool, forms: tuple[str, ...] = USUAL_FORMS) -> list[tuple[int, int]]:
    """Return the start and end offset of each word. `forms` are kept whole."""
    plain, offsets = _simplify(text)
    pattern = re.compile(r"\S") if by_character else _word_pattern(forms)
    spans = list(map(re.Match.span, pattern.finditer(plain)))
    return spans if len(plain) == len(text) else [(offsets[start], offsets[end]) for start, end in spans]


def find_words(text: str, *, by_character: bool, forms: tuple[str, ...]) -> list[str]:
    """Return the words whose offsets `split_words` gives."""
    if text.isascii() and not by_character:
        return _word_pattern(forms).findall(text)
    return [text[start:end] for start, end in split_words(text, by_character=by_character, forms=forms)]


def split_ideographs(word: str) -> list[tuple[int, int]]:
    """Return the offsets of a word's parts, where each Han or kana character is one, as it is in raw text."""
    plain, offsets = _simplify(word)
    if ALONE not in plain:
        return [(0, len(word))]
    return [(offsets[match.start()], offsets[match.end()]) for match in re.finditer(f"{ALONE}|[^{ALONE} ]+", plain)]


def learn_forms(sentences: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the forms that these sentences keep whole. A form that is too rare in them is treated as usual."""
    text, _ = _simplify("\n".join(f" {' '.join(words)} " for words in sentences))
    text = re.sub(r"(?<=://)\S+", "", text)  # a URL that is kept whole says nothing of other hyphens and slashes

    def is_whole(name: str) -> bool:
        whole, split = (len(re.findall(pattern, text)) for pattern in FORMS[name])
        return name in USUAL_FORMS if whole + split < MIN_OCCURRENCES else whole >= MIN_WHOLE_SHARE * (whole + split)

    return tuple(filter(is_whole, FORMS))


def are_characters(sentences: Iterable[Sequence[str]]) -> bool:
    """Tell whether nearly all words are single characters. Han and kana do not count, as they are split anyway."""
    words = (_simplify(word)[0] for word in chain.from_iterable(sentences))
    longer = [len(word) > 1 for word in words if word != ALONE]
    return sum(longer) <= 0.01 * len(longer)


@lru_cache(maxsize=65536)
def word_shape(word: str) -> str:
    """Return a word's shape: Aa for London, A.A. for U.S., and 00:00 for 10:30."""
    word = unicodedata.normalize("NFC", word)
    kinds = ("0" if each.isdigit() else "A" if each.isupper() else "a" if each.isalpha() else each for each in word)
    return re.sub(r"([^0])\1+", r"\1", "".join(kinds))[:12]


@lru_cache(maxsize=16)
def _word_pattern(forms: tuple[str, ...]) -> re.Pattern[str]:
    def if_kept(name: str, pattern: str) -> str:
        return pattern if name in forms else "(?!)"

    clitic = if_kept("'s", CLITIC)
    initial = "" if "Mr." in forms else r"|(?<=\b[A-Z])"
    inner = [
        r"\w",
        *(if_kept(f"a{mark}a", rf"(?!(?<=\d).\d){re.escape(mark)}\w") for mark in "-'&@+/"),
        *(if_kept(f"0{mark}0", rf"(?<=\d){re.escape(mark)}\d") for mark in "-.,:/"),
        if_kept("a-a", r"\.-\w"),
        if_kept("a@a", r"\.(?=[\w.]{1,64}@\w)"),
        # A capital that starts a word after the stop starts a sentence: Smith.Then, but ASP.NET and example.org.
        if_kept("a.a", rf"(?!(?<=\d).\d|(?<![A-Z]).[A-Z]{initial})\.(?![A-Z][a-z])\w"),
    ]
    start = if_kept("@a", r"(?<!\w)[@#]") + "|" + if_kept("a,", r"""(?<!\S)[("\[]{1,3}""")
    end = if_kept("a,", r"""[.,;:!?)"\]]+""")
    words = [
        r"(?:\w++|\S)(?!\S)",  # most words; the patterns below would match the same, but slowly
        if_kept("http://", rf"""(?:https?://|www\.)[^\s<>"{ALONE}]*[\w/]"""),
        if_kept("Mr.", rf"(?:{ABBREVIATION.pattern})(?:(?![\w.-])|(?=[A-Z][a-z])(?![\w.]{{1,64}}@))"),
        clitic,
        if_kept("l'", rf"{ELISION}'(?=\w)"),
        rf"(?:{start})?\w(?:(?!{clitic})(?:{'|'.join(inner)}))*+(?:{end})?",
        r"\.{2,}|-{2,}|\S",
    ]
    return re.compile(rf"(?=\S)(?:{'|'.join(words)})")


def _simplify(text: str) -> tuple[str, Sequence[int]]:
    """Replace characters by their stand-ins and drop combining marks. Also return the original offsets."""
    if text.isascii():
        return text, range(len(text) + 1)
    plain = "".join(map(_stand_in, text))
    if MARK not in plain:
        return plain, range(len(text) + 1)
    kept = [at for at, each in enumerate(plain) if each != MARK or at == 0 or plain[at - 1] == " "]
    # A decomposed letter gets the stand-in of the composed one.
    pairs = zip(kept, [*kept[1:], len(text)], strict=True)
    return "".join(_stand_in(unicodedata.normalize("NFC", text[at:end][:2])[0]) for at, end in pairs), [
        *kept,
        len(text),
    ]


@lru_cache(maxsize=16384)
def _stand_in(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace():
        return " "
    if category in ("Mn", "Mc", "Me", "Cf") or name.startswith(MARKS_BY_NAME):
        return MARK
    wide = unicodedata.east_asian_width(character) in ("W", "F")
    if name.startswith(SCRIPTS_WITHOUT_SPACES) or (wide and not character.isalnum()):
        return ALONE
    if category in ("Lu", "Ll") and not character.isascii():
        return CAPITAL if category == "Lu" else SMALL
    return {"\u2019": "'", "\u2010": "-", "\u2011": "-"}.get(character, character)
