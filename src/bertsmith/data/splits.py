"""Holding rows out of training, and finding the same rows again later."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.data.examples import Examples
from bertsmith.data.tokens import counting
from bertsmith.errors import InputError

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2000


@dataclass(frozen=True)
class HeldOut:
    """The rows of a training file that the model never saw. Row numbers and a hash give away no text."""

    texts_fingerprint: str
    rows: Sequence[int]


def fingerprint(rows: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()[:16]


def stratified_order(classes: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows in which every prefix has the classes in proportion."""
    rng = np.random.default_rng(seed)
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    by_class = np.lexsort((rng.random(len(classes)), classes))
    rank = counting(counts)
    # The rows of a class lie evenly over 0..1, from a random offset that lets rare classes take their turn.
    place = (rank + np.repeat(rng.random(len(counts)), counts)) / np.repeat(counts, counts)
    return by_class[np.argsort(place, kind="stable")]


def hold_out(examples: Examples, strata: Sequence[str], seed: int) -> list[int]:
    """A stratified tenth of the rows. Copies of a text stay together, and every stratum keeps a row to train on."""
    first_rows = {text: row for row, text in reversed(list(enumerate(examples.texts)))}
    distinct = np.array(sorted(first_rows.values()))
    order = distinct[stratified_order(np.array([strata[row] for row in distinct], object), seed)].tolist()
    shuffled = np.random.default_rng(seed).permutation(len(strata)).tolist()
    kept_for_training = set({strata[row]: first_rows[examples.texts[row]] for row in shuffled}.values())
    wanted = min(MOST_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(distinct))))
    chosen = set([row for row in order if row not in kept_for_training][:wanted])
    if not chosen:
        raise InputError(f"{examples.source} has too few different rows to hold any out. Add rows, or give --eval.")
    return [row for row, text in enumerate(examples.texts) if first_rows[text] in chosen]
