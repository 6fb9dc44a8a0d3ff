"""From bytes to text, and to numbered lines of it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import BinaryIO, TextIO

from bertsmith.data.limits import MAX_CHARACTERS, too_long
from bertsmith.errors import InputError

ENCODING_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16."

Line = tuple[int, str]  # its number from 1, and its text with the line break
Row = tuple[int, list[str]]  # the number of its first line, and its cells


@contextmanager
def open_text(binary: BinaryIO, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    try:
        file = io.TextIOWrapper(binary, encoding, newline=newline)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not known. Usual ones are utf-8, cp1252 and utf-16.") from None
    try:
        yield file
    finally:
        file.detach()  # or the wrapper would close standard input


def numbered(file: TextIO, source: str, *, wrap: bool = False) -> Iterator[Line]:
    """With `wrap`, a line that is too long comes in parts that share its number."""
    number, rest = 1, ""
    try:
        while line := rest + file.readline(MAX_CHARACTERS + 1 - len(rest)):
            if "\0" in line:
                raise _nul(file, f"{source}, line {number}")
            rest = ""
            if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                if not wrap:
                    raise too_long(f"{source}, line {number}")
                # Before the last word, so that what is left is no blank line.
                cut = line.rstrip().rfind(" ") + 1 or MAX_CHARACTERS
                line, rest = line[:cut], line[cut:]
            yield number, line.removeprefix("\ufeff")  # on any line, because files get concatenated
            number += not rest
    except UnicodeError:
        raise _undecodable(file, source) from None


def join_at_lone_cr(lines: Iterator[Line], source: str) -> Iterator[Line]:
    """End lines only at LF, as `wc -l` does, and make a lone CR a space. `lines` are read with newline="".

    Text without any LF, as old Mac programs save it, has its lines ended by CR.
    """
    number, size = 1, 0
    parts: list[str] = []
    for _, part in lines:
        parts.append(part)
        size += len(part)
        if part.endswith("\n"):
            yield number, "".join(parts).replace("\r\n", "\n").replace("\r", " ")
            number, size, parts = number + 1, 0, []
        elif size > MAX_CHARACTERS:
            break
    if number == 1:
        for at, line in chain(enumerate(parts, 1), lines):
            yield at, line.replace("\r\n", "\n").replace("\r", "\n")
    elif size > MAX_CHARACTERS:
        raise too_long(f"{source}, line {number}")
    elif parts:
        yield number, "".join(parts).replace("\r", " ")


def read_text(file: TextIO, characters: int, source: str) -> str:
    """The next part of a file whose lines may be of any length."""
    try:
        text = file.read(characters)
    except UnicodeError:
        raise _undecodable(file, source) from None
    if "\0" in text:
        raise _nul(file, source)
    return text


def _nul(file: TextIO, where: str) -> InputError:
    """UTF-16 without a byte-order mark is often valid UTF-8."""
    return InputError(f"{where} has a NUL byte, which {file.encoding} text does not. {ENCODING_REMEDY}")


def _undecodable(file: TextIO, source: str) -> InputError:
    return InputError(f"{source} is not {file.encoding} text. {ENCODING_REMEDY}")
