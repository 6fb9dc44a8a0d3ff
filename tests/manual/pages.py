"""The code in README.md and docs/, as commands and Python snippets."""

import ast
import builtins
import re
import shlex
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELLS = ("", "sh", "bash", "shell", "console")


class Block(NamedTuple):
    language: str
    text: str
    runs: bool  # <!-- not run --> above a block has it only parsed


class Command(NamedTuple):
    arguments: list[str]  # after `bertsmith`
    piped: str | None  # what `echo` gives it


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [Block(language, textwrap.dedent(text), not marked) for marked, language, text in found]


def commands(block):
    """Also those in a pipe, after other commands, and under torchrun."""
    lines = block.text.replace("\\\n", " ").splitlines() if block.language in SHELLS else []
    for line in (line.removeprefix("$ ") for line in lines if re.search(r"(^|[\s/])bertsmith ", line)):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words, piped = [], None
        for word in [*lexer, ";"]:
            if word not in ("|", "&&", "||", ";", "&", ">", ">>", "<"):
                words += [word] if words or "=" not in word else []  # a variable that is set for the command
                continue
            at = words.index("-m") + 1 if "-m" in words[:-1] else 0
            if words and Path(words[at]).name == "bertsmith":
                yield Command(words[at + 1 :], piped)
            words, piped = [], " ".join(words[1:]) if word == "|" and words[:1] == ["echo"] else None


def is_whole(tree, known):
    """Whether a snippet can run here. With imports it is meant to, and a name that it lacks is then a fault."""
    nodes = list(ast.walk(tree))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    if imported:
        return all(find_spec(name.partition(".")[0]) for name in imported)
    defined = {*known, *dir(builtins)} | {node.arg for node in nodes if isinstance(node, ast.arg)}
    defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return defined >= {node.id for node in nodes if isinstance(node, ast.Name)}


def public_calls(tree):
    """Each call of bertsmith.NAME, with that name."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="bertsmith"), attr=name)):
                yield name, node
