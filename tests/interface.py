"""The public interface, as words. To pin an addition: python -m tests.interface"""

import argparse
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

import bertsmith
from bertsmith import cli

PIN = Path(__file__).with_suffix(".yaml")
HEADING = """\
# What users may rely on. `python -m tests.interface` adds what is new; nothing that was released may go.
# 1:name is the first positional argument, ! marks a required one, and = a choice.
"""


def pinned():
    return {name: set(words.split()) for name, words in yaml.safe_load(PIN.read_text()).items()}


def current():
    found = {"bertsmith": set(bertsmith.__all__)}
    for name in bertsmith.__all__:
        thing = getattr(bertsmith, name)
        if inspect.isfunction(thing):
            found[name] = _parameters(thing)
            thing = inspect.signature(thing).return_annotation
        found |= _classes(thing)
    (verbs,) = (action for action in cli.parser()._actions if isinstance(action, argparse._SubParsersAction))
    for verb, command in verbs.choices.items():
        positional = [action.dest for action in command._actions if not action.option_strings]
        found[f"bertsmith {verb}"] = {
            *(f"{at}:{name}" for at, name in enumerate(positional, 1)),
            *(flag for action in command._actions for flag in action.option_strings),
        }
        for field in fields(cli.VERBS[verb]):
            found.setdefault("choices", set()).update(f"{field.name}={each}" for each in _choices(field.type))
    return found


def _parameters(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return {
        f"{at}:" * (each.kind != each.KEYWORD_ONLY) + each.name + "!" * (each.default is each.empty)
        for at, each in enumerate(parameters, 1)
    }


def _classes(kind):
    """Also those that only a result's field leads to."""
    found = {name: words for part in get_args(kind) for name, words in _classes(part).items()}
    if not inspect.isclass(kind) or not kind.__module__.startswith("bertsmith.") or issubclass(kind, Exception):
        return found
    if is_dataclass(kind):
        found[kind.__name__] = {field.name for field in fields(kind)}
        return found | {name: words for field in fields(kind) for name, words in _classes(field.type).items()}
    members = {name: member for name, member in vars(kind).items() if not name.startswith("_")}
    found[kind.__name__] = set(members)
    found |= {name: words for base in kind.__bases__ for name, words in _classes(base).items()}
    if kind.__name__ in bertsmith.__all__:
        members["__init__"] = kind.__init__
    methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
    return found | {f"{kind.__name__}.{name}": _parameters(method) for name, method in methods.items()}


def _choices(kind):
    return (
        get_args(kind) if get_origin(kind) is Literal else [each for part in get_args(kind) for each in _choices(part)]
    )


if __name__ == "__main__":
    old, new = pinned() if PIN.exists() else {}, current()
    both = {name: " ".join(sorted(old.get(name, set()) | new.get(name, set()))) for name in old | new}
    PIN.write_text(HEADING + yaml.safe_dump(both, width=100))
