"""Few labels and none: our defaults beside a logistic regression and SetFit on the same encoder, over three draws.

SetFit is not a dependency: `pip install setfit`.
"""

import csv
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import bertsmith
from benchmarks.common import MINILM, read, table
from benchmarks.default_sets import SETS, Rows
from benchmarks.kept import Figures, kept, runs_folder

DRAWS = 3
HINT3 = ("curekart", "powerplay11", "sofmattress")
CASES = (("Banking77", 8), *((name, 5) for name in HINT3), *product(("TREC", "AG News"), (8, 32)))
SETFIT = {"batch_size": 16, "num_epochs": 1, "num_iterations": 20, "body_learning_rate": 2e-5}  # as in its paper


@dataclass(frozen=True)
class Draw:
    labelled: Rows
    others: list[str]  # the texts of the other training rows
    test: Rows
    seed: int
    folder: Path

    def write(self, name: str, rows: Sequence[Sequence[str]]) -> Path:
        with (self.folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label")[: len(rows[0])], *rows])
        return self.folder / name

    def accuracy(self, predicted: Sequence[str]) -> float:
        return statistics.mean(bool(one == label) for one, (_, label) in zip(predicted, self.test, strict=True))


def draw(name: str, per_class: int, seed: int, folder: Path) -> Draw:
    if name in HINT3:
        training, test = (
            [(row["sentence"], row["label"]) for row in read(f"hint3/{name}_{part}.csv")] for part in ("train", "test")
        )
        test = [row for row in test if row[1] != "NO_NODES_DETECTED"]
    else:
        training, test = SETS[name]()
    random.Random(seed).shuffle(training)
    by_class: dict[str, Rows] = {}
    for row in training:
        by_class.setdefault(row[1], []).append(row)
    labelled = [row for rows in by_class.values() for row in rows[:per_class]]
    others = [row[0] for rows in by_class.values() for row in rows[per_class:]]
    return Draw(labelled, others, [row for row in test if row[0].strip()], seed, folder)


def regression(rows: Draw) -> Figures:
    """Fit scikit-learn's, with C = 100, to unit-length mean embeddings."""
    from sklearn.linear_model import LogisticRegression

    def embed(part: Rows) -> np.ndarray:
        return np.asarray(bertsmith.embed(MINILM, [text for text, _ in part]).vectors)

    started = time.perf_counter()
    model = LogisticRegression(C=100, max_iter=1000).fit(embed(rows.labelled), [label for _, label in rows.labelled])
    return {"seconds": time.perf_counter() - started, "accuracy": rows.accuracy(model.predict(embed(rows.test)))}


def fit_setfit(texts: Sequence[str], labels: Sequence[str], seed: int) -> Callable[[Sequence[str]], np.ndarray]:
    """Train SetFit. Return a function from texts to the probabilities of the sorted classes."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    names, model = sorted(set(labels)), SetFitModel.from_pretrained(MINILM)
    data = Dataset.from_dict({"text": list(texts), "label": [names.index(label) for label in labels]})
    with TemporaryDirectory() as out:
        arguments = TrainingArguments(output_dir=out, seed=seed, save_strategy="no", report_to="none", **SETFIT)
        Trainer(model=model, args=arguments, train_dataset=data).train()
    return lambda new: np.asarray(model.predict_proba(list(new), as_numpy=True))


def setfit(rows: Draw) -> Figures:
    started, (texts, labels) = time.perf_counter(), zip(*rows.labelled, strict=True)
    probabilities = fit_setfit(texts, labels, rows.seed)
    seconds, names = time.perf_counter() - started, sorted(set(labels))
    predicted = probabilities([text for text, _ in rows.test]).argmax(1)
    return {"seconds": seconds, "accuracy": rows.accuracy([names[index] for index in predicted])}


def _measure(rows: Draw, verb: Callable[..., object], data: Path, **options: Path) -> Figures:
    started, out = time.perf_counter(), rows.folder / "model"
    verb(data, out=out, model=MINILM, seed=rows.seed, **options)
    seconds, answers = time.perf_counter() - started, bertsmith.load(out).predict([text for text, _ in rows.test])
    return {"seconds": seconds, "accuracy": rows.accuracy([each.label for each in answers])}


def _unlabelled(rows: Draw, more: Sequence[str] = ()) -> Path:
    """Write the other training texts. No run is given the test file, so its texts are left out here."""
    tested = {text for text, _ in rows.test}
    return rows.write("texts.csv", [(text,) for text in (*more, *rows.others) if text not in tested])


def ours(rows: Draw) -> Figures:
    return _measure(rows, bertsmith.finetune, rows.write("few.csv", rows.labelled))


def unlabelled(rows: Draw) -> Figures:
    return _measure(rows, bertsmith.finetune, rows.write("few.csv", rows.labelled), unlabelled=_unlabelled(rows))


def built(rows: Draw) -> Figures:
    """Measure what `build` ships, and its speed beside transformers on the encoder that it started from."""
    from benchmarks.fast import measure_speed

    figures = _measure(rows, bertsmith.build, rows.write("few.csv", rows.labelled), unlabelled=_unlabelled(rows))
    return figures | measure_speed(MINILM, rows.folder / "model", [[text] for text, _ in rows.test], tagging=False)


def names(rows: Draw) -> Figures:
    (classes := rows.folder / "classes.txt").write_text("\n".join(sorted({label for _, label in rows.labelled})))
    return _measure(rows, bertsmith.finetune, _unlabelled(rows, [text for text, _ in rows.labelled]), classes=classes)


PARTS = {
    regression: "Logistic regression",
    setfit: "SetFit",
    ours: "`finetune`",
    unlabelled: "With `--unlabelled`",
    built: "What `build` then ships",
    names: "Names only",
}
ON_EVERY_SET = (regression, setfit, ours)  # the others are measured on Banking77


def run(scratch: Path) -> str:
    def measure(part: Callable[[Draw], Figures], name: str, per_class: int, seed: int) -> Figures:
        with TemporaryDirectory(dir=scratch) as folder:
            return part(draw(name, per_class, seed, Path(folder)))

    lines = []
    for name, per_class in CASES:
        case, cells = runs_folder(scratch) / "few-labels" / f"{name}{per_class}".replace(" ", ""), []
        for part in PARTS:
            draws = (
                kept(case / f"{part.__name__}-{seed}.json", partial(measure, part, name, per_class, seed))
                for seed in range(DRAWS)
                if part in ON_EVERY_SET or name == "Banking77"
            )
            cells.append(_cell(list(filter(None, draws))))
        if any(cells):
            lines.append([f"{name}, {per_class} a class", *cells])
    if not lines:
        return ""
    columns = zip(["Test accuracy, and time to train", *PARTS.values()], *lines, strict=True)
    headings, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    settings = ", ".join(f"`{name}={value}`" for name, value in SETFIT.items())
    return table(headings, rows) + f"\n\nSetFit has {settings}." * (PARTS[setfit] in headings)


def _cell(draws: list[Figures]) -> str:
    if not draws:
        return ""
    mean = {name: statistics.mean(each[name] for each in draws) for name in draws[0]}
    speed = f", at {mean['speedup']:.0f}x" if "speedup" in mean else ""
    fewer = f" ({len(draws)} of {DRAWS} draws)" if len(draws) < DRAWS else ""
    return f"{100 * mean['accuracy']:.1f} in {mean['seconds']:,.0f} s{speed}{fewer}"
