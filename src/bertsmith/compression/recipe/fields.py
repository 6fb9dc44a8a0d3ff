"""The pydantic base class of a recipe's blocks, and the wording of its validation errors."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import BeforeValidator, ConfigDict, TypeAdapter, ValidationError, field_validator, model_validator

from bertsmith.inference.config_file import normalize_key, suggest_name

T = TypeVar("T")
KeyPath = tuple[str | int, ...]  # keys and positions, from the top of the file
# A lone item is a list of one. That is not for numbers: `layers: 6` is more likely a count than the seventh layer.
Several = Annotated[tuple[T, ...], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]

UNKNOWN_KEY, NO_MAPPING = "unexpected_keyword_argument", "dataclass_type"
KEY_ERRORS = (UNKNOWN_KEY, NO_MAPPING, "dict_type", "string_unicode", "value_error")  # the last is a `FieldError`
EXPECTED = {
    NO_MAPPING: "it must map keys to values",
    "dict_type": "it must map keys to values",
    "tuple_type": "it should be a list, such as [0, 2, 4]",
    "too_short": "it should not be empty",
    "too_long": "it should be one number or a pair",
    "string_pattern_mismatch": "it should be a block such as 4x1, or N:M such as 2:4",
}


class FieldError(ValueError):
    """An invalid field. `problem` continues a sentence that starts with the field's name."""

    def __init__(self, place: KeyPath, problem: str) -> None:
        super().__init__(place, problem)
        self.place, self.problem = place, problem


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Block:
    """A base class that makes a frozen dataclass, whose keys and choices may be spelled in any case or with hyphens."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def check(self) -> None:
        """Raise a `FieldError` if the values do not fit together."""

    @model_validator(mode="after")
    def _run_check(self) -> Any:
        self.check()
        return self

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        known = list(vars(cls)["__dataclass_fields__"])
        # pydantic's error for an unknown key holds only its value, so the known keys travel as that value.
        return {name: value if name in known else known for name, value in normalize_keys(written).items()}

    @field_validator("*", mode="wrap")
    @classmethod
    def _normalize_choice(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            if not isinstance(value, str) or error.errors()[0]["type"] != "literal_error":
                raise
        return validate(normalize_key(value))


def normalize_keys(written: dict[str, Any]) -> dict[str, Any]:
    """Normalize the spelling of a mapping's keys, and refuse two spellings of one key."""
    spelled: dict[str, Any] = {}
    for key, value in written.items():
        if normalize_key(key) in spelled:
            raise FieldError((key,), "is given twice, in two spellings. Keep one.")
        spelled[normalize_key(key)] = value
    return spelled


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def validate_as(kind: type[T], value: Any, place: KeyPath = (), ignored: list[KeyPath] | None = None) -> T:
    """Convert `value` to `kind`. An unknown key is an error, unless there is an `ignored` list to add it to."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        errors = error.errors()
    fatal = [each for each in errors if ignored is None or each["type"] != UNKNOWN_KEY]
    if fatal or ignored is None:
        raise _explain(fatal, place)
    ignored += sorted(((*place, *each["loc"]) for each in errors), key=len)
    return _adapter(kind).validate_python(value, extra="ignore")


def check_keys(kind: type[Block], value: Any, place: KeyPath) -> None:
    """Refuse wrong keys, whatever their values are."""
    try:
        _adapter(kind).validate_python(value)
    except ValidationError as error:
        if fatal := [each for each in error.errors() if each["type"] in KEY_ERRORS]:
            raise _explain(fatal, place) from None


def _explain(errors: Sequence[Any], place: KeyPath) -> FieldError:
    """Choose the most telling of pydantic's errors, and word it for the user."""

    def rank(error: Any) -> tuple[bool, bool]:
        # A misspelt key explains a missing one. A wrong pair should not be told that it is no number.
        return error["type"] != UNKNOWN_KEY, error["type"].endswith("_type") and isinstance(error["input"], list)

    error = min(errors, key=rank)
    place, actual = (*place, *error["loc"]), error["input"]
    if isinstance(cause := error.get("ctx", {}).get("error"), FieldError):
        return FieldError((*place, *cause.place), cause.problem)
    if error["type"] == UNKNOWN_KEY:
        similar = suggest_name(str(place[-1]), actual)
        return FieldError(place, f"is not a known key.{similar} The keys there are {', '.join(actual)}.")
    if error["type"] == "missing":
        return FieldError(place, "is missing. Add it.")
    expected = EXPECTED.get(error["type"], error["msg"].replace("Input", "it").partition(", unable")[0])
    return FieldError(place, f"is {str(actual) or 'empty':.60}, but {expected}.")


def format_path(place: KeyPath, value: Any) -> str:
    """Format a path in the spelling of the file that holds `value`, such as Sparse-Pruning[0].keep."""
    name = ""
    for part in place:
        if isinstance(part, int):
            if isinstance(value, list):  # or else `Several` has added the list
                name, value = f"{name}[{part}]", value[part] if part < len(value) else {}
        elif isinstance(value, dict) and (part in value or part.isidentifier()):  # or else it labels a union's member
            key = part if part in value else next((key for key in value if normalize_key(key) == part), part)
            name, value = f"{name}.{key:.60}", value.get(key, {})
    return name.removeprefix(".")


def check_patterns(patterns: Sequence[str], place: KeyPath) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            remedy = "Write .* for any text, and a backslash before a sign that stands for itself."
            raise FieldError(place, f"has {pattern:.60}, which is no regular expression ({error}). {remedy}") from None


def check_block(block: str, place: KeyPath) -> None:
    n, colon, m = block.partition(":")
    if colon and int(n) >= int(m):
        raise FieldError(place, f"is {block}, but N:M needs an N under M, such as 2:4.")


def check_at_least(value: int | None, minimum: int, minimum_name: str, place: KeyPath) -> None:
    if value is not None and value < minimum:
        raise FieldError(place, f"is {value}, but it should be at least {minimum_name}, which is {minimum}.")
