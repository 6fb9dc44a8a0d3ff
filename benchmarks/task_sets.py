"""The sets of the `tasks` benchmark: the settings of each, and the peer's own reading of its files."""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.common import MINILM, data, read

# The texts and a class, a score or a list of labels; or the words and their tags.
Row = tuple[list[str], Any]

MSRA_LENGTH = 64
MSRA_HELD_OUT = 500


@dataclass(frozen=True)
class TaskSet:
    task: str
    files: Callable[[Path], tuple[Path, Path]]  # to train on and to score; it may write them into the given folder
    read: Callable[[Path], list[Row]]
    steps: int
    rate: float
    seeds: int
    options: dict[str, Any] = field(default_factory=dict)  # what bertsmith needs to read the same files
    model: str = MINILM
    batch_size: int = 16
    max_length: int = 256

    @property
    def metric(self) -> str:
        return {"classification": "accuracy", "regression": "pearson"}.get(self.task, "f1")


def _mrpc(file: Path) -> list[Row]:
    return [([row["#1 String"], row["#2 String"]], row["Quality"]) for row in read(str(file))]


def _stsb(file: Path) -> list[Row]:
    return [([row["sentence1"], row["sentence2"]], float(row["score"])) for row in read(str(file))]


def _trec(file: Path) -> list[Row]:
    lines = (line.split(" ", 1) for line in file.read_text("utf-8").splitlines())
    return [([question], label.split(":")[0]) for label, question in lines]


def _goemotions(file: Path) -> list[Row]:
    with file.open(encoding="utf-8", newline="") as lines:
        return [([text], labels.split(",")) for text, labels, _ in csv.reader(lines, delimiter="\t")]


def conll(file: Path) -> list[Row]:
    lines = (line.split() for line in file.read_text("utf-8").split("\n") if not line.startswith("-DOCSTART-"))
    sentences = [list(sentence) for filled, sentence in groupby(lines, bool) if filled]
    return [([line[0] for line in each], _bio([line[-1] for line in each])) for each in sentences]


def _bio(tags: list[str]) -> list[str]:
    """IOB1 opens an entity with B- only where it touches another of its type."""
    pairs = zip(["O", *tags], tags, strict=False)
    return [f"B{tag[1:]}" if tag != "O" and tag[2:] != before[2:] else tag for before, tag in pairs]


def _given(folder: str, training: str, scored: str) -> Callable[[Path], tuple[Path, Path]]:
    return lambda _: (data(folder).absolute() / training, data(folder).absolute() / scored)


def _split_msra(folder: Path) -> tuple[Path, Path]:
    """Only sentences that fit: of a longer one, bertsmith would make windows and the peer would lose the end."""
    rows = [row for row in conll(data("msra_ner/msra_test_bio")) if len(row[0]) + 2 <= MSRA_LENGTH]
    sentences = ["".join(f"{word}\t{tag}\n" for word, tag in zip(*row, strict=True)) for row in rows]
    distinct = list(dict.fromkeys(sentences))
    random.Random(0).shuffle(distinct)
    files = folder / "train.conll", folder / "dev.conll"
    for file, part in zip(files, (distinct[MSRA_HELD_OUT:], distinct[:MSRA_HELD_OUT]), strict=True):
        file.write_text("\n".join(part), "utf-8")
    return files


SETS = {
    "MRPC": TaskSet(
        "classification",
        _given("glue/MRPC", "train.tsv", "dev.tsv"),
        _mrpc,
        steps=100,
        rate=1e-4,
        seeds=2,
        options={"layout": "mrpc"},
    ),
    "STS-B": TaskSet(
        "regression",
        _given("glue/STS-B", "train.tsv", "dev.tsv"),
        _stsb,
        steps=70,
        rate=1e-4,
        seeds=2,
        options={"layout": "stsb"},
    ),
    "TREC": TaskSet(
        "classification",
        _given("trec", "train_5500.label", "TREC_10.label"),
        _trec,
        steps=150,
        rate=2e-4,
        seeds=2,
        options={"layout": "trec"},
    ),
    "GoEmotions": TaskSet(
        "multilabel",
        _given("goemotions", "train.tsv", "dev.tsv"),
        _goemotions,
        steps=300,
        rate=2e-4,
        seeds=1,
        options={"no_header": True, "text": 1, "label": 2},
    ),
    "CoNLL-2003": TaskSet(
        "tagging", _given("conll2003", "eng.train", "eng.testa"), conll, steps=250, rate=3e-4, seeds=1
    ),
    "MSRA": TaskSet(
        "tagging",
        _split_msra,
        conll,
        steps=60,
        rate=1e-4,
        seeds=2,
        model="google-bert/bert-base-chinese",
        batch_size=8,
        max_length=MSRA_LENGTH,
    ),
}
