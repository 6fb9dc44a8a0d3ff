"""How an option is declared, spelled and checked. The options themselves are in `options`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field

from bertsmith.errors import InputError


def flag(metavar: str, description: str, **bounds: Any) -> Any:
    return Field(title=metavar, description=description, **bounds)


def listed(value: Any) -> list[str]:
    """The values of an option that takes one or several."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _written_out(value: object) -> object:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmb]|e\d\d?)", str(value).strip().lower())
    return round(float(found[1] + {"k": "e3", "m": "e6", "b": "e9"}.get(found[2], found[2]))) if found else value


Count = Annotated[int, BeforeValidator(_written_out)]


@dataclass(frozen=True, kw_only=True)
class Flags:
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)
    section: ClassVar[str | None] = None  # the heading in --help
    # Each group names options of which at most one may be given.
    rivals: ClassVar[tuple[tuple[str, ...], ...]] = ()

    def __post_init__(self) -> None:
        for group in self.rivals:
            given = [spelled(name) for name in group if getattr(self, name, None) is not None]
            if len(given) > 1:
                raise InputError(f"{' and '.join(given)} exclude each other. Give one of them.")
