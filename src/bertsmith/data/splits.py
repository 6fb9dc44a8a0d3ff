"""Hold out rows for validation, and give rare classes their share of both splits."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.data.examples import Text
from bertsmith.data.tokens import Tokens, concat_aranges

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 2000
RARE_BELOW = 0.25  # of the mean count of a class
MOST_REPEATS = 50  # of one row in an epoch, which may be a slip
RARE_HELD_OUT_SHARE = 0.3
RARE_HELD_OUT = 10  # rows of a rare class, if that share allows


@dataclass(frozen=True)
class HeldOut:
    """The rows of a training file that the model never saw. Row numbers and a hash give away no text."""

    texts_fingerprint: str
    rows: Sequence[int]


def fingerprint(rows: Iterable[object]) -> str:
    """Return a short hash of the rows, in their order."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()[:16]


def class_weights(counts: np.ndarray) -> np.ndarray:
    """Return how many times a row of each class counts: more than once for a rare class, until it is rare no longer."""
    present = counts > 0
    least = RARE_BELOW * counts.sum() / max(1, present.sum())
    return np.where(present, np.maximum(1, least / np.maximum(counts, 1)), 1)


def rare_classes(counts: Mapping[str, int]) -> dict[str, float]:
    """Name the rare classes, each with its weight."""
    weights = class_weights(np.array(list(counts.values()))).tolist()
    return {name: weight for name, weight in zip(counts, weights, strict=True) if weight > 1}


def oversampling_counts(strata: Sequence[str], counts: Mapping[str, int]) -> np.ndarray:
    """Return how often each example occurs in an epoch. `strata` names its rarest class, and `counts` all classes."""
    weights = rare_classes(counts)
    return np.array([min(MOST_REPEATS, round(weights.get(stratum, 1))) for stratum in strata])


def stratified_order(classes: np.ndarray, seed: int) -> np.ndarray:
    """Return a random order of the rows in which every prefix has the classes in proportion."""
    rng = np.random.default_rng(seed)
    _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    by_class = np.lexsort((rng.random(len(classes)), classes))
    # The rows of a class lie evenly over 0..1, from a random offset that lets rare classes take their turn.
    position = (concat_aranges(counts) + np.repeat(rng.random(len(counts)), counts)) / np.repeat(counts, counts)
    return by_class[np.argsort(position, kind="stable")]


def group_copies(hashes: np.ndarray, tokens: Tokens, example_ids: np.ndarray) -> np.ndarray:
    """Give one hash to all examples that share a text hash or their tokens, as texts that differ past the cut do."""
    from scipy.sparse import coo_array  # slow to import, and prediction has no need of it
    from scipy.sparse.csgraph import connected_components

    starts = tokens.starts[np.diff(example_ids, prepend=-1) != 0]
    token_hashes = np.array([hash(ids.tobytes()) for ids in np.split(tokens.ids, starts[1:])])
    firsts = [np.unique(each, return_index=True, return_inverse=True)[1:] for each in (hashes, token_hashes)]
    edges = np.tile(np.arange(len(hashes)), 2), np.concatenate([first[group] for first, group in firsts])
    count, groups = connected_components(coo_array((np.ones(len(edges[0])), edges), (len(hashes),) * 2), False)
    lowest = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, groups, hashes)
    return np.asarray(lowest[groups])


def hold_out(groups: np.ndarray, strata: Sequence[str], seed: int, seen: np.ndarray | None = None) -> list[int]:
    """Choose a stratified tenth of the rows by their hashes, so that adding or moving rows changes few others.

    Rows with the same hash stay together, and every stratum keeps a row to train on. `seen` marks the rows that the
    start model was trained on, which are not chosen. The list is empty if too few rows are left.
    """
    names, classes = np.unique(np.array(strata, object), return_inverse=True)
    keys = _mix(groups, seed)
    by_key = np.lexsort((classes, keys))
    distinct = by_key[np.diff(keys[by_key], prepend=~keys[by_key[:1]]) != 0]
    distinct = distinct[np.argsort(classes[distinct], kind="stable")]  # by class, and within it by key
    counts = np.bincount(classes[distinct], minlength=len(names))
    rank, count = concat_aranges(counts), np.repeat(counts, counts)
    # The rows of a class lie evenly over 0..1, from an offset that lets small classes take their turn.
    offsets = _mix(np.array([zlib.crc32(name.encode(errors="replace")) for name in names], np.uint64), seed) / 2.0**64
    order = np.argsort((rank + np.repeat(offsets, counts)) / count, kind="stable")

    last_keys = np.zeros(len(names), np.uint64)
    np.maximum.at(last_keys, classes, keys)
    eligible = ~np.isin(keys[distinct], last_keys)
    target_size = min(MOST_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(distinct))))
    chosen = order[eligible[order]][:target_size]

    quota = np.minimum(RARE_HELD_OUT, np.round(RARE_HELD_OUT_SHARE * count))
    of_rare = np.flatnonzero(eligible & (rank < quota) & np.repeat(class_weights(counts) > 1, counts))
    chosen = np.union1d(chosen, of_rare[np.argsort(rank[of_rare], kind="stable")][: max(target_size, RARE_HELD_OUT)])

    if seen is not None:
        eligible &= ~np.isin(keys[distinct], keys[seen])
        chosen = chosen[eligible[chosen]]
        if len(chosen) < target_size / 2:  # another seed, say. Half of the new rows still go to training.
            chosen = order[eligible[order]][: min(target_size, int(eligible.sum()) // 2)]
        if len(chosen) < min(target_size / 2, RARE_HELD_OUT):
            return []
    return np.flatnonzero(np.isin(keys, keys[distinct[chosen]])).tolist()


def assign_folds(groups: np.ndarray, strata: Sequence[str], count: int) -> list[np.ndarray]:
    """Deal the rows out to `count` folds, class by class and by their hashes. Those with one hash stay together."""
    classes = np.unique(np.array(strata, object), return_inverse=True)[1]
    keys, first, group = np.unique(groups, return_index=True, return_inverse=True)
    folds = np.lexsort((keys, classes[first])).argsort()[group] % count
    return [np.flatnonzero(folds == fold) for fold in range(min(count, len(keys)))]


def _mix(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Permute 64-bit numbers, differently for each seed (the finalizer of SplitMix64)."""
    mixed = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def migrate_held_out(texts: Sequence[Text], strata: Sequence[str], seed: int) -> list[int]:
    """Recover the rows that a run of 0.1.0 held out. Its checkpoints do not record them, and it trained on the rest."""
    first_rows = {text: row for row, text in reversed(list(enumerate(texts)))}
    distinct = np.array(sorted(first_rows.values()))
    order = distinct[stratified_order(np.array([strata[row] for row in distinct], object), seed)].tolist()
    shuffled = np.random.default_rng(seed).permutation(len(strata)).tolist()
    kept_for_training = set({strata[row]: first_rows[texts[row]] for row in shuffled}.values())
    target_size = min(MOST_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(distinct))))
    chosen = set([row for row in order if row not in kept_for_training][:target_size])
    return [row for row, text in enumerate(texts) if first_rows[text] in chosen]
