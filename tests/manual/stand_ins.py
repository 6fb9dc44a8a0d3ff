"""Tiny files and models, made under whatever names a page gives them, and options that make its runs short."""

import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet

from bertsmith.data.schema.layouts import LAYOUTS
from bertsmith.flags import as_list
from tests import tiny
from tests.pretraining import corpora

TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
WORDS = [*corpora.TOPICS, *corpora.COUNT]
# These need a network, a GPU, other processes or much time. They are checked as written, and then left out.
LEFT_OUT = (
    "upload", "track", "workers", "device", "precision", "processor", "compile",
    "epochs", "minutes", "tokens", "compress_minutes", "max_length",
)  # fmt: skip
SHORT = {"steps": 2, "compress_steps": 2, "batch_size": 4, "rounds": 1}
RECIPE_STEPS = 12  # a recipe's rules may start late
ROWS = 36


def shortened(options, given):
    short = {name: value for name, value in SHORT.items() if hasattr(options, name)}
    if getattr(options, "recipe", None):
        short["compress_steps" if "compress_steps" in short else "steps"] = RECIPE_STEPS
    if getattr(options, "length", None):
        short["length"] = 16
    return {name: value for name, value in given.items() if name not in LEFT_OUT} | short


class StandIns:
    """`models` has folders by kind. Whatever an earlier command of the page has written is used as it is."""

    def __init__(self, models):
        self._models = models
        self._codes = False
        self.settings = ""  # the page's latest YAML, JSON or TOML, which is its recipe or config

    def for_options(self, options):
        def missing(*names):
            named = (each for name in names for each in as_list(getattr(options, name, None) or ()))
            return [_with_parent(each) for each in named if each != "-" and not Path(each).exists()]

        self._codes |= getattr(options, "codes", False)
        tuned = not options.__dataclass_fields__["model"].kw_only
        deep = getattr(options, "recipe", None)  # it may name layers of a base model
        for path in missing("model"):
            self.model(path, ("deep" if deep else "tuned") if tuned else "deep-encoder" if deep else "encoder")
        for path in missing("teacher", "student", "tokenizer", "against"):
            self.model(path, "deep")
        for path in missing("vocab"):
            tiny.write_table(path, [(word, index) for index, word in enumerate(WORDS)], ("word", "id"))
        for path in missing("vectors"):
            _write_vectors(path)
        for path in missing("data", "corpus", "eval", "test", "unlabelled"):
            self.data(path, options)

    def model(self, path, kind="tuned"):
        if not Path(path).exists():
            shutil.copytree(self._models[kind], path)

    def settings_file(self, path):
        if not Path(path).exists():
            _with_parent(path).write_text(self.settings, encoding="utf-8")

    def data(self, path, options=None):
        topics = [corpora.TOPICS[row % 3] for row in range(ROWS)]
        sentences = [[topic, corpora.COUNT[row % 5], corpora.COUNT[row % 6]] * 2 for row, topic in enumerate(topics)]
        texts = [" ".join(str(WORDS.index(word)) if self._codes else word for word in words) for words in sentences]
        if path.suffix in TABLES:
            _write_table(path, _columns(texts, topics, options))
        elif hasattr(options, "corpus"):
            if not path.suffix:
                path.mkdir()
            for number, document in enumerate(corpora.counting_documents(12)):
                with (path if path.suffix else path / f"{number}.txt").open("a") as file:
                    file.write("\n".join(document) + "\n\n")
        elif path.suffix == ".txt":
            path.write_text("\n".join(texts))
        else:  # CoNLL files go by all sorts of names
            tagged = (
                "".join(f"{word} {'B-THING' if word in topics else 'O'}\n" for word in each) for each in sentences
            )
            path.write_text("\n".join(tagged))


def _with_parent(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def _columns(texts, topics, options):
    named = LAYOUTS.get(getattr(options, "layout", None), options)
    labels = as_list(getattr(named, "label", None) or "label")
    columns = dict.fromkeys(as_list(getattr(named, "text", None) or "text"), texts)
    if len(labels) > 1:
        return columns | {name: [int(row % len(labels) == at) for row in range(ROWS)] for at, name in enumerate(labels)}
    amounts = getattr(named, "task", None) == "regression"
    return columns | {labels[0]: [len(topic) for topic in topics] if amounts else topics}


def _write_table(path, columns):
    rows, table = list(zip(*columns.values(), strict=True)), pyarrow.table(columns)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (list(columns), *rows):
            book.active.append(row)
        book.save(path)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text("\n".join(map(json.dumps, table.to_pylist())))
    else:
        tiny.write_table(path, rows, list(columns))


def _write_vectors(path):
    matrix = np.random.default_rng(0).normal(size=(len(WORDS), 8))
    if path.suffix == ".npy":
        np.save(path, matrix)
    else:
        path.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, matrix, strict=True)))
