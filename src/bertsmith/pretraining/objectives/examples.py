"""A step's rows as the model reads them, and all that their labels are made from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.pretraining.corpus.store import Store
from bertsmith.pretraining.objectives.edits import FOREIGN, Text
from bertsmith.pretraining.vocab.vocabulary import Vocabulary

TOP_FREQUENCY = 10


@dataclass(frozen=True)
class Examples:
    tokens: Tokens
    places: np.ndarray  # where the tokens of `text` lie among them
    text: Text
    pieces: Vocabulary
    store: Store
    idf: np.ndarray  # of the training corpus, for held-out text too
    classes: np.ndarray | None  # [rows], of pairs

    def on_text(self, values: np.ndarray) -> np.ndarray:
        """Labels stand on tokens, with NaN where there is none. These are for `text`; unknown tokens get none."""
        labels, inputs = np.full(len(self.tokens.ids), np.nan), self.text.inputs
        unknown = np.isin(self.store.ids[inputs], self.pieces.special) & (inputs != FOREIGN)
        labels[self.places] = np.where(unknown, np.nan, values)
        return labels

    def on_rows(self, values: np.ndarray | None) -> np.ndarray:
        """A row's label stands on its first token."""
        labels = np.full(len(self.tokens.ids), np.nan)
        labels[self.tokens.starts] = values
        return labels

    def on_sources(self, values: np.ndarray) -> np.ndarray:
        """For `inputs`."""
        labels = np.full(len(self.places), np.nan)
        labels[self.text.inputs != FOREIGN] = values
        return self.on_text(labels)

    @cached_property
    def inputs(self) -> np.ndarray:
        """Where the tokens that come from the corpus lie in it."""
        return self.text.inputs[self.text.inputs != FOREIGN]

    def frequencies(self, *, idf: bool) -> np.ndarray:
        """For `inputs`: each piece's count in its document, on a scale from that document's least to its most."""
        store, ids, values = self.store, self.store.ids[self.inputs], np.empty(len(self.inputs))
        documents = np.searchsorted(store.documents, np.searchsorted(store.sentences, self.inputs, "right"), "left") - 1
        starts = np.flatnonzero(np.diff(documents, prepend=-1))
        for start, end in zip(starts, np.append(starts, len(ids))[1:], strict=True):
            terms, counts = store.term_counts(documents[start])
            scores = counts * (self.idf[terms] if idf else 1.0)
            low, high = scores.min(), scores.max()
            values[start:end] = (scores[np.searchsorted(terms, ids[start:end])] - low) / (high - low or 1)
        return TOP_FREQUENCY * values


def wrapped(text: Text, pieces: Vocabulary) -> tuple[Tokens, np.ndarray]:
    """With the special tokens; and where the text's own then lie."""
    count, segments = text.lengths.shape
    between = np.array(pieces.between * (segments - 1), np.int64)
    lengths = text.row_lengths + 2 + len(between)
    starts, in_second = lengths.cumsum() - lengths, np.tile(np.arange(segments), count).repeat(text.lengths.ravel())
    places = np.arange(len(text.ids)) + text.rows * (2 + len(between)) + 1 + in_second * len(between)
    ids, segment_ids = np.empty(lengths.sum(), np.int64), np.zeros(lengths.sum(), np.int8)
    ids[starts], ids[places], ids[starts + lengths - 1] = pieces.first, text.ids, pieces.last
    ids[(starts + 1 + text.lengths[:, 0])[:, None] + np.arange(len(between))] = between
    if segments > 1:
        segment_ids[places[in_second > 0]] = segment_ids[starts + lengths - 1] = pieces.second_segment
    return Tokens(ids, segment_ids, lengths), places
