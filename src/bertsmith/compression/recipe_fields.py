"""Checks what a file holds against dataclasses: first the keys, then the values."""

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from bertsmith.compression.recipe import Count
from bertsmith.compression.recipe_text import Fault, Place

T = TypeVar("T")


def normal(key: str) -> str:
    return key.strip().lower().lstrip("-").replace("-", "_")


def shaped(kind: Any, value: Any, place: Place = (), ignored: list[Place] | None = None) -> Any:
    """`value` with its keys and choices spelled as in `kind`, and with a list around a lone pattern or rule.

    An unknown key is a fault, unless there is an `ignored` to note it in.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated or (origin in (Union, UnionType) and arguments[1:] == (NoneType,)):
        return shaped(arguments[0], value, place, ignored)
    if origin is Literal and isinstance(value, str):
        return normal(value)
    if origin is tuple and arguments[-1] is ...:
        # Not a lone number: `layers: 6` is more likely a count than the seventh layer.
        if not isinstance(value, list) and arguments[0] != Count:
            value = [value]
        if isinstance(value, list):
            return [shaped(arguments[0], item, (*place, position)) for position, item in enumerate(value)]
    if origin is not dict and not is_dataclass(kind):
        return value
    if not isinstance(value, dict):
        raise Fault(place, f"is {value!s:.60}, but it must map keys to values.")
    if origin is dict:
        return {key: shaped(arguments[1], item, (*place, key)) for key, item in value.items()}
    known = {field.name: field.type for field in fields(kind)}
    result: dict[str, Any] = {}
    for key, item in value.items():
        name = normal(key)
        if name in result:
            raise Fault((*place, key), "is given twice, in two spellings. Keep one.")
        if name in known:
            result[name] = shaped(known[name], item, (*place, key), ignored)
        elif ignored is not None:
            ignored.append((*place, key))
        else:
            similar = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
            raise Fault((*place, key), f"is not a known key.{similar} The keys there are {', '.join(known)}.")
    return result


def validated(kind: type[T], value: Any, place: Place = ()) -> T:
    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        faults = error.errors()
    # Where a number or a pair will do, a wrong pair should not be told that it is no number.
    of_pairs = (fault for fault in faults if not (fault["type"].endswith("_type") and isinstance(fault["input"], list)))
    fault = next(of_pairs, faults[0])
    place = (*place, *fault["loc"])
    if fault["type"] == "missing":
        raise Fault(place, "is missing. Add it.")
    wanted = {
        "tuple_type": "it should be a list, such as [0, 2, 4]",
        "too_short": "it should not be empty",
        "too_long": "it should be one number or a pair",
        "string_pattern_mismatch": "it should be a block such as 4x1, or N:M such as 2:4",
    }.get(fault["type"], fault["msg"].replace("Input", "it").partition(", unable")[0])
    raise Fault(place, f"is {str(fault['input']) or 'empty':.60}, but {wanted}.")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def as_written(place: Place, value: Any) -> str:
    """A place's name in the spelling of the file that holds `value`, such as Sparse-Pruning[0].keep."""
    name = ""
    for part in place:
        if isinstance(part, int):
            if isinstance(value, list):  # or else `shaped` has added the list
                name, value = f"{name}[{part}]", value[part] if part < len(value) else {}
        elif isinstance(value, dict) and (part in value or part.isidentifier()):  # or else it labels a union's member
            key = part if part in value else next((key for key in value if normal(key) == part), part)
            name, value = f"{name}.{key:.60}", value.get(key, {})
    return name.removeprefix(".")


def check_patterns(patterns: Sequence[str], place: Place) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            remedy = "Write .* for any text, and a backslash before a sign that stands for itself."
            raise Fault(place, f"has {pattern:.60}, which is no regular expression ({error}). {remedy}") from None


def check_block(block: str, place: Place) -> None:
    some, colon, among = block.partition(":")
    if colon and int(some) >= int(among):
        raise Fault(place, f"is {block}, but N:M needs an N under M, such as 2:4.")


def check_at_least(value: int | None, least: int, name_of_least: str, place: Place) -> None:
    if value is not None and value < least:
        raise Fault(place, f"is {value}, but it should be at least {name_of_least}, which is {least}.")
