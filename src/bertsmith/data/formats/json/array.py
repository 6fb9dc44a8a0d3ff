"""Read a .json file that holds an array of objects, one object at a time so that memory stays flat.

The json module decodes each object, and `_Cursor` only steps from one to the next. ijson and other streaming parsers
would read a file differently from the same rows as JSON Lines: they respell numbers, which may be class names, refuse
or alter a lone surrogate in any column, and name no line in their errors. ijson also refuses NaN.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, TextIO

from bertsmith.data.formats.files import read_text
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.json.records import DECODER, Record, as_object, read_json_lines_file, tabulate
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width
from bertsmith.data.formats.table import Request, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

CHUNK = 1 << 16
MAX_VALUE = 16 * MAX_CHARACTERS  # room for the longest cell with every character escaped
NOT_WHITESPACE = re.compile("[^ \t\n\r\ufeff]")
REMEDY = 'Write an array of objects, like [{"text": "Hello"}], or one object a line.'


def read_json(file: TextIO, request: Request) -> Table:
    """Read an array of objects, an object that wraps one such array, a frame that pandas wrote, or JSON Lines."""
    source = request.source
    if not file.seekable():
        return tabulate(_read_array(_Cursor(file, source), whole=True), request, "record")
    cursor = _Cursor(file, source)
    members: dict[str, str] = {}
    if is_object := cursor.peek() == "{":  # only its end shows whether it is the first of many, or wraps them
        members = {key: _skip(cursor) for key in cursor.each_key()}
    texts = [key for key, kind in members.items() if kind == "scalar" and fold(key) in request.text_names]
    lists = [key for key, kind in members.items() if kind == "records"]
    kinds = set(members.values())
    if is_object and (cursor.peek() or (texts and not lists) or kinds == {"scalar"}):
        file.seek(0)
        return read_json_lines_file(file, request)
    read: Callable[[_Cursor], Iterator[Record]]
    if not is_object:
        read = partial(_read_array, whole=True)
    elif members.get("data") == "object" and "id" in members:  # one task of Label Studio's
        read = _read_object
    elif kinds == {"object"} or {"columns", "data"} <= members.keys() <= {"columns", "index", "data"}:
        read = _read_frame
    elif len(lists) == 1 and not texts:
        log.info(f"{source}: reading the list under {lists[0]!r}.")
        read = partial(_read_member, name=lists[0])
    else:
        raise _one_object_error(source, members)

    def records() -> Iterator[Record]:
        file.seek(0)
        return read(_Cursor(file, source))

    return tabulate(records(), request, "record", records)


def _read_array(cursor: "_Cursor", *, whole: bool) -> Iterator[Record]:
    if not cursor.peek():
        raise InputError(f"{cursor.source} is empty. {REMEDY}")
    yield from _number(cursor.items(), cursor.source)
    if whole and cursor.peek():
        raise cursor.syntax_error("more follows the array")


def _read_member(cursor: "_Cursor", name: str) -> Iterator[Record]:
    keys = cursor.each_key()
    while next(keys) != name:
        _skip(cursor)
    return _read_array(cursor, whole=False)


def _read_object(cursor: "_Cursor") -> Iterator[Record]:
    return _number([cursor.value()], cursor.source)


def _read_frame(cursor: "_Cursor") -> Iterator[Record]:
    """Read what pandas writes with orient columns (its default), index or split, or Rasa's JSON. It is held whole."""
    content = {key: _load(cursor) for key in cursor.each_key()}
    rows: Iterable[Any]
    match content:
        case {"rasa_nlu_data": {"common_examples": list(examples)}}:
            rows = examples
        case {"columns": list(names), "data": list(data)} if all(
            isinstance(row, list) and len(row) == len(names) for row in data
        ):
            rows = (dict(zip(map(str, names), row, strict=True)) for row in data)
        case _ if not all(isinstance(each, dict) and each for each in content.values()):
            raise _one_object_error(cursor.source, content)
        case _ if _are_rows(list(content), list(next(iter(content.values())))):
            rows = content.values()
        case _:
            index = dict.fromkeys(chain.from_iterable(content.values()))
            check_width(len(content), cursor.source)
            if 2 * sum(map(len, content.values())) < len(index) * len(content):  # a frame has every cell
                raise _one_object_error(cursor.source, content)
            rows = ({name: column.get(key) for name, column in content.items()} for key in index)
    return _number(rows, cursor.source)


def _are_rows(outer: list[str], inner: list[str]) -> bool:
    """Tell whether the outer keys of a frame are its index: numbers where the inner ones are names, or else more."""
    outer_numbers, inner_numbers = (all(map(str.isdecimal, keys)) for keys in (outer, inner))
    return outer_numbers if outer_numbers != inner_numbers else len(outer) > len(inner)


def _number(values: Iterable[Any], source: str) -> Iterator[Record]:
    """Number the records. A null, which some annotation tools write for a text that was skipped, is an empty one."""
    number = 0
    for number, value in enumerate(values, 1):
        if (record := {} if value is None else as_object(value)) is None:
            raise InputError(f"{source}, record {number}: not a JSON object. {REMEDY}")
        yield number, record
    if not number:
        raise InputError(f"{source} is an empty array. {REMEDY}")


def _one_object_error(source: str, keys: Iterable[str]) -> InputError:
    return InputError(f"{source} is one JSON object, with the keys {quote_names(keys) or 'none'}. {REMEDY}")


def _skip(cursor: "_Cursor") -> str:
    """Skip a value, and return its kind: records, list, object or scalar."""
    if cursor.peek() == "[":
        are_records = {as_object(item) is not None for item in cursor.items() if item is not None}
        return "records" if are_records == {True} else "list"
    if cursor.peek() != "{":
        cursor.value()
        return "scalar"
    for _ in cursor.each_key():
        cursor.value()
    return "object"


def _load(cursor: "_Cursor") -> Any:
    """Decode a value member by member, so that only each member is limited in size."""
    if cursor.peek() == "{":
        return {key: cursor.value() for key in cursor.each_key()}
    return list(cursor.items()) if cursor.peek() == "[" else cursor.value()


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

    def each_key(self) -> Iterator[str]:
        """Yield an object's keys. The caller must consume each key's value before it asks for the next key."""
        for _ in self._members("{", "}"):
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
