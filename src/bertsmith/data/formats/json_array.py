"""Read a .json file that holds an array of objects, one object at a time so that memory stays flat.

The json module decodes each object, and `_Cursor` only steps from one to the next. ijson and other streaming parsers
would read a file differently from the same rows as JSON Lines: they respell numbers, which may be class names, refuse
or alter a lone surrogate in any column, and name no line in their errors. ijson also refuses NaN.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, TextIO

from bertsmith.data.formats.files import numbered_lines, read_text
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.json_records import DECODER, Record, read_json_lines, tabulate
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width
from bertsmith.data.formats.table import Request, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

CHUNK = 1 << 16
MAX_VALUE = 16 * MAX_CHARACTERS  # room for the longest cell with every character escaped
NOT_WHITESPACE = re.compile("[^ \t\n\r\ufeff]")
REMEDY = 'Write an array of objects, like [{"text": "Hello"}], or one object a line.'


def read_json(file: TextIO, request: Request) -> Table:
    """Read an array of objects, an object that wraps one such array, or JSON Lines."""
    cursor = _Cursor(file, request.source)
    if cursor.peek() != "{":
        return _read_array(cursor, request, whole=True)
    # Only its end shows whether an object is the first of many, or wraps them.
    members = {key: _skip(cursor) for key in cursor.keys()}  # noqa: SIM118 (it is no dict)
    texts = [key for key, kind in members.items() if kind == "scalar" and fold(key) in request.text_names]
    lists = [key for key, kind in members.items() if kind == "records"]
    more = cursor.peek()
    file.seek(0)
    if more or (texts and not lists) or set(members.values()) == {"scalar"}:
        return read_json_lines(numbered_lines(file, request.source), request)
    if len(lists) != 1 or texts:
        raise InputError(
            f"{request.source} is one JSON object, with the keys {quote_names(members) or 'none'}. {REMEDY}"
        )
    log.info(f"{request.source}: reading the list under {lists[0]!r}.")
    cursor = _Cursor(file, request.source)
    keys = cursor.keys()
    while next(keys) != lists[0]:
        _skip(cursor)
    return _read_array(cursor, request, whole=False)


def _read_array(cursor: "_Cursor", request: Request, *, whole: bool) -> Table:
    def records() -> Iterator[Record]:
        number = 0
        for number, record in enumerate(cursor.items(), 1):
            if not isinstance(record, dict):
                raise InputError(f"{request.source}, record {number}: not a JSON object. {REMEDY}")
            yield number, record
        if whole and cursor.peek():
            raise cursor.syntax_error("more follows the array")
        if not number:
            raise InputError(f"{request.source} is an empty array. {REMEDY}")

    if not cursor.peek():
        raise InputError(f"{request.source} is empty. {REMEDY}")
    return tabulate(records(), request, "record")


def _skip(cursor: "_Cursor") -> str:
    """Skip a value, and return its kind: records, list, object or scalar."""
    if cursor.peek() == "[":
        return "records" if {type(item) for item in cursor.items()} == {dict} else "list"
    return "object" if isinstance(cursor.value(), dict) else "scalar"


class _Cursor:
    """A position in a JSON document, of which only a window is in memory."""

    def __init__(self, file: TextIO, source: str) -> None:
        self.file, self.source = file, source
        self.text, self.at, self.first_line = "", 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character without consuming it, or "" at the end of the file."""
        while not (match := NOT_WHITESPACE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._extend():
                return ""
        self.at = match.start()
        return match[0]

    def value(self) -> Any:
        """Decode the next value, reading more of the file until it is complete."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise self.syntax_error("nested too deeply") from None
            except json.JSONDecodeError as error:
                # An error far from the window's end is real; one near it, or in a string, may be the window's doing.
                truncated = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if truncated and len(self.text) - self.at > MAX_VALUE:
                    raise self.syntax_error(f"one value has more than {MAX_VALUE:,} characters") from None
                if not (truncated and self._extend()):
                    self.at = error.pos
                    raise self.syntax_error(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            else:
                if end < len(self.text) - 2 or not self._extend():  # the window may end inside a number, as in 1e-
                    self.at = end
                    return value

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """Yield an object's keys. The caller must consume each key's value before it asks for the next key."""
        for count, _ in enumerate(self._members("{", "}"), 1):
            check_width(count, self.source)
            if self.peek() != '"':
                raise self.syntax_error("expected a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def syntax_error(self, problem: str) -> InputError:
        line = self.first_line + self.text.count("\n", 0, self.at)
        return InputError(f"{self.source}, line {line}: invalid JSON ({problem}). {REMEDY}")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Yield once at the start of each member of an array or object."""
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, allowed: str) -> str:
        """Consume the next character, which must be one of `allowed`."""
        character = self.peek()
        if not character or character not in allowed:
            raise self.syntax_error(
                f"expected {' or '.join(map(repr, allowed))}" if character else "the file ends too soon"
            )
        self.at += 1
        return character

    def _extend(self) -> bool:
        """Read more text into the window, and tell whether there was any."""
        # Doubling keeps the time for a long value linear.
        more = read_text(self.file, max(CHUNK, len(self.text) - self.at), self.source)
        if more:
            self.first_line += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
