"""Reads word vectors in the text format of GloVe, word2vec and fastText: a word and its numbers on each line."""

import logging
import re
from array import array
from collections.abc import Iterator, Set
from itertools import chain

import numpy as np

from bertsmith.data.formats.files import Line
from bertsmith.data.formats.header import NUMBER, quote_names
from bertsmith.data.formats.limits import MAX_COLUMNS, MAX_WORDS
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

COUNTS = re.compile(r" *([0-9]{1,18}) +([0-9]{1,18})")
FRACTION = re.compile(r"(-)?\d+\.\d+([eE][-+]?\d+)?")
FORMAT_HINT = "Write a word and its numbers on each line, with spaces between."


def read_vector_lines(lines: Iterator[Line], source: str, keep: Set[str] | None) -> tuple[np.ndarray, list[str]]:
    """Return the matrix and the words, of only the `keep` words if they are given."""
    # Only spaces and tabs separate the fields: the published files have other white space as words.
    lines = ((number, text) for number, line in lines if (text := line.replace("\t", " ").rstrip(" \n")))
    start, first = next(lines, (0, ""))
    if counts := COUNTS.fullmatch(first):
        expected, width = map(int, counts.groups())
        _check_count(expected if keep is None else 0, source)
    else:
        fields = first.split(" ")[1:]
        width = sum(map(bool, fields[next((at for at, x in enumerate(fields) if NUMBER.fullmatch(x)), len(fields)) :]))
        lines = chain([(start, first)], lines)
    if not 0 < width <= MAX_COLUMNS:
        raise InputError(f"{source} does not start with a vector of 1 to {MAX_COLUMNS:,} numbers. {FORMAT_HINT}")

    words: list[str] = []
    values, line_numbers, total, fractions, signed = array("f"), array("q"), 0, 0, False
    for number, line in lines:
        total += 1
        if not (parts := _split_line(line, width)):
            actual = sum(bool(NUMBER.fullmatch(field)) for field in line.split(" ")[1:])
            raise InputError(
                f"{source}, line {number}: expected a word and {width} numbers, going by line {start}, but found "
                f"{actual}. Correct the line, or remove it."
            )
        if fraction := FRACTION.fullmatch(parts[0]):
            fractions, signed = fractions + 1, signed or any(fraction.groups())
        if keep is None or parts[0] in keep:
            values.extend(_parse_numbers(parts[1], source, number))
            words.append(parts[0])
            line_numbers.append(number)
            _check_count(len(words), source)
    if not total:
        raise InputError(f"{source} has no vectors below its first line. {FORMAT_HINT}")
    # Codes of diagnoses, such as 401.9, are words; but those have neither a sign nor an exponent.
    if not counts and fractions == total and signed:
        raise InputError(f"{source} has no words, only numbers. {FORMAT_HINT} Or save the matrix with numpy.save.")
    if counts and total != expected:
        log.warning(f"{source} has {total:,} vectors, although line {start} says {expected:,}. Is it complete?")
    matrix = np.frombuffer(values, np.float32).reshape(-1, width)
    if not (check_finite := np.isfinite(matrix).all(1)).all():
        raise InputError(
            f"{source}, line {line_numbers[check_finite.argmin()]}: a number is not finite. Remove the line."
        )
    return matrix, words


def _split_line(line: str, width: int) -> tuple[str, str] | None:
    """Split a line into the word and the text of its numbers, or return None if it has the wrong count."""
    if line.count(" ") == width:
        word, _, numbers = line.partition(" ")
        return word, numbers
    fields = list(filter(None, line.split(" ")))
    # GloVe has words with spaces, such as ". . ."; but a number there is one too many.
    if len(fields) <= width or any(map(NUMBER.fullmatch, fields[1:-width])):
        return None
    return " ".join(fields[:-width]), " ".join(fields[-width:])


def _parse_numbers(text: str, source: str, number: int) -> Iterator[float]:
    for field in text.split(" "):
        try:
            yield float(field)
        except ValueError:
            raise InputError(
                f"{source}, line {number}: expected a number such as -0.25, found {quote_names([field])}. "
                "Correct the line, or remove it."
            ) from None


def _check_count(count: int, source: str) -> None:
    if count > MAX_WORDS:
        raise InputError(f"{source} has more than {MAX_WORDS:,} vectors. Choose the words to keep with --vocab.")
