"""Turn keywords, flags, a --config file and rows in memory into checked options."""

import inspect
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from pydantic import TypeAdapter

from bertsmith.data.formats.files import extension
from bertsmith.data.formats.table import SAMPLE_ROWS
from bertsmith.distributed.environment import launched_processes
from bertsmith.errors import InputError
from bertsmith.flags import as_list, validate
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.config_file import SUFFIXES, normalize_key, read_config_file, suggest_name
from bertsmith.inference.cores import limited_torch_threads
from bertsmith.inference.inputs import write_temporary_files
from bertsmith.options import PATH_OPTIONS, Options, ProcessOptions
from bertsmith.pretraining.corpus.files import TABLE_TYPES, TEXT_TYPES
from bertsmith.results import Predictions

# The options that accept rows in memory.
SINGLE_INPUTS, MULTIPLE_INPUTS = ("data", "test", "unlabelled", "out_of_scope"), ("eval", "corpus")


def extract_rows(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Iterable[Any]]]:
    """Replace in-memory rows in the keywords by names. Return the new keywords, and the rows of each name."""
    rows: dict[str, Iterable[Any]] = {}

    def extract(value: Any, role: str) -> Any:
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | os.PathLike | io.IOBase):
            return value  # a path, or for the options to refuse
        rows[name := f"{role} (in memory)"] = value
        return name

    keywords = dict(given)
    for option in given.keys() & {*SINGLE_INPUTS, *MULTIPLE_INPUTS}:
        if option in MULTIPLE_INPUTS and _are_several(given[option], may_be_texts="corpus" in given):
            keywords[option] = [extract(each, f"{option} {at}") for at, each in enumerate(given[option], 1)]
        else:
            keywords[option] = extract(given[option], option)
    return keywords, rows


def _are_several(value: Any, *, may_be_texts: bool) -> bool:
    """Tell whether this is a list of inputs, and not one input's list of rows."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return False
    first = [value[at] for at in range(min(len(value), SAMPLE_ROWS))]
    if first and isinstance(first[0], Mapping):
        return False
    strings = [each for each in first if isinstance(each, str) and each.strip()]
    inputs = any(isinstance(each, os.PathLike | Iterable) and not isinstance(each, str) for each in first)
    return inputs or not may_be_texts or 2 * sum(map(_looks_like_path, strings)) >= len(strings)


def _looks_like_path(text: str) -> bool:
    """Tell whether a string may be a path, even a mistyped one, which must not be trained on as a text."""
    one_word = text.isascii() and len(text.split()) == 1
    exists = os.path.exists(text)  # noqa: PTH110 - Path.exists raises for a long text
    return exists or one_word or extension(text) in (*TEXT_TYPES, *TABLE_TYPES)


P = ParamSpec("P")
OptionsT = TypeVar("OptionsT", bound=Options)
Result = TypeVar("Result")
Defaults = Callable[[dict[str, Any]], dict[str, Any]]  # from the options that are given, values for others


def verb(
    kind: Callable[P, OptionsT], defaults: Defaults | None = None
) -> Callable[[Callable[[OptionsT], Result]], Callable[P, Result]]:
    """Make a function of an options object into a public one, whose parameters are that object's fields."""
    signature = inspect.signature(kind)

    def decorate(run: Callable[[OptionsT], Result]) -> Callable[P, Result]:
        def public(*args: P.args, **keywords: P.kwargs) -> Result:
            given, rows = extract_rows(signature.bind_partial(*args, **keywords).arguments)
            with preserve_global_state(), limited_torch_threads():
                options = resolve(cast(type[OptionsT], kind), given, defaults)
                with write_temporary_files(rows):
                    result = _run_in_workers(run, options) or run(options)
            if isinstance(result, Predictions):
                result._keep_index(*rows.values())
            return result

        public.__name__, public.__qualname__, public.__module__ = run.__name__, run.__qualname__, run.__module__
        public.__doc__ = kind.__doc__
        vars(public)["__signature__"] = signature.replace(
            parameters=[each.replace(annotation=each.annotation.__origin__) for each in signature.parameters.values()],
            return_annotation=run.__annotations__["return"],
        )
        return public

    return decorate


def _run_in_workers(run: Callable[[OptionsT], Result], options: OptionsT) -> Result | None:
    """Run the verb in as many processes as --workers asks for, unless this is one of them."""
    if not isinstance(options, ProcessOptions) or (workers := options.workers or 1) == 1 or launched_processes():
        return None
    from bertsmith.runs.launcher import run_in_workers  # it imports torch

    return TypeAdapter(run.__annotations__["return"]).validate_python(run_in_workers(run.__name__, options, workers))


def resolve(kind: type[OptionsT], given: dict[str, Any], defaults: Defaults | None = None) -> OptionsT:
    """Build and validate the options. Given values override --config, which overrides `defaults`."""

    def override(fallback: dict[str, Any]) -> dict[str, Any]:
        # --steps on the command line also overrides `epochs` in a file.
        overridden = {name for group in kind.exclusive if given.keys() & group for name in group}
        return {name: value for name, value in fallback.items() if name not in overridden} | given

    given = {name: value for name, value in given.items() if value is not None}
    if "config" in given:
        given = override(_read_config(Path(_expand_home(given["config"])), [field.name for field in fields(kind)]))
    given |= {name: _expand_home(given[name]) for name in PATH_OPTIONS if name in given}
    if defaults:
        given = override(defaults(given))
    return validate(kind, given)


def _expand_home(value: Any) -> Any:
    """Expand a leading ~, which no shell has done for a path from Python or from a file."""
    if isinstance(value, list | tuple):
        return [_expand_home(item) for item in value]
    return Path(value).expanduser() if isinstance(value, str | Path) and str(value).startswith("~/") else value


def _read_config(path: Path, known: list[str]) -> dict[str, Any]:
    subject = f"--config {path}"
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{subject}: the name must end in {' or '.join(SUFFIXES)}.")
    options = {normalize_key(key): value for key, value in (read_config_file(path, subject) or {}).items()}
    for name in options:
        if name not in known:
            raise InputError(f"{subject}: this verb has no option {name}.{suggest_name(name, known)}")
        if name in PATH_OPTIONS and any("\0" in each for each in as_list(options[name])):
            raise InputError(f"{subject}: {name} has a \\0, which is no character of a path. Use single quotes.")
    return options
