"""A .json file: an array of objects, read one object at a time so that memory stays flat."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any, TextIO

from bertsmith.data.formats.files import numbered, read_text
from bertsmith.data.formats.header import fold, shown
from bertsmith.data.formats.json_records import DECODER, Record, read_json_lines, tabulate
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width
from bertsmith.data.formats.table import Request, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

CHUNK = 1 << 16
MAX_VALUE = 16 * MAX_CHARACTERS  # room for the longest cell with every character escaped
VISIBLE = re.compile("[^ \t\n\r\ufeff]")
REMEDY = 'Write an array of objects, like [{"text": "Hello"}], or one object a line.'


def read_json(file: TextIO, request: Request) -> Table:
    cursor = _Cursor(file, request.source)
    if cursor.next() != "{":
        return _read_array(cursor, request, whole=True)
    # Only its end shows whether an object is the first of many, or wraps them.
    members = {key: _skip(cursor) for key in cursor.keys()}  # noqa: SIM118 (it is no dict)
    texts = [key for key, kind in members.items() if kind == "scalar" and fold(key) in request.text_names]
    lists = [key for key, kind in members.items() if kind == "records"]
    more = cursor.next()
    file.seek(0)
    if more or (texts and not lists) or set(members.values()) == {"scalar"}:
        return read_json_lines(numbered(file, request.source), request)
    if len(lists) != 1 or texts:
        raise InputError(f"{request.source} is one JSON object, with the keys {shown(members) or 'none'}. {REMEDY}")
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
        if whole and cursor.next():
            raise cursor.invalid("more follows the array")
        if not number:
            raise InputError(f"{request.source} is an empty array. {REMEDY}")

    if not cursor.next():
        raise InputError(f"{request.source} is empty. {REMEDY}")
    return tabulate(records(), request, "record")


def _skip(cursor: "_Cursor") -> str:
    """Pass over a value, and say what kind it was."""
    if cursor.next() == "[":
        return "records" if {type(item) for item in cursor.items()} == {dict} else "list"
    return "object" if isinstance(cursor.value(), dict) else "scalar"


class _Cursor:
    """A place in a JSON document of which only a window is in memory. The json module parses the values."""

    def __init__(self, file: TextIO, source: str) -> None:
        self.file, self.source = file, source
        self.text, self.at, self.first_line = "", 0, 1

    def next(self) -> str:
        """Move to the next character that is not white space, and give it. At the end there is none."""
        while not (found := VISIBLE.search(self.text, self.at)):
            self.at = len(self.text)
            if not self._extend():
                return ""
        self.at = found.start()
        return found[0]

    def value(self) -> Any:
        self.next()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise self.invalid("nested too deeply") from None
            except json.JSONDecodeError as error:
                # An error far from the window's end is real; one near it, or in a string, may be the window's doing.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut and len(self.text) - self.at > MAX_VALUE:
                    raise self.invalid(f"one value has more than {MAX_VALUE:,} characters") from None
                if not (cut and self._extend()):
                    self.at = error.pos
                    raise self.invalid(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            else:
                if end < len(self.text) - 2 or not self._extend():  # the window may end inside a number, as in 1e-
                    self.at = end
                    return value

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("[", "]"))

    def keys(self) -> Iterator[str]:
        """The caller reads each key's value before it asks for the next key."""
        for count, _ in enumerate(self._members("{", "}"), 1):
            check_width(count, self.source)
            if self.next() != '"':
                raise self.invalid("expected a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def invalid(self, problem: str) -> InputError:
        line = self.first_line + self.text.count("\n", 0, self.at)
        return InputError(f"{self.source}, line {line}: invalid JSON ({problem}). {REMEDY}")

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.next() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, marks: str) -> str:
        mark = self.next()
        if not mark or mark not in marks:
            raise self.invalid(f"expected {' or '.join(map(repr, marks))}" if mark else "the file ends too soon")
        self.at += 1
        return mark

    def _extend(self) -> bool:
        # Doubling keeps the time for a long value linear.
        more = read_text(self.file, max(CHUNK, len(self.text) - self.at), self.source)
        if more:
            self.first_line += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
