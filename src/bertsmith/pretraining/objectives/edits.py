"""Masks, corrupts and permutes a step's text. Each token remembers its source, so labels can be computed last."""

from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from bertsmith.data.tokens import concat_aranges
from bertsmith.pretraining.corpus.passages import Spans
from bertsmith.pretraining.corpus.store import WORD_START, Store
from bertsmith.pretraining.vocab.vocabulary import Vocabulary

RANDOM_TOKEN = -1  # the source of a token that was drawn at random
CORRUPTED_SHARE, MIN_CORRUPTED = 0.1, 2
TRIGRAM_CHANCE = 0.05
ORDERS = np.array(list(permutations(range(3))))  # in order n, the trigram's token ORDERS[n, i] stands at i
MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1  # of the chosen tokens; the others stay
SPAN_END_CHANCE, MAX_SPAN = 0.2, 10  # in words, as in SpanBERT


@dataclass
class EditedText:
    """The rows' tokens end to end, without special tokens. No edit changes the length of a segment."""

    ids: np.ndarray  # [tokens], as the model will see them
    sources: np.ndarray  # [tokens]: each one's offset in the store, or FOREIGN
    starts_word: np.ndarray  # [tokens]
    lengths: np.ndarray  # [rows, segments]
    corrupted: np.ndarray = field(init=False)  # [tokens], as are the next two
    orders: np.ndarray = field(init=False)  # on a permuted trigram's last token; elsewhere NaN
    masked_ids: np.ndarray = field(init=False)  # what is to be predicted; elsewhere NaN

    def __post_init__(self) -> None:
        self.corrupted = np.zeros(len(self.ids), bool)
        self.orders, self.masked_ids = np.full((2, len(self.ids)), np.nan)

    @staticmethod
    def of(store: Store, spans: Spans) -> "EditedText":
        lengths = spans.lengths.ravel()
        sources = spans.starts.ravel().repeat(lengths) + concat_aranges(lengths)
        return EditedText(
            store.ids[sources].astype(np.int64), sources, store.flags[sources] & WORD_START > 0, spans.lengths
        )

    @property
    def row_lengths(self) -> np.ndarray:
        return self.lengths.sum(1)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.lengths)).repeat(self.row_lengths)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Count, for each token, the tokens of its segment before it and after it."""
        lengths = self.lengths.ravel()
        before = concat_aranges(lengths)
        return before, lengths.repeat(lengths) - before - 1

    def move(self, to: np.ndarray, origins: np.ndarray) -> None:
        for each in (self.ids, self.sources, self.starts_word):
            each[to] = each[origins]


def corrupt(text: EditedText, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
    """Corrupt half the rows, each by swapping, inserting or replacing tokens.

    An insertion pushes a token out at the end, or the row's length would give it away.
    """
    rows, (before, after), count = text.rows, text.places(), len(text.lengths)
    swaps, inserts = (kind := np.where(rng.random(count) < 0.5, rng.integers(3, size=count), -1)) == 0, kind == 1
    edits = np.maximum(MIN_CORRUPTED, np.round(CORRUPTED_SHARE * text.row_lengths)) * (kind >= 0)

    # Pairs that start at every other place cannot overlap.
    pairs = np.flatnonzero((before % 2 == (rng.integers(2, size=count)[rows] & (before + after > 1))) & (after > 0))
    swaps &= np.bincount(rows[pairs], minlength=count) > 0  # or else a token is replaced
    left = pairs[_random_ranks(rows[pairs], rng) < (edits // 2 * swaps)[rows[pairs]]]
    swapped = np.append(left, left + 1)
    text.move(swapped, np.append(left + 1, left))

    randomized = _random_ranks(rows, rng) < (edits * ~swaps)[rows]
    inserted = randomized & inserts[rows]
    earlier, index = inserted.cumsum() - inserted, np.arange(len(rows))
    text.move(index, index - (earlier - earlier[index - before]))
    text.ids[randomized], text.sources[randomized] = vocabulary.random(rng, int(randomized.sum())), RANDOM_TOKEN
    text.corrupted[randomized] = text.corrupted[swapped] = True


def permute_trigrams(text: EditedText, rng: np.random.Generator) -> None:
    """Shuffle random trigrams, except those that overlap or hold a corrupted token: their order is ambiguous."""
    starts = np.flatnonzero((rng.random(len(text.ids)) < TRIGRAM_CHANCE) & (text.places()[1] >= 2))
    starts = starts[np.diff(starts, prepend=-3) >= 3]
    starts = starts[~text.corrupted[starts[:, None] + ORDERS[0]].any(1)]
    text.orders[starts + 2] = orders = rng.integers(len(ORDERS), size=len(starts))
    text.move(starts[:, None] + ORDERS[0], starts[:, None] + ORDERS[orders])


@dataclass(frozen=True)
class Masking:
    """BERT's masking, of tokens, whole words or spans."""

    share: float = 0.15
    unit: str = "token"
    max_predictions: int | None = None  # in a row

    def apply(self, text: EditedText, vocabulary: Vocabulary, rng: np.random.Generator) -> None:
        chosen = self._choose(text, vocabulary, rng)
        text.masked_ids[chosen], draw = text.ids[chosen], rng.random(len(chosen))
        replaced = np.where(draw < MASKED_SHARE, vocabulary.mask, vocabulary.random(rng, len(chosen)))
        text.ids[chosen] = np.where(draw < MASKED_SHARE + RANDOM_SHARE, replaced, text.ids[chosen])

    def _choose(self, text: EditedText, vocabulary: Vocabulary, rng: np.random.Generator) -> np.ndarray:
        """Choose the tokens to mask: units in random order, the last with a probability that keeps the share."""
        maskable = np.flatnonzero((text.sources != RANDOM_TOKEN) & ~np.isin(text.ids, vocabulary.special))
        rows, starts = text.rows[maskable], text.starts_word | (text.places()[0] == 0) | (self.unit == "token")
        starts = np.flatnonzero(starts[maskable] | (np.diff(rows, prepend=-1) > 0))
        sizes, keys = np.diff(starts, append=len(maskable)), rng.random(len(starts))
        if self.unit == "span":  # its words share a key, and so come one after the other
            keys = keys.repeat(rng.geometric(SPAN_END_CHANCE, len(keys)).clip(max=MAX_SPAN))[: len(keys)]
        order = np.lexsort((keys, rows[starts]))
        starts, sizes, rows = starts[order], sizes[order], rows[starts]
        earlier = sizes.cumsum() - sizes
        earlier -= earlier[np.searchsorted(rows, rows)]
        taken = earlier + rng.random(len(text.lengths))[rows] * sizes < self.share * text.row_lengths[rows]
        if self.max_predictions:
            taken &= earlier + sizes <= self.max_predictions
        sizes = np.minimum(sizes, self.max_predictions or sizes) * (taken | (earlier == 0))
        return maskable[starts.repeat(sizes) + concat_aranges(sizes)]


def _random_ranks(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rank the items of each row in a random order. `rows` is sorted."""
    ranks = np.empty_like(rows)
    ranks[np.lexsort((rng.random(len(rows)), rows))] = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return ranks
