"""The TF-IDF baseline: a linear model on word and character n-grams, which a compressed model has to beat."""

import timeit
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bertsmith.data.batching import take_within
from bertsmith.data.examples import Examples, Text
from bertsmith.finetuning.datasets import DataFiles, Datasets
from bertsmith.report.terminal import only_errors
from bertsmith.results import LinearBaseline
from bertsmith.tasks.base import Dataset, Task

MAX_TRAINING_CHARACTERS = 3_000_000  # a larger file is sampled
MAX_FEATURES = 50_000  # of words, and again of characters
MAX_SVMS = 200  # there is one for each class, so more classes get centroids
SVM_CHARACTERS = 100_000_000  # what all SVMs together may read
TOKEN = r"\w+|[^\w\s]"  # the default finds no word in emoji or single letters, and then raises
THRESHOLDS = sorted(np.linspace(-1, 1, 21), key=abs)  # of equal scores, the one nearest to 0 wins
BATCH_ROWS = 1000
TIMED_CHARACTERS = 60_000

Matrix = Any  # sparse or dense
LabelledTexts = tuple[Sequence[Text], Dataset]


@dataclass(frozen=True)
class _LinearModel:
    vectorizer: Any
    weights: Matrix  # [features, outputs]
    bias: np.ndarray  # [outputs]

    def logits(self, texts: Sequence[Text]) -> np.ndarray:
        features = _features(self.vectorizer.transform(_sides(texts)), len(texts))
        logits = features @ self.weights
        return (logits.toarray() if sparse.issparse(logits) else logits) + self.bias


def measure_baseline(files: DataFiles, datasets: Datasets) -> LinearBaseline | None:
    """Fit the baseline on the rows that the model trains on, and score it on the model's evaluation and test rows."""
    data, rows = files.data, np.unique(datasets.training.example_ids).tolist()
    labels = data.labels and [data.labels[row] for row in rows]
    training = replace(data, texts=[data.texts[row] for row in rows], labels=labels)
    test = (files.test.texts, datasets.test) if files.test and datasets.test else None
    return fit_baseline(datasets.task, training, (list(datasets.texts.values()), datasets.validation), test)


def fit_baseline(
    task: Task, training: Examples, validation: LabelledTexts, test: LabelledTexts | None
) -> LinearBaseline | None:
    """Train the baseline, and score it by the task's metric. Return None for several rows, or no labels or text."""
    if task.per_token or task.listwise or not training.labels or validation[1].targets is None:
        return None
    outputs = len(task.labels)
    svms = outputs if outputs <= MAX_SVMS else 1
    rows = _sample(training.texts, min(MAX_TRAINING_CHARACTERS, SVM_CHARACTERS // svms))
    texts = [training.texts[row] for row in rows]
    if not any(map(str.strip, _sides(texts))):
        return None
    with only_errors():  # encoding the file has already warned of labels that the model lacks
        targets = task.targets(training)[0][rows]
    model = _fit(task, texts, targets)

    def logits_by_batch(texts: Sequence[Text]) -> Iterator[np.ndarray]:
        return (model.logits(texts[start : start + BATCH_ROWS]) for start in range(0, len(texts), BATCH_ROWS))

    def decide(texts: Sequence[Text]) -> np.ndarray:
        return np.concatenate([task.decide(logits) for logits in logits_by_batch(texts)])

    def score(decisions: np.ndarray, data: Dataset) -> float:
        return float(task.score(task.tallies(decisions, data).sum(1)))

    if targets.ndim == 2:  # with several labels, the candidates have a threshold from these rows too
        logits = np.concatenate(list(logits_by_batch(validation[0])), dtype=np.float32)
        model.bias[:] -= max(THRESHOLDS, key=lambda threshold: score(task.decide(logits - threshold), validation[1]))
    timed = [validation[0][row] for row in _sample(validation[0], TIMED_CHARACTERS)]
    return LinearBaseline(
        score=score(decide(validation[0]), validation[1]),
        test_score=score(decide(test[0]), test[1]) if test and test[1].targets is not None else None,
        texts_per_second=len(timed) / min(timeit.repeat(lambda: decide(timed), number=1, repeat=3)),
        training_share=len(rows) / len(training.texts),
    )


def _sample(texts: Sequence[Text], characters: int) -> np.ndarray:
    """Choose random rows that have at most this many characters together, or else one."""
    rows = np.random.default_rng(0).permutation(len(texts))[:characters]
    lengths = np.array([sum(map(len, texts[row])) + 1 for row in rows.tolist()])
    return rows[take_within(np.arange(len(rows)), lengths, characters, min_rows=1)]


def _sides(texts: Sequence[Text]) -> list[str]:
    """List all first texts, and then the second texts of pairs."""
    return [text for side in zip(*texts, strict=True) for text in side]


def _features(vectors: Matrix, rows: int) -> Matrix:
    """Turn the vectors of `_sides` into one for each row. A pair's holds where its texts differ and overlap."""
    if vectors.shape[0] == rows:
        return vectors
    first, second = vectors[:rows], vectors[rows:]
    overlap = first.multiply(second)
    similarity = sparse.csr_matrix(overlap.sum(1).reshape(rows, 1))
    return sparse.hstack([abs(first - second) / 2, overlap, similarity], format="csr")


def _fit(task: Task, texts: Sequence[Text], targets: np.ndarray) -> _LinearModel:
    # scikit-learn takes a second to import, which a run that is refused or already finished should not wait for.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_union
    from sklearn.preprocessing import normalize

    vectorizer = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=TOKEN, sublinear_tf=True, max_features=MAX_FEATURES),
        TfidfVectorizer(ngram_range=(2, 5), analyzer="char_wb", sublinear_tf=True, max_features=MAX_FEATURES),
    )
    features = _features(vectorizer.fit_transform(_sides(texts)), len(texts)).tocsr()  # [rows, features]
    if not task.has_classes:
        ridge = Ridge(alpha=2, max_iter=200).fit(features, targets)
        return _LinearModel(vectorizer, ridge.coef_[:, None], np.array([ridge.intercept_]))

    outputs, targets = len(task.labels), targets.reshape(len(texts), -1)  # [rows, labels in a row]
    known = (targets >= 0) & (targets < outputs)
    members = sparse.csr_matrix((np.ones(known.sum()), (targets[known], known.nonzero()[0])), (outputs, len(texts)))
    if outputs > MAX_SVMS:  # the logits are cosines
        return _LinearModel(vectorizer, normalize(members @ features).T.tocsr() / np.sqrt(2), np.zeros(outputs))
    weights, bias = np.zeros((features.shape[1], outputs)), np.zeros(outputs)
    for index in range(outputs):
        weights[:, index], bias[index] = _fit_svm(features, members[[index]].toarray()[0] > 0)
    return _LinearModel(vectorizer, weights, bias)


def _fit_svm(features: Matrix, is_member: np.ndarray) -> tuple[np.ndarray | float, float]:
    """Return the weights and the bias that tell one class from the rest."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    if is_member.all() or not is_member.any():  # scikit-learn refuses these
        return 0.0, 10.0 if is_member.all() else -10.0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the limit is what bounds the time
        svm = LinearSVC(C=0.5, dual=True, tol=0.03, max_iter=50, random_state=0).fit(features, is_member)
    return svm.coef_[0], svm.intercept_[0]
