"""From a YAML or JSON file to plain mappings, lists and scalars, of a bounded size."""

import json
import re
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from bertsmith.errors import InputError

MOST_BYTES = 200_000
MOST_VALUES = 20_000
MOST_DEPTH = 16
TOO_DEEP = f"nests more than {MOST_DEPTH} levels deep, which no recipe needs. Flatten it."

Place = tuple[str | int, ...]  # keys and positions, from the top of the file


class Fault(Exception):
    """Something wrong at a place. The complaint continues a sentence that starts with the place's name."""

    def __init__(self, place: Place, complaint: str) -> None:
        super().__init__(place, complaint)
        self.place, self.complaint = place, complaint


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written: a dict would hide a repeated key."""


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, for each field's type to convert: to YAML 1.1, 2:4 is 124 and 010 is 8."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _Pairs(self.construct_pairs(node, deep))


def parse(path: Path) -> dict[str, Any]:
    """A key without a value is left out, so that it means the default."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"The recipe {path} cannot be read ({error.strerror}). Name a YAML or JSON file.") from error
    if len(content) > MOST_BYTES:
        raise Fault((), f"is larger than the {MOST_BYTES:,} bytes that a recipe may have. Is it the right one?")
    try:
        parsed = _json(content) if path.suffix.lower() == ".json" and content.strip() else _yaml(content)
    except RecursionError:
        raise Fault((), TOO_DEEP) from None
    if not isinstance(parsed, _Pairs):
        found = "is empty" if parsed is None else "does not map keys to values"
        raise Fault((), f'{found}. A recipe looks like {{"layers": [0, 2, 4]}}.')
    return _plain(parsed, (), count(1))


def _json(content: bytes) -> Any:
    try:
        return json.loads(content, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        word = re.match(r"[A-Za-z_]\w{0,79}", error.doc[error.pos :]) if error.msg == "Expecting value" else None
        if word and "_" in word[0] and not word[0].islower():
            raise Fault((), f"is a template. Fill in {word[0]} on line {error.lineno}, and any after it.") from None
        found = f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        rules = "double quotes, doubled backslashes, true and false in lower case, no comments and no trailing commas"
        raise Fault((), f"{found}. JSON has {rules}.") from None
    except ValueError as error:
        raise Fault((), f"is not valid JSON ({error}). Save it as JSON, in UTF-8.") from None


def _yaml(content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, and put patterns in single quotes."
        raise Fault((), f"is not valid YAML{line} ({error.problem}). {remedy}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape that is no character
        raise Fault((), f"is not valid YAML ({str(error).splitlines()[0]}). Save it as text, in UTF-8.") from None


def _plain(value: Any, place: Place, counter: "count[int]") -> Any:
    if next(counter) > MOST_VALUES:
        raise Fault((), f"holds more than {MOST_VALUES:,} values, with its aliases written out. Shorten it.")
    if len(place) > MOST_DEPTH:
        raise Fault((), TOO_DEEP)
    if isinstance(value, _Pairs):
        return _mapping(value, place, counter)
    if isinstance(value, list):
        return [_plain(item, (*place, position), counter) for position, item in enumerate(value)]
    return json.dumps(value) if isinstance(value, bool) else value  # as text, true cannot pass for the number 1


def _mapping(pairs: _Pairs, place: Place, counter: "count[int]") -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise Fault((), f"has a key that is not a name, in {_dotted(place)}. Write each entry as name: value.")
        if key in own:
            raise Fault((), f"gives {_dotted((*place, key))} twice. Keep one.")
        own[key] = _plain(value, (*place, key), counter)
    merged = own.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise Fault((), f"merges something that is no mapping into {_dotted(place)}. Write <<: *anchor.")
        own = inherited | own
    return {key: value for key, value in own.items() if value is not None}


def _dotted(place: Place) -> str:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.60}" for part in place)
    return name.removeprefix(".") or "its top level"
