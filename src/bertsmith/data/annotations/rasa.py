"""Read Rasa's nlu.yml: each intent's examples, with the entities that are marked in them."""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml

from bertsmith.data.formats.files import Line
from bertsmith.data.formats.json.records import Record, tabulate
from bertsmith.data.formats.table import Request, SourceLines, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

# [Rome](city), [Rome](city:roma), [Rome]{"entity": "city"}, or a list of such objects
ENTITY = re.compile(r"\[([^\[\]]+)\](?:\(([^:()]+)(?::[^()]+)?\)|(\{[^{}]+\}|\[\s*\{[^\[\]]+\]))")
REMEDY = "Give Rasa's training data, in which nlu lists intents with their examples."


def read_rasa(lines: Iterator[Line], request: Request) -> Table:
    source = request.source
    records: list[Record] = []
    seen: set[int] = set()
    for item in _items(_members(_compose(lines, source)).get("nlu")):
        members = _members(item)  # synonyms, regular expressions and lookup tables have no intent
        intent, examples = members.get("intent"), members.get("examples")
        if not isinstance(intent, yaml.ScalarNode) or examples is None:
            continue
        for node in [examples] if isinstance(examples, yaml.ScalarNode) else _items(examples):
            text = _members(node).get("text", node)
            if id(text) in seen or not isinstance(text, yaml.ScalarNode):  # aliases could multiply a small file
                raise InputError(f"{source}, line {node.start_mark.line + 1}: expected new examples. {REMEDY}")
            seen.add(id(text))
            for line, example in _examples(text, source, listed=node is examples):
                number = max(line, records[-1][0] + 1 if records else 0)  # each row needs its own
                records.append((number, _parse(example, f"{source}, line {line}") | {"intent": intent.value}))
    if not records:
        raise InputError(f"{source} has no examples of intents. {REMEDY}")
    return tabulate(iter(records), request, reread=lambda: iter(records))


def _compose(lines: Iterator[Line], source: str) -> Any:
    """Parse YAML into nodes, which know their lines and keep an intent such as `no` a string."""
    try:
        return yaml.compose("".join(line for _, line in lines), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{source}, line {line}: invalid YAML ({error.problem}). {REMEDY}") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{source} is invalid YAML ({' '.join(str(error).split())[:100]}). {REMEDY}") from None


def _members(node: Any) -> dict[str, Any]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}


def _items(node: Any) -> list[Any]:
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _examples(node: yaml.ScalarNode, source: str, *, listed: bool) -> list[Line]:
    """Return the one example of a string, or with `listed` one for each of its lines that starts with a dash."""
    first = node.start_mark.line + 1 + (node.style == "|")
    if not listed:
        return [(first, node.value.strip())]
    lines = [(number, line.strip()) for number, line in enumerate(node.value.split("\n"), first) if line.strip()]
    if node.style == ">":
        raise InputError(f"{source}, line {first}: > joins the examples into one line. Write | in its place.")
    if others := [number for number, line in lines if not line.startswith(("-", "#"))]:
        where = SourceLines("line", others).of(*range(len(others)))
        log.warning(f"{source}: left out examples that do not start with a dash, as Rasa does ({where}).")
    return [(number, line[1:].strip()) for number, line in lines if line.startswith("-")]


def _parse(example: str, where: str) -> dict[str, Any]:
    """Remove the markup from an example, and return its text and its entities."""
    entities, removed = [], 0
    for match in ENTITY.finditer(example):
        start = match.start() - removed
        entities += [[start, start + len(match[1]), kind] for kind in _entity_types(match, where)]
        removed += len(match[0]) - len(match[1])
    return {"text": ENTITY.sub(r"\1", example), "entities": entities}


def _entity_types(match: re.Match[str], where: str) -> list[str]:
    if match[2]:
        return [match[2]]
    try:
        marked = json.loads(match[3])
        return [str(each["entity"]) for each in (marked if isinstance(marked, list) else [marked])]
    except (ValueError, LookupError, TypeError):
        raise InputError(f'{where}: an entity is marked wrongly. Write it as in [Rome]{{"entity": "city"}}.') from None
