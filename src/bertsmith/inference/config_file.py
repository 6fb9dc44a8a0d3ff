"""Reads the settings that people write, in YAML, TOML or JSON: --config files and recipes."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from bertsmith.errors import InputError

SUFFIXES = (".toml", ".yaml", ".yml", ".json")
MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # aliases let a short YAML file stand for billions


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written: a dict would hide a repeated key."""


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, for each field's type to convert: to YAML 1.1, 2:4 is 124 and 010 is 8."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null", "Null", "NULL") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _Pairs(self.construct_pairs(node, deep))


def read_config_file(path: Path, subject: str) -> dict[str, Any] | None:
    """Return a file's mapping without the keys that have no value, or None if it is empty. `subject` starts errors."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"is larger than the {MAX_BYTES:,} bytes that settings may have. Is it the right file?")
        parsed = _parse(content, path.suffix.lower() if content.strip() else "")
        if not isinstance(parsed, _Pairs | dict | None):
            raise InputError("must map option names to values. Write an option a line, as name: value.")
        return _to_plain(parsed, "", count(1))
    except OSError as error:
        raise InputError(f"{subject} cannot be read ({error.strerror}). Check the path.") from error
    except RecursionError:
        raise InputError(f"{subject} nests too deeply. Write an option a line.") from None
    except InputError as error:
        raise InputError(f"{subject} {error}") from None


def normalize_key(key: str) -> str:
    """Spell a key or a choice as Python does, so --Batch-Size is batch_size."""
    return key.strip().lower().lstrip("-").replace("-", "_")


def suggest_name(name: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the nearest known name, or "" if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))


def _parse(content: bytes, suffix: str) -> Any:
    try:
        if suffix == ".toml":
            return tomllib.loads(content.decode("utf-8-sig"))
        return json.loads(content, object_pairs_hook=_Pairs) if suffix == ".json" else yaml.load(content, _Loader)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"is not valid TOML ({error}). Write an option a line, as epochs = 3.") from None
    except json.JSONDecodeError as error:
        word = re.match(r"[A-Za-z_]\w{0,79}", error.doc[error.pos :]) if error.msg == "Expecting value" else None
        if word and "_" in word[0] and not word[0].islower():
            raise InputError(f"is a template. Fill in {word[0]} on line {error.lineno}, and any after it.") from None
        problem = f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
        rules = "double quotes, doubled backslashes, true and false in lower case, no comments and no trailing commas"
        raise InputError(f"{problem}. JSON has {rules}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Write name: value, indent with spaces, and put paths and patterns in single quotes."
        raise InputError(f"is not valid YAML{line}: {error.problem}. {remedy}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # bytes, or an escape, that are no character
        raise InputError(f"cannot be read ({str(error).splitlines()[0]}). Save it as text, in UTF-8.") from None


def _to_plain(value: Any, place: str, counter: Iterator[int]) -> Any:
    """Convert parsed values to dicts, lists and scalars, applying YAML merges and refusing repeated keys."""
    if next(counter) > MAX_VALUES:
        raise InputError(f"holds more than {MAX_VALUES:,} values, with its aliases written out. Shorten it.")
    if not isinstance(value, _Pairs | dict):
        if isinstance(value, list):
            return [_to_plain(item, f"{place}[{position}]", counter) for position, item in enumerate(value)]
        return json.dumps(value) if isinstance(value, bool) else value  # as text, true cannot pass for the number 1
    own: dict[str, Any] = {}
    where = place or "its top level"
    for key, item in value.items() if isinstance(value, dict) else value:
        if not isinstance(key, str):
            raise InputError(f"has a key that is not a name, in {where}. Write each entry as name: value.")
        name = f"{place}.{key:.60}".removeprefix(".")
        if key in own:
            raise InputError(f"gives {name} twice. Keep one.")
        own[key] = _to_plain(item, name, counter)
    merged = own.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise InputError(f"merges something that is no mapping into {where}. Write <<: *anchor.")
        own = inherited | own
    return {key: item for key, item in own.items() if item is not None}
