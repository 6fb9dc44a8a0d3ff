"""The views of a file that `audit` learns from: a frozen encoder's states, TF-IDF, and a long document's keywords."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from bertsmith.data.examples import Text
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import ALONE
from bertsmith.finetuning.excerpts import chi_squares, class_matrix
from bertsmith.finetuning.probe import frozen_states
from bertsmith.model.classifier import Classifier
from bertsmith.tasks.base import Dataset, Task

MAX_WEIGHTS = 2_000_000  # of the regression on TF-IDF, whose optimizer keeps 20 copies of them
OVERLAP_STEPS = 10


@torch.no_grad()
def encoder_features(network: Classifier, sides: Sequence[Dataset], dtype: torch.dtype) -> np.ndarray:
    """Return a vector for each answer [answers, features]. A pair's has both texts', and how they differ."""
    blocks = [_unit_states(network, side.tokens, dtype) for side in sides]
    if len(blocks) == 2:
        first, second = blocks
        blocks += [np.abs(first - second), np.sum(first * second, 1, keepdims=True)]
    for block in blocks:  # one penalty must suit every block, and every encoder
        block -= block.mean(0)
        block /= max(float(np.linalg.norm(block)) / len(block) ** 0.5, 1e-6)
    return np.hstack(blocks) / np.float32(len(blocks) ** 0.5)


def _unit_states(network: Classifier, tokens: Tokens, dtype: torch.dtype) -> np.ndarray:
    split = network.split(tokens)
    states = frozen_states(network, split.windows, ALONE, dtype).cpu().numpy()
    if len(split.windows) > len(tokens):  # a document is the mean of its windows
        states = np.add.reduceat(states, np.cumsum(split.counts) - split.counts)
    return states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-12)


def tfidf_features(texts: Sequence[Text], sides: Sequence[Dataset], outputs: int) -> sparse.csr_matrix:
    """Return the TF-IDF of each answer's terms [answers, terms]."""
    if sides[0].tokens.word_starts is not None:
        terms = (each for words in texts for each in _word_terms(words))
    else:
        terms = (_text_terms(each) for each in _token_rows(sides))
    # The empty term keeps the vocabulary from being empty, which scikit-learn refuses.
    vectorizer = TfidfVectorizer(
        analyzer=lambda each: ["", *each], binary=True, min_df=2, max_features=MAX_WEIGHTS // outputs, dtype=np.float32
    )
    return vectorizer.fit_transform(terms)


def _token_rows(sides: Sequence[Dataset]) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the token ids of each example's text, or of its two."""
    return zip(*(np.split(side.tokens.ids, side.tokens.starts[1:]) for side in sides), strict=True)


def _text_terms(sides: Sequence[np.ndarray]) -> list[str]:
    """List the tokens and their bigrams, which need no spaces between words. A pair's say what its texts share."""
    rows = [side.tolist() for side in sides]
    terms = [f"{side} {token}" for side, row in enumerate(rows) for token in row]
    terms += [f"{side} {token} {following}" for side, row in enumerate(rows) for token, following in pairwise(row)]
    if len(rows) == 2:
        first, second = map(set, rows)
        terms += [f"only {token}" for token in first ^ second]
        shared = OVERLAP_STEPS * len(first & second) // max(len(first | second), 1)
        terms += [f"overlap {step} {shared > step}" for step in range(OVERLAP_STEPS)]
    return terms


def _word_terms(words: Sequence[str]) -> Iterator[list[str]]:
    """List each word's spelling, and its neighbours'. An uncased encoder does not see the capital of a name."""
    lower = ["", *(word.lower() for word in words), ""]
    shapes = ["", *map(_shape, words), ""]
    for at in range(1, len(words) + 1):
        around = [
            f"{name} {step} {each[at + step]}"
            for name, each in (("word", lower), ("shape", shapes))
            for step in (-1, 0, 1)
        ]
        yield [*around, f"suffix {lower[at][-3:]}", f"shapes {shapes[at - 1 : at + 2]}"]


def _shape(word: str) -> str:
    """Return Xx for London, and d.d for 3.14."""
    kinds = ("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def keyword_features(task: Task, sides: Sequence[Dataset], fitted: np.ndarray) -> sparse.csr_matrix:
    """Mark the tokens that go with some label among the `fitted` documents [documents, keywords].

    Where one sentence decides the label, the others drown it in a mean of states, and in TF-IDF too.
    """
    texts = [np.unique(np.concatenate(each)) for each in _token_rows(sides)]
    size = max(int(side.tokens.ids.max()) for side in sides) + 1
    chosen = [texts[row] for row in np.flatnonzero(fitted)]
    keywords = np.unique(chi_squares(chosen, class_matrix(sides[0].truth[fitted], task), size).indices)
    ids, bounds = np.concatenate(texts), np.cumsum([0, *map(len, texts)])
    return sparse.csr_matrix((np.ones(len(ids), np.float32), ids, bounds), (len(texts), size))[:, keywords]


def join_sides(sides: Sequence[Dataset]) -> Dataset:
    """Return the rows of a pair's two texts in turn, or the one side of single texts."""
    if len(sides) == 1:
        return sides[0]
    first, second = sides
    order = np.arange(2 * len(first.tokens)).reshape(2, -1).T.ravel()
    tokens = first.tokens.followed_by(second.tokens).take(order)
    return replace(first, tokens=tokens, example_ids=first.example_ids.repeat(2), targets=None)
