"""Cut excerpts from long documents for training to start from, around the words that go with each one's label.

One label for thousands of tokens does not say which sentence it is about. Given whole documents from the start, an
encoder learns their other sentences by heart before it finds that one. Counting words finds it at once.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bertsmith.data.documents import Windows
from bertsmith.data.tokens import Tokens
from bertsmith.tasks.base import Dataset, Task

SHORTEST = 32  # tokens of text, about a sentence
GROWING_SHARE = 0.6  # of the steps; the others read whole documents
CHANCE = 10.0  # a chi-square that few of a vocabulary's tokens reach by luck
KERNEL = np.bartlett(SHORTEST + 1)


@dataclass(frozen=True)
class Excerpts:
    documents: Dataset
    windows: Windows
    centres: np.ndarray  # [rows]: a place in each row's text

    @staticmethod
    def of(documents: Dataset, task: Task, windows: Windows | None) -> "Excerpts | None":
        """Find each row's most telling place. Return None where most rows fit a window, and need no excerpts."""
        tokens = documents.tokens
        if not windows or documents.targets is None or np.median(tokens.lengths) <= windows.size:
            return None
        texts = [row[windows.opening : len(row) - windows.closing] for row in np.split(tokens.ids, tokens.starts[1:])]
        classes = class_matrix(documents.truth, task)
        distinct = np.unique(documents.example_ids, return_index=True)[1]  # rows of rare classes have copies
        weights = chi_squares([texts[row] for row in distinct], classes[distinct], int(tokens.ids.max()) + 1)
        centres = [_peak(text, (classes[[row]] @ weights).toarray()[0]) for row, text in enumerate(texts)]
        return Excerpts(documents, windows, np.array(centres))

    def shortest(self) -> Dataset:
        """Return the documents with only a sentence or so of each."""
        return replace(self.documents, tokens=self._take(np.arange(len(self.centres)), SHORTEST, 0.5))

    def at(self, rows: np.ndarray, step: int, steps: int, seed: int) -> Tokens | None:
        """Return these rows' excerpts, which grow from step to step, or None once the documents are read whole."""
        if step >= GROWING_SHARE * steps:
            return None
        lengths = SHORTEST * (self.documents.tokens.lengths[rows] / SHORTEST) ** (step / (GROWING_SHARE * steps))
        return self._take(rows, lengths.astype(int), np.random.default_rng([seed, step]).uniform(0.25, 0.75, len(rows)))

    def _take(self, rows: np.ndarray, lengths: np.ndarray | int, share_before: np.ndarray | float) -> Tokens:
        tokens = self.documents.tokens
        whole = tokens.lengths[rows] - self.windows.special
        widths = np.minimum(lengths, whole)
        skipped = np.clip(self.centres[rows] - share_before * widths, 0, whole - widths).astype(int)
        return self.windows.cut_out(tokens, rows, skipped, widths)


def class_matrix(targets: np.ndarray, task: Task) -> sparse.csr_matrix:
    """Mark each row's classes [rows, classes]. A regressor's are the values above the mean, and the others."""
    ids = (targets if task.has_classes else targets > targets.mean()).astype(int).reshape(len(targets), -1)
    rows, slots = np.nonzero(ids >= 0)
    return sparse.csr_matrix((np.ones(len(rows)), (rows, ids[rows, slots])), (len(ids), ids.max(initial=0) + 1))


def chi_squares(texts: list[np.ndarray], classes: sparse.csr_matrix, vocab_size: int) -> sparse.csr_matrix:
    """Measure how far beyond chance each token occurs in the documents of each class [classes, vocabulary]."""
    present = [np.unique(text) for text in texts]
    ids, bounds = np.concatenate(present), np.cumsum([0, *map(len, present)])
    together = (classes.T @ sparse.csr_matrix((np.ones(len(ids)), ids, bounds), (len(texts), vocab_size))).tocoo()
    of_class = np.asarray(classes.mean(0))[0, together.row]
    of_token = np.bincount(ids)[together.col] / len(texts)
    # The ones keep a token of one or two documents from counting for much.
    excess = np.maximum(0, together.data - 1 - len(texts) * of_class * of_token)
    variance = len(texts) * of_class * (1 - of_class) * of_token * (1 - of_token) + 1
    together.data = np.maximum(0, excess**2 / variance - CHANCE)
    together.eliminate_zeros()
    return together.tocsr()


def _peak(text: np.ndarray, weights: np.ndarray) -> int:
    """Return the place around which the tokens weigh most. A token's repeats share its weight."""
    _, inverse, counts = np.unique(text, return_inverse=True, return_counts=True)
    around = np.convolve(np.append(weights[text] / counts[inverse], 0), KERNEL)  # a text may be empty
    return int(around.argmax()) - SHORTEST // 2
