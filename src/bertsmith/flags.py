"""Declare, spell and check an option. The options themselves are in `options`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from bertsmith.errors import InputError

# The headings in --help, in order.
SECTIONS = (
    "common options", "data", "evaluation", "model", "objectives", "embedding", "profiling", "training", "compression",
    "distillation", "output", "limits", "hardware", "distributed training", "general",
)  # fmt: skip


def flag(metavar: str, description: str, **bounds: Any) -> Any:
    """Describe an option for --help, with pydantic's bounds on its value."""
    return Field(title=metavar, description=description, **bounds)


def as_list(value: Any) -> list[str]:
    """Return the values of an option that takes one or several, as a list of strings."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def flag_name(name: str) -> str:
    """Return an option's flag: --max-drop for max_drop."""
    return "--" + name.replace("_", "-")


def _parse_count(value: object) -> object:
    """Expand a count such as 20M or 1e6. Leave any other value to pydantic."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmb]|e\d\d?)", str(value).strip().lower())
    return round(float(match[1] + {"k": "e3", "m": "e6", "b": "e9"}.get(match[2], match[2]))) if match else value


Count = Annotated[int, BeforeValidator(_parse_count)]


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The base of the dataclasses whose fields are options."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
    section: ClassVar[str]  # the heading in --help of the options that this class itself declares
    common: ClassVar[Sequence[str]] = ()  # the options that a verb's --help shows first
    # Each group names options of which at most one may be given.
    exclusive: ClassVar[tuple[tuple[str, ...], ...]] = ()

    def __post_init__(self) -> None:
        for group in self.exclusive:
            given = [flag_name(name) for name in group if getattr(self, name, None) is not None]
            if len(given) > 1:
                raise InputError(f"{' and '.join(given)} exclude each other. Give one of them.")


FlagsT = TypeVar("FlagsT", bound=Flags)


def validate(kind: type[FlagsT], given: dict[str, Any]) -> FlagsT:
    """Build options from keywords, and name the flag of a wrong one."""
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        name = flag_name(str(first["loc"][0]))
        if first["type"] == "missing":
            raise InputError(f"{name} is required.") from None
        raise InputError(f"{name} {first['input']!s:.80}: {first['msg'].replace('Input', 'the value')}.") from None
