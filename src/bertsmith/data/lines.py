"""From a path, or standard input, to numbered lines of text."""

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from bertsmith.errors import InputError

STDIN = "standard input"
MAX_CHARACTERS = 1_000_000  # of a line and of a cell

Line = tuple[int, str]  # its number from 1, and its text with the line break
Row = tuple[int, list[str]]  # the number of its first line, and its cells


@contextmanager
def open_lines(path: str | Path, encoding: str) -> Iterator[Iterator[Line]]:
    source = source_name(path)
    with ExitStack() as stack:
        try:
            binary = _standard_input() if str(path) == "-" else stack.enter_context(Path(path).open("rb"))
            file = io.TextIOWrapper(binary, encoding)
        except OSError as error:
            raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
        except LookupError:
            raise InputError(f"--encoding {encoding} is not known. Usual ones are utf-8, cp1252 and utf-16.") from None
        stack.callback(file.detach)  # or the wrapper would close standard input
        yield _numbered(file, source, encoding)


def _standard_input() -> BinaryIO:
    # Below its buffer where it has one: Python aborts at exit if a thread that waits for input holds the buffer's lock.
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)


def source_name(path: str | Path) -> str:
    return STDIN if str(path) == "-" else str(path)


def _numbered(file: TextIO, source: str, encoding: str) -> Iterator[Line]:
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16."
    try:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            if "\0" in line:  # UTF-16 without a byte-order mark is often valid UTF-8
                raise InputError(f"{source}, line {number} has a NUL byte, which {encoding} text does not. {remedy}")
            if len(line.removesuffix("\n")) > MAX_CHARACTERS:
                raise InputError(f"{source}, line {number}: more than {MAX_CHARACTERS:,} characters. Shorten it.")
            yield number, line.removeprefix("\ufeff")  # on any line, because files get concatenated
    except UnicodeError:
        raise InputError(f"{source} is not {encoding} text. {remedy}") from None
