"""What is done to the text of a step's rows. Every token keeps its place in the corpus, so labels can come last."""

from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from bertsmith.data.tokens import counting
from bertsmith.pretraining.corpus.passages import Spans
from bertsmith.pretraining.corpus.store import WORD_START, Store
from bertsmith.pretraining.vocab.vocabulary import Vocabulary

FOREIGN = -1  # the source of a token that was drawn at random
CORRUPTED_SHARE, LEAST_CORRUPTED = 0.1, 2
TRIGRAM_CHANCE = 0.05
ORDERS = np.array(list(permutations(range(3))))  # in order n, the trigram's token ORDERS[n, i] stands at i
MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1  # of the chosen tokens; the others stay
SPAN_END_CHANCE, LONGEST_SPAN = 0.2, 10  # in words, as in SpanBERT


@dataclass
class Text:
    """The rows' tokens end to end, without special ones. No edit changes the length of a segment."""

    ids: np.ndarray  # [tokens], as the model will see them
    inputs: np.ndarray  # [tokens]
    starts_word: np.ndarray  # [tokens]
    lengths: np.ndarray  # [rows, segments]
    corrupted: np.ndarray = field(init=False)  # [tokens]; likewise:
    orders: np.ndarray = field(init=False)  # on a permuted trigram's last token; elsewhere NaN
    hidden_ids: np.ndarray = field(init=False)  # what is to be predicted; elsewhere NaN

    def __post_init__(self) -> None:
        self.corrupted = np.zeros(len(self.ids), bool)
        self.orders, self.hidden_ids = np.full((2, len(self.ids)), np.nan)

    @staticmethod
    def of(store: Store, spans: Spans) -> "Text":
        lengths = spans.lengths.ravel()
        inputs = spans.starts.ravel().repeat(lengths) + counting(lengths)
        return Text(store.ids[inputs].astype(np.int64), inputs, store.flags[inputs] & WORD_START > 0, spans.lengths)

    @property
    def row_lengths(self) -> np.ndarray:
        return self.lengths.sum(1)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.lengths)).repeat(self.row_lengths)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token, how many of its segment come before it, and how many after."""
        lengths = self.lengths.ravel()
        before = counting(lengths)
        return before, lengths.repeat(lengths) - before - 1

    def move(self, to: np.ndarray, origins: np.ndarray) -> None:
        for each in (self.ids, self.inputs, self.starts_word):
            each[to] = each[origins]


def corrupt(text: Text, pieces: Vocabulary, rng: np.random.Generator) -> None:
    """Half the rows, each in one way. An insertion pushes a token out at the end, or length would give it away."""
    rows, (before, after), count = text.rows, text.places(), len(text.lengths)
    swaps, inserts = (way := np.where(rng.random(count) < 0.5, rng.integers(3, size=count), -1)) == 0, way == 1
    wanted = np.maximum(LEAST_CORRUPTED, np.round(CORRUPTED_SHARE * text.row_lengths)) * (way >= 0)

    # Pairs that start at every other place cannot overlap.
    pairs = np.flatnonzero((before % 2 == (rng.integers(2, size=count)[rows] & (before + after > 1))) & (after > 0))
    swaps &= np.bincount(rows[pairs], minlength=count) > 0  # or else a token is replaced
    left = pairs[_ranks(rows[pairs], rng) < (wanted // 2 * swaps)[rows[pairs]]]
    swapped = np.append(left, left + 1)
    text.move(swapped, np.append(left + 1, left))

    foreign = _ranks(rows, rng) < (wanted * ~swaps)[rows]
    inserted = foreign & inserts[rows]
    earlier, index = inserted.cumsum() - inserted, np.arange(len(rows))
    text.move(index, index - (earlier - earlier[index - before]))
    text.ids[foreign], text.inputs[foreign] = pieces.random(rng, int(foreign.sum())), FOREIGN
    text.corrupted[foreign] = text.corrupted[swapped] = True


def permute_trigrams(text: Text, rng: np.random.Generator) -> None:
    """Those that overlap another, or hold a corrupted token, have no one right order and are left."""
    starts = np.flatnonzero((rng.random(len(text.ids)) < TRIGRAM_CHANCE) & (text.places()[1] >= 2))
    starts = starts[np.diff(starts, prepend=-3) >= 3]
    starts = starts[~text.corrupted[starts[:, None] + ORDERS[0]].any(1)]
    text.orders[starts + 2] = orders = rng.integers(len(ORDERS), size=len(starts))
    text.move(starts[:, None] + ORDERS[0], starts[:, None] + ORDERS[orders])


@dataclass(frozen=True)
class Masking:
    share: float = 0.15
    unit: str = "token"
    most: int | None = None  # in a row

    def apply(self, text: Text, pieces: Vocabulary, rng: np.random.Generator) -> None:
        chosen = self._chosen(text, pieces, rng)
        text.hidden_ids[chosen], fate = text.ids[chosen], rng.random(len(chosen))
        replaced = np.where(fate < MASKED_SHARE, pieces.mask, pieces.random(rng, len(chosen)))
        text.ids[chosen] = np.where(fate < MASKED_SHARE + RANDOM_SHARE, replaced, text.ids[chosen])

    def _chosen(self, text: Text, pieces: Vocabulary, rng: np.random.Generator) -> np.ndarray:
        """Each row takes tokens or words in a random order, the last with the chance that keeps the share right."""
        own = np.flatnonzero((text.inputs != FOREIGN) & ~np.isin(text.ids, pieces.special))
        rows, starts = text.rows[own], text.starts_word | (text.places()[0] == 0) | (self.unit == "token")
        starts = np.flatnonzero(starts[own] | (np.diff(rows, prepend=-1) > 0))
        sizes, keys = np.diff(starts, append=len(own)), rng.random(len(starts))
        if self.unit == "span":  # its words share a key, and so come one after the other
            keys = keys.repeat(rng.geometric(SPAN_END_CHANCE, len(keys)).clip(max=LONGEST_SPAN))[: len(keys)]
        order = np.lexsort((keys, rows[starts]))
        starts, sizes, rows = starts[order], sizes[order], rows[starts]
        earlier = sizes.cumsum() - sizes
        earlier -= earlier[np.searchsorted(rows, rows)]
        taken = earlier + rng.random(len(text.lengths))[rows] * sizes < self.share * text.row_lengths[rows]
        if self.most:
            taken &= earlier + sizes <= self.most
        sizes = np.minimum(sizes, self.most or sizes) * (taken | (earlier == 0))
        return own[starts.repeat(sizes) + counting(sizes)]


def _ranks(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each item, its place in a random order of its row's items. `rows` is sorted."""
    ranks = np.empty_like(rows)
    ranks[np.lexsort((rng.random(len(rows)), rows))] = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return ranks
