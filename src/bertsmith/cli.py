"""The command: parse flags, print results, and turn errors into exit statuses. Nothing heavy is imported."""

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
from bertsmith.flags import SECTIONS, as_list, flag_name
from bertsmith.global_state import preserve_global_state
from bertsmith.report.terminal import log_to_terminal
from bertsmith.training.interrupts import handling

log = logging.getLogger("bertsmith")

VERBS: dict[str, type[options.Options]] = {
    "build": options.BuildOptions,
    "finetune": options.FinetuneOptions,
    "compress": options.CompressOptions,
    "pretrain": options.PretrainOptions,
    "check": options.CheckOptions,
    "audit": options.AuditOptions,
    "profile": options.ProfileOptions,
    "export": options.ExportOptions,
    "evaluate": options.EvaluateOptions,
    "predict": options.PredictOptions,
    "embed": options.EmbedOptions,
    "serve": options.ServeOptions,
}
WRONG_PATH = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)  # any look at a path can meet these


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        # As in the files that are written. Windows would give a pipe a code page that lacks most letters.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    with log_to_terminal(logging.INFO), handling([signal.SIGTERM], signal.default_int_handler):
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
    """Run a verb and print its result. Predictions are printed as they come, and a server's URL at its start."""
    if verb == "predict":
        from bertsmith.api.predict import stream
        from bertsmith.api.verb import resolve
        from bertsmith.inference.writers import json_lines, plain_lines

        resolved = resolve(options.PredictOptions, given)
        write = (json_lines if as_json else plain_lines)(sys.stdout)
        for predictions in stream(resolved):
            if as_json or not resolved.out:
                write(predictions)
                sys.stdout.flush()
        return
    if verb == "serve":
        from bertsmith.api.serve import start
        from bertsmith.api.verb import resolve

        with start(resolve(options.ServeOptions, given)) as (url, wait_for_signal):
            if as_json:
                print(json.dumps({"url": url}), flush=True)
            wait_for_signal()
        return
    function = getattr(bertsmith, verb)
    if verb == "embed":  # only a program can take the vectors without a file
        from bertsmith.api.verb import resolve

        if resolve(options.EmbedOptions, given).out is None:
            raise InputError("--out is required.")
    result = function(**given)
    under_torchrun = launched_processes() and given.get("workers") != "1"
    if under_torchrun and os.environ["RANK"] != "0" and issubclass(VERBS[verb], options.ProcessOptions):
        return  # process 0 speaks for all
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        from bertsmith.report.summary import print_summary

        print_summary(result)


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Return the flags that were given, as keywords."""
    namespace, unknown = parser().parse_known_args(arguments)
    given = vars(namespace)
    if unknown:
        hint = _hint(unknown[0].partition("=")[0], namespace.verb) if unknown[0].startswith("-") else ""
        raise InputError(
            f"{namespace.verb} does not take {' '.join(unknown)}.{hint} See: bertsmith {namespace.verb} --help"
        )
    for field in fields(VERBS[namespace.verb]):
        # An unset variable of the shell gives this, and as a path it would be the working directory, or be left out.
        if field.name in options.PATH_OPTIONS and "" in as_list(given.get(field.name)):
            name = flag_name(field.name) if field.kw_only else _flag_info(field).title
            raise InputError(f"{name} is empty. Give a path or a name.")
    return given


def _hint(unknown: str, verb: str) -> str:
    """Name the verbs that have an unknown flag, or else this verb's closest flag."""
    flags = {name: [flag_name(each.name) for each in fields(kind) if each.kw_only] for name, kind in VERBS.items()}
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
        command = verbs.add_parser(
            verb, help=kind.__doc__, description=kind.__doc__, usage=_usage(kind), allow_abbrev=False, add_help=False
        )
        _add_options(command, kind)
    return top


def _usage(kind: type[options.Options]) -> str:
    positional = [_flag_info(field).title for field in fields(kind) if not field.kw_only]
    required = [field for field in fields(kind) if field.kw_only and field.default is MISSING]
    flags = [f"{flag_name(field.name)} {_flag_info(field).title}" for field in required]
    return " ".join(["%(prog)s", *positional, *flags, "[options]"])


def _add_options(command: argparse.ArgumentParser, kind: type[options.Options]) -> None:
    """Add a verb's options: the common ones first, and each other one in the section of the class that declares it."""
    sections = {title: command.add_argument_group(title) for title in SECTIONS}  # argparse hides empty ones
    remaining = {field.name: field for field in fields(kind)}
    for name in kind.common:
        _add_option(sections["common options"], remaining.pop(name))
    for name, field in remaining.items():
        owner: Any = next(base for base in kind.__mro__ if name in base.__annotations__)
        _add_option(sections[owner.section] if field.kw_only else command, field)
    sections["general"].add_argument("--json", action="store_true", help="Print the result as JSON.")
    sections["general"].add_argument("-h", "--help", action="help", help="Show this help.")


def _flag_info(field: Field[Any]) -> Any:
    return get_args(field.type)[1]


def _add_option(section: argparse._ActionsContainer, field: Field[Any]) -> None:
    """Add an option. Values stay strings and absent flags stay absent, for `resolve` to convert and fill in."""
    kind, info = get_args(field.type)
    alternatives = (kind, *get_args(kind))
    several = any(get_origin(each) is Sequence for each in alternatives)
    if not field.kw_only:
        count = "+" if several else None if field.default is MISSING else "?"
        section.add_argument(field.name, nargs=count, metavar=info.title, help=info.description)
        return
    choices = [choice for each in alternatives if get_origin(each) is Literal for choice in get_args(each)]
    text = info.description + (f" One of: {', '.join(choices)}." if choices else "")
    if field.default not in (MISSING, None, ()) and kind is not bool:
        text += f" Default: {field.default}."
    settings: dict[str, Any] = {"action": "store_true"} if kind is bool else {"metavar": info.title}
    if kind == bool | None:
        settings = {"action": argparse.BooleanOptionalAction}
    if several:
        settings["action"] = "append"
    section.add_argument(flag_name(field.name), default=argparse.SUPPRESS, help=text, **settings)
