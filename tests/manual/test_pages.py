"""Follows each page of the manual from top to bottom, in a folder that has only the examples."""

import ast
import inspect
import io
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

import bertsmith
from bertsmith import cli
from bertsmith.api import verb
from tests.manual import pages
from tests.manual.stand_ins import TABLES, StandIns, shortened
from tests.pretraining import corpora

WITH_CODE = [
    page
    for page in pages.PAGES
    if any(block.language == "python" or any(pages.commands(block)) for block in pages.blocks(page))
]
MODEL_FILE = re.compile(r"(.+)/(model\.onnx|tokenizer\.json|config\.json|bertsmith\.json)")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    StandIns({}).data(data := folder / "data.csv")
    for name, layers in (("encoder", 3), ("deep-encoder", 12)):
        corpora.save_model(folder / name, num_hidden_layers=layers, num_attention_heads=2)
    for name, start in (("trained", "encoder"), ("deep", "deep-encoder")):
        bertsmith.finetune(data, model=folder / start, out=folder / name, steps=0, device="cpu")
    bertsmith.export(folder / "trained", out=folder / "tuned")
    return {name: folder / name for name in ("encoder", "deep-encoder", "tuned", "deep")}


class Reader:
    """Every verb gets its options from `resolve`, so commands and snippets alike meet their stand-ins there."""

    def __init__(self, models, monkeypatch):
        self._stand_ins, self._monkeypatch, self._as_written = StandIns(models), monkeypatch, verb.resolve
        self._names = {"bertsmith": bertsmith, "torch": torch}
        self._runs = {}  # by --out
        monkeypatch.setattr(verb, "resolve", self._resolve)

    def follow(self, block):
        if block.language in ("yaml", "json", "toml"):
            self._stand_ins.settings = block.text
        elif block.language == "python":
            self._snippet(block)
        for command in pages.commands(block):
            self._command(command, block)

    def _resolve(self, kind, given, defaults=None):
        for path in filter(None, map(given.get, ("config", "recipe"))):
            self._stand_ins.settings_file(path)
        options = self._as_written(kind, given, defaults)
        self._stand_ins.for_options(options)
        given = shortened(options, given)
        if (out := given.get("out")) and self._runs.setdefault(out, options) != options:
            given["overwrite"] = True  # a page may show several ways to fill one folder
        return self._as_written(kind, given, defaults)

    def _command(self, command, block):
        if {"--help", "--version"} & set(command.arguments):
            assert command.arguments[0] in (*cli.VERBS, "VERB", "--help", "--version")
            return
        given = vars(cli.parser().parse_args(command.arguments))
        if not block.runs or given.get("data") == "DATA":
            kind, _ = cli.VERBS[given.pop("verb")], given.pop("json")
            self._as_written(kind, given)
            return
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{command.piped or 'cat'}\n".encode())))
        assert cli.main(command.arguments) == 0, command
        assert "out" not in given or Path(given["out"]).exists()

    def _snippet(self, block):
        try:
            tree = ast.parse(block.text)
        except SyntaxError:
            ast.parse(f"def {block.text.strip()}: ...")  # a signature
            return
        calls = list(pages.public_calls(tree))
        for name, call in calls:
            keywords = {each.arg: each.value for each in call.keywords if each.arg}
            inspect.signature(getattr(bertsmith, name)).bind_partial(*call.args, **keywords)
        if block.runs and pages.is_whole(tree, self._names):
            self._provide(tree, calls)
            exec(block.text, self._names)

    def _provide(self, tree, calls):
        """What a snippet opens by itself, and not through a verb."""
        for name, call in calls:
            if name in ("load", "TextEncoder") and isinstance(first := call.args[0], ast.Constant):
                self._unless_written(first.value, calls, self._stand_ins.model)
        of_verbs = {node for name, call in calls if name in cli.VERBS for node in ast.walk(call)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in of_verbs:
                if found := MODEL_FILE.fullmatch(node.value):
                    self._unless_written(found[1], calls, self._stand_ins.model)
                elif node.value.endswith(TABLES) and "/" not in node.value:
                    self._unless_written(node.value, calls, self._stand_ins.data)

    @staticmethod
    def _unless_written(name, calls, make):
        outs = [getattr(each.value, "value", None) for _, call in calls for each in call.keywords if each.arg == "out"]
        if name not in outs and not Path(name).exists():
            make(Path(name))


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_commands_and_snippets_of_a_page_run(page, models, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pages.ROOT / "examples", "examples")
    caplog.set_level(logging.INFO, "bertsmith")  # which also undoes a level that a snippet sets
    reader = Reader(models, monkeypatch)
    for block in pages.blocks(page):
        reader.follow(block)


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("sh", "A=1 torchrun --nnodes 2 \\\n  -m bertsmith finetune a.csv --out a --epoch 1", bertsmith.InputError),
        ("sh", "cd . && bertsmith finetune a.csv --out a --workers 0  # left out, but checked", AssertionError),
        ("", "echo a | bertsmith predict a - --out a.txt > log", AssertionError),
        ("python", "bertsmith.finetune(undefined, output='a')", TypeError),
        ("python", "import bertsmith\nundefined", NameError),
        ("python", "bertsmith.load('a').classify('cat')", AttributeError),
    ],
)
def test_a_wrong_example_fails(language, text, error, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("page.md").write_text(f"Some words.\n\n```{language}\n{text}\n```\n")
    (block,) = pages.blocks(Path("page.md"))
    with pytest.raises(error):
        Reader(models, monkeypatch).follow(block)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = pages.BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
