"""The fast peers of a text classifier: TF-IDF, fastText and model2vec. Nothing here imports bertsmith.

Each chooses its settings on a tenth of the training rows, and never sees the test file before it is scored.
fastText and model2vec come with the `bench` extra.
"""

import random
import re
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import fasttext
import numpy as np
import torch
from model2vec import StaticModel
from model2vec.distill import distill
from model2vec.train import StaticModelForClassification
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from benchmarks.common import MINILM
from benchmarks.default_sets import Rows

Predict = Callable[[list[str]], Sequence[str]]

TURNS = 3
SVM_COSTS = (0.1, 0.3, 1)
FASTTEXT_GRID = (
    {"wordNgrams": 1, "lr": 0.5},
    {"wordNgrams": 2, "lr": 1.0},
    {"wordNgrams": 3, "lr": 1.0},
    {"wordNgrams": 2, "lr": 1.0, "minn": 3, "maxn": 5},
)
SUBWORD_CHARACTERS = 1_500_000  # on more text, subwords alone would take longer than all the rest
SIF_COEFFICIENTS = (1e-4, None)  # the default all but drops such words as "who" and "not"
MODEL2VEC_EPOCHS = 12
MODEL2VEC_ROWS = 150_000  # in all epochs
MODEL2VEC_SETTINGS = {"learning_rate": 3e-3, "early_stopping_patience": 3, "device": "cpu"}
PUNCTUATION = re.compile(r"([^\w\s])")


def measure_peers(training: Rows, test: Rows, cache: Path) -> dict[str, dict[str, float]]:
    """Return each peer's test accuracy and texts a second. `cache` keeps model2vec's tables for the next set."""
    rows = random.Random(0).sample(training, len(training))
    validation, training = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    trainers = {
        "TF-IDF, words": partial(train_tfidf, characters=False),
        "TF-IDF, words and characters": partial(train_tfidf, characters=True),
        "fastText": train_fasttext,
        "model2vec": partial(train_model2vec, cache=cache),
    }
    figures, (texts, _) = {}, _columns(test)
    for name, train in trainers.items():
        predict = train(training, validation)
        seconds = statistics.median(timeit.repeat(partial(predict, texts), number=1, repeat=TURNS))
        figures[name] = {"score": _accuracy(predict, test), "texts_per_second": len(texts) / seconds}
    return figures


def train_tfidf(training: Rows, validation: Rows, *, characters: bool) -> Predict:
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    if characters:
        vectorizer = make_union(vectorizer, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))
    (texts, labels), count = _columns(training + validation), len(training)
    features = vectorizer.fit_transform(texts)

    def validation_score(svm: LinearSVC) -> float:
        return svm.fit(features[:count], labels[:count]).score(features[count:], labels[count:])

    best = max((LinearSVC(C=cost, dual=True, tol=0.03, random_state=0) for cost in SVM_COSTS), key=validation_score)
    best.fit(features, labels)
    best.coef_ = np.asfortranarray(best.coef_)  # or each prediction would copy the weights to transpose them
    return make_pipeline(vectorizer, best).predict


def train_fasttext(training: Rows, validation: Rows) -> Predict:
    def tokenize(text: str) -> str:
        return PUNCTUATION.sub(r" \1 ", text.lower()).replace("\n", " ")

    def train(rows: Rows, settings: dict[str, float]) -> Predict:
        names = {f"__label__{index}": label for index, label in enumerate(sorted({label for _, label in rows}))}
        marks = {label: mark for mark, label in names.items()}
        with TemporaryDirectory() as scratch:
            path = Path(scratch, "rows.txt")
            path.write_text("".join(f"{marks[label]} {tokenize(text)}\n" for text, label in rows), "utf-8")
            # Each thread initializes a tenth of the table, so fewer would leave the rest of it as it was found.
            model = fasttext.train_supervised(
                str(path), dim=50, epoch=30, bucket=500_000, thread=10, verbose=0, **settings
            )
        return lambda texts: [names[best] for (best,) in model.predict(list(map(tokenize, texts)))[0]]

    is_short = sum(len(text) for text, _ in training) <= SUBWORD_CHARACTERS
    grid = [settings for settings in FASTTEXT_GRID if is_short or "maxn" not in settings]
    return train(training + validation, max(grid, key=lambda each: _accuracy(train(training, each), validation)))


def train_model2vec(training: Rows, validation: Rows, *, cache: Path) -> Predict:
    """Train its own classifier, which tunes the table too. The validation rows choose when to stop."""

    def train(sif_coefficient: float | None) -> Predict:
        if not (table := cache / f"model2vec-{sif_coefficient}").exists():
            distill(MINILM, device="cpu", sif_coefficient=sif_coefficient).save_pretrained(table)
        classifier = StaticModelForClassification.from_static_model(model=StaticModel.from_pretrained(table))
        texts, labels = _columns(validation)
        epochs = max(2, min(MODEL2VEC_EPOCHS, MODEL2VEC_ROWS // len(training)))
        classifier.fit(*_columns(training), X_val=texts, y_val=labels, max_epochs=epochs, **MODEL2VEC_SETTINGS)
        return classifier.to_pipeline().predict

    torch.set_flush_denormal(True)  # Adam's moments of rare tokens decay to denormals, which slow each step
    try:
        return max(map(train, SIF_COEFFICIENTS), key=lambda each: _accuracy(each, validation))
    finally:
        torch.set_flush_denormal(False)


def _columns(rows: Rows) -> tuple[list[str], list[str]]:
    return [text for text, _ in rows], [label for _, label in rows]


def _accuracy(predict: Predict, rows: Rows) -> float:
    texts, labels = _columns(rows)
    return float(np.mean(np.asarray(predict(texts)) == np.asarray(labels)))
