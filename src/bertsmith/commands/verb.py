"""From keywords, flags and a --config file to checked options."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from bertsmith.as_found import as_found
from bertsmith.commands.given_rows import as_files, named_rows
from bertsmith.errors import InputError
from bertsmith.options import PATH_OPTIONS, Options, listed, spelled
from bertsmith.runtime.config_file import SUFFIXES, normal, read_config_file, suggestion
from bertsmith.runtime.cores import limited_torch_threads

P = ParamSpec("P")
Chosen = TypeVar("Chosen", bound=Options)
Result = TypeVar("Result")
Defaults = Callable[[dict[str, Any]], dict[str, Any]]  # from the options that are given, values for others


def verb(
    kind: Callable[P, Chosen], defaults: Defaults | None = None
) -> Callable[[Callable[[Chosen], Result]], Callable[P, Result]]:
    """Makes a function of an options object into a public one, whose parameters are that object's fields."""
    signature = inspect.signature(kind)

    def decorate(run: Callable[[Chosen], Result]) -> Callable[P, Result]:
        def public(*args: P.args, **keywords: P.kwargs) -> Result:
            given, rows = named_rows(signature.bind_partial(*args, **keywords).arguments)
            with as_found(), limited_torch_threads():
                options = resolve(cast(type[Chosen], kind), given, defaults)
                with as_files(rows):
                    return run(options)

        public.__name__, public.__qualname__, public.__module__ = run.__name__, run.__qualname__, run.__module__
        public.__doc__ = kind.__doc__
        vars(public)["__signature__"] = signature.replace(
            parameters=[each.replace(annotation=each.annotation.__origin__) for each in signature.parameters.values()],
            return_annotation=run.__annotations__["return"],
        )
        return public

    return decorate


def resolve(kind: type[Chosen], given: dict[str, Any], defaults: Defaults | None = None) -> Chosen:
    def over(weaker: dict[str, Any]) -> dict[str, Any]:
        # --steps on the command line also overrules `epochs` in a file.
        overruled = {name for group in kind.rivals if given.keys() & group for name in group}
        return {name: value for name, value in weaker.items() if name not in overruled} | given

    given = {name: value for name, value in given.items() if value is not None}
    if "config" in given:
        given = over(_read_config(Path(_expanded(given["config"])), [field.name for field in fields(kind)]))
    given |= {name: _expanded(given[name]) for name in PATH_OPTIONS if name in given}
    if defaults:
        given = over(defaults(given))
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise fault["ctx"]["error"] from None
        name = spelled(str(fault["loc"][0]))
        if fault["type"] == "missing":
            raise InputError(f"{name} is required.") from None
        raise InputError(f"{name} {fault['input']!s:.80}: {fault['msg'].replace('Input', 'the value')}.") from None


def _expanded(value: Any) -> Any:
    """No shell has expanded a ~ that comes from Python or from a file."""
    if isinstance(value, list | tuple):
        return [_expanded(item) for item in value]
    return Path(value).expanduser() if isinstance(value, str | Path) and str(value).startswith("~/") else value


def _read_config(path: Path, known: list[str]) -> dict[str, Any]:
    subject = f"--config {path}"
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{subject}: the name must end in {' or '.join(SUFFIXES)}.")
    options = {normal(key): value for key, value in (read_config_file(path, subject) or {}).items()}
    for name in options:
        if name not in known:
            raise InputError(f"{subject}: this verb has no option {name}.{suggestion(name, known)}")
        if name in PATH_OPTIONS and any("\0" in each for each in listed(options[name])):
            raise InputError(f"{subject}: {name} has a \\0, which is no character of a path. Use single quotes.")
    return options
