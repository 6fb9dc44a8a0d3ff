"""A step's examples as the model reads them, and everything that their labels are computed from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.pretraining.corpus.store import Store
from bertsmith.pretraining.objectives.edits import RANDOM_TOKEN, EditedText
from bertsmith.pretraining.vocab.vocabulary import Vocabulary

TOP_FREQUENCY = 10


@dataclass(frozen=True)
class PretrainingExamples:
    """The rows of a step. Labels are arrays over `tokens`, with NaN where there is none."""

    tokens: Tokens
    positions: np.ndarray  # where the tokens of `text` lie among them
    text: EditedText
    vocabulary: Vocabulary
    store: Store
    idf: np.ndarray  # of the training corpus, for held-out text too
    classes: np.ndarray | None  # [rows], of pairs

    def on_text(self, values: np.ndarray) -> np.ndarray:
        """Make labels from a value for each token of `text`. Unknown tokens get none."""
        labels, sources = np.full(len(self.tokens.ids), np.nan), self.text.sources
        unknown = np.isin(self.store.ids[sources], self.vocabulary.special) & (sources != RANDOM_TOKEN)
        labels[self.positions] = np.where(unknown, np.nan, values)
        return labels

    def on_rows(self, values: np.ndarray | None) -> np.ndarray:
        """Make labels from a value for each row, placed on its first token."""
        labels = np.full(len(self.tokens.ids), np.nan)
        labels[self.tokens.starts] = values
        return labels

    def on_sources(self, values: np.ndarray) -> np.ndarray:
        """Make labels from a value for each of `sources`."""
        labels = np.full(len(self.positions), np.nan)
        labels[self.text.sources != RANDOM_TOKEN] = values
        return self.on_text(labels)

    @cached_property
    def sources(self) -> np.ndarray:
        """The store offsets of the tokens that come from the corpus."""
        return self.text.sources[self.text.sources != RANDOM_TOKEN]

    def frequencies(self, *, idf: bool) -> np.ndarray:
        """Return the tf or tf-idf of each of `sources`, min-max scaled within its document."""
        store, ids, values = self.store, self.store.ids[self.sources], np.empty(len(self.sources))
        documents = (
            np.searchsorted(store.documents, np.searchsorted(store.sentences, self.sources, "right"), "left") - 1
        )
        starts = np.flatnonzero(np.diff(documents, prepend=-1))
        for start, end in zip(starts, np.append(starts, len(ids))[1:], strict=True):
            terms, counts = store.term_counts(documents[start])
            scores = counts * (self.idf[terms] if idf else 1.0)
            low, high = scores.min(), scores.max()
            values[start:end] = (scores[np.searchsorted(terms, ids[start:end])] - low) / (high - low or 1)
        return TOP_FREQUENCY * values


def add_special_tokens(text: EditedText, vocabulary: Vocabulary) -> tuple[Tokens, np.ndarray]:
    """Add the special tokens. Return the rows, and the positions of the text's tokens in them."""
    count, segments = text.lengths.shape
    separator_ids = np.array(vocabulary.separator_ids * (segments - 1), np.int64)
    lengths = text.row_lengths + 2 + len(separator_ids)
    starts, in_second = lengths.cumsum() - lengths, np.tile(np.arange(segments), count).repeat(text.lengths.ravel())
    positions = np.arange(len(text.ids)) + text.rows * (2 + len(separator_ids)) + 1 + in_second * len(separator_ids)
    ids, token_type_ids = np.empty(lengths.sum(), np.int64), np.zeros(lengths.sum(), np.int8)
    ids[starts], ids[positions], ids[starts + lengths - 1] = vocabulary.cls_id, text.ids, vocabulary.sep_id
    ids[(starts + 1 + text.lengths[:, 0])[:, None] + np.arange(len(separator_ids))] = separator_ids
    if segments > 1:
        token_type_ids[positions[in_second > 0]] = token_type_ids[starts + lengths - 1] = vocabulary.second_type_id
    return Tokens(ids, token_type_ids, lengths), positions
