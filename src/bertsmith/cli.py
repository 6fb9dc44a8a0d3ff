"""The command: flags to keywords, results to standard output, errors to exit statuses. Nothing heavy is imported."""

import argparse
import errno
import io
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, fields
from difflib import get_close_matches
from typing import Any, Literal, NoReturn, get_args, get_origin

import bertsmith
from bertsmith import options
from bertsmith.distributed.environment import launched_processes
from bertsmith.errors import InputError
from bertsmith.global_state import preserve_global_state
from bertsmith.inference.writers import json_lines, plain_lines
from bertsmith.report.terminal import logging_to_terminal
from bertsmith.training.interrupts import handling

log = logging.getLogger("bertsmith")

VERBS: dict[str, type[options.Options]] = {
    "build": options.BuildOptions,
    "finetune": options.FinetuneOptions,
    "compress": options.CompressOptions,
    "pretrain": options.PretrainOptions,
    "check": options.CheckOptions,
    "profile": options.ProfileOptions,
    "export": options.ExportOptions,
    "evaluate": options.EvaluateOptions,
    "predict": options.PredictOptions,
    "embed": options.EmbedOptions,
}
WRONG_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)  # any look at a path can meet these


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        # As in the files that are written. Windows would give a pipe a code page that lacks most letters.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    with logging_to_terminal(logging.INFO), handling([signal.SIGTERM], signal.default_int_handler):
        try:
            given = _parse(arguments)
            with preserve_global_state():
                _run(given.pop("verb"), given.pop("json"), given)
        except InputError as error:
            return _fail(2, error, str(error))
        except KeyboardInterrupt as error:
            return _fail(130, error, "Interrupted.")
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except OSError as error:
            if error.filename and error.errno in WRONG_PATH:
                return _fail(2, error, f"{error.filename}: {error.strerror}. Check the path.")
            return _fail(1, error, error.strerror if error.strerror and not error.filename else str(error))
    return 0


def _fail(status: int, error: BaseException, message: str) -> int:
    log.error(" ".join([message, *getattr(error, "__notes__", ())]))
    return status


def _run(verb: str, as_json: bool, given: dict[str, Any]) -> None:
    if verb == "predict":
        from bertsmith.api.predict import stream
        from bertsmith.api.verb import resolve

        chosen = resolve(options.PredictOptions, given)
        write = (json_lines if as_json else plain_lines)(sys.stdout)
        for predictions in stream(chosen):
            if as_json or not chosen.out:
                write(predictions)
                sys.stdout.flush()
        return
    result = getattr(bertsmith, verb)(**given)
    under_torchrun = launched_processes() and given.get("workers") != "1"
    if under_torchrun and os.environ["RANK"] != "0" and issubclass(VERBS[verb], options.ProcessOptions):
        return  # process 0 speaks for all
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        from bertsmith.report.summary import print_summary

        print_summary(result)


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    found, unknown = parser().parse_known_args(arguments)
    given = vars(found)
    if unknown:
        hint = _hint(unknown[0].partition("=")[0], found.verb) if unknown[0].startswith("-") else ""
        raise InputError(f"{found.verb} does not take {' '.join(unknown)}.{hint} See: bertsmith {found.verb} --help")
    for field in fields(VERBS[found.verb]):
        # An unset variable of the shell gives this, and as a path it would be the working directory, or be left out.
        if field.name in options.PATH_OPTIONS and "" in options.listed(given.get(field.name)):
            name = options.spelled(field.name) if field.kw_only else _about(field).title
            raise InputError(f"{name} is empty. Give a path or a name.")
    return given


def _hint(unknown: str, verb: str) -> str:
    flags = {
        name: [options.spelled(each.name) for each in fields(kind) if each.kw_only] for name, kind in VERBS.items()
    }
    if others := [name for name in VERBS if unknown in flags[name]]:
        return f" It is an option of {', '.join(others)}."
    return "".join(f" Did you mean {match}?" for match in get_close_matches(unknown, flags[verb], n=1, cutoff=0.7))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def parser() -> argparse.ArgumentParser:
    top = _Parser("bertsmith", description=str(bertsmith.__doc__).splitlines()[0], allow_abbrev=False)
    top.add_argument("--version", action="version", version=f"bertsmith {bertsmith.__version__}")
    verbs = top.add_subparsers(dest="verb", required=True, metavar="VERB")
    for verb, kind in VERBS.items():
        # An abbreviation would break when a later flag starts alike.
        command = verbs.add_parser(verb, help=kind.__doc__, description=kind.__doc__, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="Print the result as JSON.")
        positional = [field for field in fields(kind) if not field.kw_only]
        needed = [field for field in fields(kind) if field.kw_only and field.default is MISSING]
        words = [_about(field).title for field in positional] + [f"--{f.name} {_about(f).title}" for f in needed]
        command.usage = f"%(prog)s {' '.join(words)} [options]"
        sections: dict[str | None, argparse._ActionsContainer] = {None: command}
        for field in fields(kind):
            title = next(vars(base).get("section") for base in kind.__mro__ if field.name in base.__annotations__)
            if title not in sections:
                sections[title] = command.add_argument_group(title)
            _add(sections[title], field)
    return top


def _about(field: Field[Any]) -> Any:
    return get_args(field.type)[1]


def _add(section: argparse._ActionsContainer, field: Field[Any]) -> None:
    """Values stay strings and flags that are not given stay absent: `resolve` converts them and fills in defaults."""
    kind, about = get_args(field.type)
    alternatives = (kind, *get_args(kind))
    several = any(get_origin(each) is Sequence for each in alternatives)
    if not field.kw_only:
        count = "+" if several else None if field.default is MISSING else "?"
        section.add_argument(field.name, nargs=count, metavar=about.title, help=about.description)
        return
    choices = [choice for each in alternatives if get_origin(each) is Literal for choice in get_args(each)]
    text = about.description + (f" One of: {', '.join(choices)}." if choices else "")
    if field.default not in (MISSING, None, ()) and kind is not bool:
        text += f" Default: {field.default}."
    how: dict[str, Any] = {"action": "store_true"} if kind is bool else {"metavar": about.title}
    if kind == bool | None:
        how = {"action": argparse.BooleanOptionalAction}
    if several:
        how["action"] = "append"
    section.add_argument(options.spelled(field.name), default=argparse.SUPPRESS, help=text, **how)
