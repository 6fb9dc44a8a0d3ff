"""The data sets on which the defaults are measured, each written as a plain file to train on and one to test on."""

import csv
import gzip
import random
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import data, read

Rows = list[tuple[str, ...]]  # a text or two, then the label


def _headerless(name: str, delimiter: str) -> list[list[str]]:
    with (gzip.open if name.endswith(".gz") else open)(data(name), "rt", encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def _split(rows: Rows, training: int) -> tuple[Rows, Rows]:
    random.Random(0).shuffle(rows)
    return rows[:training], rows[training:]


def _both(rows: Callable[[str], Rows], training: str, test: str) -> Callable[[], tuple[Rows, Rows]]:
    return lambda: (rows(training), rows(test))


def _columns(*names: str) -> Callable[[str], Rows]:
    return lambda file: [tuple(row[name].strip() for name in names) for row in read(file)]


def _trec(file: str) -> Rows:
    lines = (line.split(" ", 1) for line in data(file).read_text("utf-8").splitlines())
    return [(question, label.split(":")[0]) for label, question in lines]


def _ag_news() -> tuple[Rows, Rows]:
    names, rows = data("ag_news_csv/classes.txt").read_text().split(), _headerless("ag_news_csv/test.csv", ",")
    texts = (f"{title} - {body}".replace("\\", " ") for _, title, body in rows)
    return _split([(text, names[int(row[0]) - 1]) for text, row in zip(texts, rows, strict=True)], 5000)


def _goemotions(file: str) -> Rows:
    names = data("goemotions/labels.txt").read_text().split()
    return [(text, "|".join(names[int(n)] for n in labels.split(","))) for text, labels, _ in _headerless(file, "\t")]


def _smsa(file: str) -> Rows:
    return [(text, label) for text, label in _headerless(file, "\t")]


SETS: dict[str, Callable[[], tuple[Rows, Rows]]] = {
    "Banking77": _both(_columns("text", "category"), "banking77/train.csv", "banking77/test.csv"),
    "TREC": _both(_trec, "trec/train_5500.label", "trec/TREC_10.label"),
    "AG News": _ag_news,
    "IMDB": lambda: _split(_columns("text", "label")("imdb/imdb_small.csv"), 2000),
    "SmSA": _both(_smsa, "smsa/train_preprocess.tsv.gz", "smsa/valid_preprocess.tsv.gz"),
    "GoEmotions": _both(_goemotions, "goemotions/train.tsv", "goemotions/dev.tsv"),
    "SST-2": _both(_columns("sentence", "label"), "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "MRPC": _both(_columns("#1 String", "#2 String", "Quality"), "glue/MRPC/train.tsv", "glue/MRPC/dev.tsv"),
    "STS-B": _both(_columns("sentence1", "sentence2", "score"), "glue/STS-B/train.tsv", "glue/STS-B/dev.tsv"),
}


def write_set(name: str, folder: Path) -> tuple[Path, Path]:
    """Write the set's two files into the folder, and return their paths."""
    if name == "CoNLL-2003":
        return data("conll2003/eng.train"), data("conll2003/eng.testb")
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "train.csv", folder / "test.csv"
    for path, rows in zip(paths, SETS[name](), strict=True):
        header = ("text", "label") if len(rows[0]) == 2 else ("sentence1", "sentence2", "label")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return paths
