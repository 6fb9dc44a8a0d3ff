"""`audit` on Banking77 with 5% of the labels flipped at random, beside what a user could write with scikit-learn."""

import csv
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from benchmarks.common import bertsmith, table
from benchmarks.default_sets import SETS

FLIPPED, READ = 0.05, (0.05, 0.075)  # shares of the rows
DRAWS = 3


def write_flipped(path: Path, draw: int) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Write the training file with some labels changed. Return its texts, its labels, and the changed rows."""
    texts, labels = zip(*SETS["Banking77"]()[0], strict=True)
    names, ids = np.unique(labels, return_inverse=True)
    rng = np.random.default_rng(draw)
    flipped = rng.choice(len(ids), round(FLIPPED * len(ids)), replace=False)
    ids[flipped] = (ids[flipped] + rng.integers(1, len(names), len(flipped))) % len(names)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, names[ids], strict=True)])
    return list(texts), ids, flipped


def read_ranking(path: Path) -> np.ndarray:
    with path.open(encoding="utf-8", newline="") as file:
        return np.array([int(row["row"]) - 1 for row in csv.DictReader(file)])


def rank_by_tfidf(texts: list[str], ids: np.ndarray) -> np.ndarray:
    """Rank the rows by the out-of-sample probability of their label, the lowest first."""
    features = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(LogisticRegression(C=10), features, ids, cv=folds, method="predict_proba")
    return probabilities[np.arange(len(ids)), ids].argsort()


def recalls(ranking: np.ndarray, flipped: np.ndarray) -> list[float]:
    return [float(np.isin(flipped, ranking[: round(share * len(ranking))]).mean()) for share in READ]


def run(scratch: Path) -> str:
    figures: dict[str, list[list[float]]] = {"`audit`": [], "TF-IDF and `cross_val_predict`": []}
    ours, peer = figures.values()
    for draw in range(DRAWS):
        texts, ids, flipped = write_flipped(data := scratch / f"train-{draw}.csv", draw)
        seconds = bertsmith("audit", data, "--out", out := scratch / f"ranked-{draw}.csv").seconds
        ours.append([*recalls(read_ranking(out), flipped), seconds])
        started = time.perf_counter()
        peer.append([*recalls(rank_by_tfidf(texts, ids), flipped), time.perf_counter() - started])
    tuning = bertsmith("finetune", data, "--out", scratch / "model").seconds

    def cells(draws: list[list[float]]) -> list[str]:
        *found, seconds = np.array(draws).T
        return [
            *(f"{each.mean():.1%} ({each.min():.1%} to {each.max():.1%})" for each in found),
            f"{seconds.mean():.0f} s",
        ]

    return table(
        ["", *(f"Found in the first {share:.1%}" for share in READ), "Time"],
        [
            *([name, *cells(draws)] for name, draws in figures.items()),
            ["`finetune`", *[""] * len(READ), f"{tuning:.0f} s"],
        ],
    )
