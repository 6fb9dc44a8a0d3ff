"""Tell the spellings of one label from different labels: letter case, invisible characters, and decimals as codes."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from bertsmith.data.formats.header import fold, quote_names

log = logging.getLogger(__name__)

# Controls, the soft hyphen, zero-width characters, direction marks, fillers and the byte-order mark.
INVISIBLE = (
    "\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufeff"
)
UNSEEN = re.compile(f"[{INVISIBLE}\ufe00-\ufe0f]")  # and variation selectors, which are no fault in an emoji's name
BLANK = re.compile(rf"[\s{INVISIBLE}]*")
DECIMAL = re.compile(r"(-?\d{1,18})\.(\d{1,18})")
YES_OR_NO = {"y", "n", "t", "f", "no", "ok", "ja", "si", "sí"}
DIAGNOSIS = re.compile(r"(?:\d{3}|[A-Z]\d{2,3})(?:\.\d{1,4})?")
# What a spreadsheet writes for a formula that has no value. A workbook's reader gives an empty cell for these.
FORMULA_ERRORS = frozenset({"#N/A", "#NV", "#N/D", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"})


def label_key(label: str) -> str:
    """Return what all spellings of a label share, whatever their case, invisible characters and final period."""
    return re.sub(r"(?<=[^\W\d]{2})\.$", "", fold(UNSEEN.sub("", label)))


def is_blank(cell: str) -> bool:
    return cell in FORMULA_ERRORS or bool(BLANK.fullmatch(cell))


def trim(label: str) -> str:
    """Compose a label's accents, and strip the spaces and invisible characters around it."""
    start, end = (len(match[0]) if (match := BLANK.match(each)) else 0 for each in (label, label[::-1]))
    return unicodedata.normalize("NFC", label[start : len(label) - end])


def without_zeros(label: str) -> str:
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)\.0+", label)) else label


def whole_numbers(labels: Collection[str]) -> dict[str, str]:
    """Map 1.0 to 1 where the zeros are a spreadsheet's, and not part of a code such as 250.0 beside 250.00."""
    decimals = {label: match.groups() for label in labels if (match := DECIMAL.fullmatch(label))}
    # 1.000 may be a thousand.
    wholes = {label: whole for label, (whole, part) in decimals.items() if not int(part) and len(part) != 3}
    small = {label for label, (whole, _) in decimals.items() if abs(int(whole)) < 100}
    halves = {label for label in small if decimals[label][1] == "5"}
    one_format = len({decimals[label][1] for label in wholes}) == 1 or small >= wholes.keys()
    if one_format and halves | wholes.keys() == decimals.keys():
        return wholes
    return {label: whole for label, whole in wholes.items() if whole in labels and label in small}


def unify_spellings(counts: Mapping[str, int], known: Collection[str], where: str) -> dict[str, str]:
    """Map each label to its class, which is named by its commonest spelling, and warn of those that are merged.

    `known` classes keep their names, and stay apart even if they differ only in spelling.
    """
    known = set(known)
    composed = {label: unicodedata.normalize("NFC", label) for label in counts}
    wholes = whole_numbers({trim(label) for label in (*counts, *known)})
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    names = {}
    for label, name in composed.items():
        names[label] = name = name if name in known else wholes.get(trim(name), name)
        spellings[label_key(name)][name] += counts[label]
    known_keys = Counter(map(label_key, known))
    by_case = all(_are_symbols(group) for group in spellings.values() if len(group) > 1)
    classes, merged = {}, []
    for key, group in spellings.items():
        if known_keys[key] > 1 or (by_case and len(group) > 1 and not known_keys[key]):
            continue
        best = min(group, key=lambda name: (name not in known, bool(UNSEEN.search(name)), -group[name], name))
        classes[key] = best if best in known else trim(best)
        if len(group) > 1:
            merged.append(f"{quote_names(sorted(group.keys() - {best}), 3)} as {quote_names([classes[key]])}")
    if merged:
        more = f"; and {len(merged) - 10:,} more" * (len(merged) > 10)
        log.warning(
            f"{where}: labels that differ only in case, spacing, a period or invisible characters are one class. Read "
            f"{'; '.join(sorted(merged)[:10])}{more}. To keep them apart, list all classes in --classes FILE."
        )
    return {label: classes.get(label_key(name), name) for label, name in names.items()}


def _are_symbols(spellings: Counter[str]) -> bool:
    """Tell whether case has a meaning, as in M and m or mW and MW: the names are that short, and none is a slip."""
    name, *others = set(map(str.casefold, spellings))
    common = min(spellings.values()) >= max(2, max(spellings.values()) / 4)
    return not others and len(name) <= 2 and name not in YES_OR_NO and common


def are_codes(counts: Mapping[str, int]) -> bool:
    """Tell whether decimals that repeat are written as no amounts are: as an outline's numbers, or as diagnoses."""
    decimals = [match.groups() for label in counts if (match := DECIMAL.fullmatch(label))]
    if not decimals or 2 * len(counts) > sum(counts.values()):
        return False
    if all(map(DIAGNOSIS.fullmatch, counts)):
        # A program writes amounts with a fixed number of decimals, or with as few as it can.
        padded = {len(part) for _, part in decimals if len(part) > 1 and part.endswith("0")}
        if any(label[0] == "0" or label[0].isalpha() for label in counts):
            return True
        if padded and any(len(part) < max(padded) for _, part in decimals):
            return True
    # Each section of an outline counts its parts from 1, with few gaps.
    last: Counter[str] = Counter()
    for whole, part in decimals:
        last[whole] = max(last[whole], int(part))
    from_one = len(decimals) == len(counts) and not any(part.startswith("0") for _, part in decimals)
    return from_one and len(last) > 1 and len(decimals) >= 0.7 * last.total()
