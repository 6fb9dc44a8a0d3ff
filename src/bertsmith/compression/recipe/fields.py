"""How pydantic reads the blocks of a recipe, and how its errors are worded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError, field_validator, model_validator

from bertsmith.inference.config_file import normal, suggestion

T = TypeVar("T")
Place = tuple[str | int, ...]  # keys and positions, from the top of the file
# A lone item is a list of one. That is not for numbers: `layers: 6` is more likely a count than the seventh layer.
Several = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

UNKNOWN_KEY, NO_MAPPING = "unexpected_keyword_argument", "dataclass_type"
KEY_ERRORS = (UNKNOWN_KEY, NO_MAPPING, "dict_type", "string_unicode", "value_error")  # the last is a `Fault`
EXPECTED = {
    NO_MAPPING: "it must map keys to values",
    "dict_type": "it must map keys to values",
    "tuple_type": "it should be a list, such as [0, 2, 4]",
    "too_short": "it should not be empty",
    "too_long": "it should be one number or a pair",
    "string_pattern_mismatch": "it should be a block such as 4x1, or N:M such as 2:4",
}


class Fault(ValueError):
    """Something wrong at a place. The complaint continues a sentence that starts with the place's name."""

    def __init__(self, place: Place, complaint: str) -> None:
        super().__init__(place, complaint)
        self.place, self.complaint = place, complaint


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Block:
    """Each subclass is a frozen dataclass, whose keys and choices a file may spell in any case and with hyphens."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def check(self) -> None:
        """Raises a `Fault` if values that were read do not fit together."""

    @model_validator(mode="after")
    def _checked(self) -> Any:
        self.check()
        return self

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        known = list(vars(cls)["__dataclass_fields__"])
        # pydantic's error for an unknown key holds only its value, so the known keys travel as that value.
        return {name: value if name in known else known for name, value in normal_keys(written).items()}

    @field_validator("*", mode="wrap")
    @classmethod
    def _normalize_choice(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            if not isinstance(value, str) or error.errors()[0]["type"] != "literal_error":
                raise
        return validate(normal(value))


def normal_keys(written: dict[str, Any]) -> dict[str, Any]:
    spelled: dict[str, Any] = {}
    for key, value in written.items():
        if normal(key) in spelled:
            raise Fault((key,), "is given twice, in two spellings. Keep one.")
        spelled[normal(key)] = value
    return spelled


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validated(kind: type[T], value: Any, place: Place = (), ignored: list[Place] | None = None) -> T:
    """Converts `value` to `kind`. An unknown key is a fault, unless there is an `ignored` to note it in."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        errors = error.errors()
    faults = [each for each in errors if ignored is None or each["type"] != UNKNOWN_KEY]
    if faults or ignored is None:
        raise _fault(faults, place)
    ignored += sorted(((*place, *each["loc"]) for each in errors), key=len)
    return _adapter(kind).validate_python(value, extra="ignore")


def check_keys(kind: type[Block], value: Any, place: Place) -> None:
    """Refuses wrong keys, whatever their values are."""
    try:
        _adapter(kind).validate_python(value)
    except ValidationError as error:
        if faults := [each for each in error.errors() if each["type"] in KEY_ERRORS]:
            raise _fault(faults, place) from None


def _fault(errors: Sequence[Any], place: Place) -> Fault:
    def rank(error: Any) -> tuple[bool, bool]:
        # A misspelt key explains a missing one. A wrong pair should not be told that it is no number.
        return error["type"] != UNKNOWN_KEY, error["type"].endswith("_type") and isinstance(error["input"], list)

    error = min(errors, key=rank)
    place, found = (*place, *error["loc"]), error["input"]
    if isinstance(own := error.get("ctx", {}).get("error"), Fault):
        return Fault((*place, *own.place), own.complaint)
    if error["type"] == UNKNOWN_KEY:
        similar = suggestion(str(place[-1]), found)
        return Fault(place, f"is not a known key.{similar} The keys there are {', '.join(found)}.")
    if error["type"] == "missing":
        return Fault(place, "is missing. Add it.")
    expected = EXPECTED.get(error["type"], error["msg"].replace("Input", "it").partition(", unable")[0])
    return Fault(place, f"is {str(found) or 'empty':.60}, but {expected}.")


def as_written(place: Place, value: Any) -> str:
    """A place's name in the spelling of the file that holds `value`, such as Sparse-Pruning[0].keep."""
    name = ""
    for part in place:
        if isinstance(part, int):
            if isinstance(value, list):  # or else `Several` has added the list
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
