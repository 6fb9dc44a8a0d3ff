"""Finds entities in tags and scores them. An entity is right only if its type and both of its ends are."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from bertsmith.data.schema.tags import Span, parse_tag
from bertsmith.report.scores.findings import Confusion, Counts


def find_entities(tag_ids: np.ndarray, tags: Sequence[str], ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first word of each entity and the one after its last, as `tags.spans` would for each sentence.

    `tag_ids` [words] index `tags`, and hold all sentences end to end. `ends` [sentences] says where each one ends.
    """
    prefixes, kinds = zip(*map(parse_tag, tags), strict=True)
    numbers = {kind: number for number, kind in enumerate(kinds)}
    kind = np.array([numbers[each] for each in kinds])[tag_ids]
    inside, may_continue, unfinished = (
        np.array([prefix in group for prefix in prefixes])[tag_ids] for group in ("BIES", "IE", "BI")
    )
    continues = np.zeros(len(tag_ids) + 1, bool)  # whether a word is in the entity of the one before it
    continues[1:-1] = may_continue[1:] & unfinished[:-1] & (kind[1:] == kind[:-1])
    continues[ends] = False
    return np.flatnonzero(inside & ~continues[:-1]), np.flatnonzero(inside & ~continues[1:]) + 1


def mean_scores(scores: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the mean of the words' `scores` in each entity."""
    means, lengths = np.empty(len(starts), scores.dtype), ends - starts
    for length in set(lengths.tolist()):
        chosen = lengths == length
        means[chosen] = scores[starts[chosen, None] + np.arange(length)].mean(1)
    return means


def entity_counts(gold: Sequence[Sequence[Span]], predicted: Sequence[Sequence[Span]]) -> dict[str, Counts]:
    """Count the correct, predicted and gold entities of each type."""
    in_gold = Counter(kind for spans in gold for kind, _, _ in spans)
    in_predicted = Counter(kind for spans in predicted for kind, _, _ in spans)
    correct = Counter(kind for one, other in zip(gold, predicted, strict=True) for kind, _, _ in set(one) & set(other))
    return {kind: Counts(correct[kind], in_predicted[kind], in_gold[kind]) for kind in sorted(in_gold | in_predicted)}


def entity_metrics(gold: Sequence[Sequence[Span]], predicted: Sequence[Sequence[Span]]) -> dict[str, float]:
    """Return the micro averages over all sentences, and then the scores of each type."""
    by_type = entity_counts(gold, predicted)
    metrics = _scores(Counts(*map(sum, zip((0, 0, 0), *by_type.values(), strict=True))))
    for kind, counts in by_type.items():
        metrics |= {f"{name}/{kind}": score for name, score in _scores(counts).items()}
    return metrics


def _scores(counts: Counts) -> dict[str, float]:
    return {"f1": counts.f1, "precision": counts.precision, "recall": counts.recall}


def confusions(gold: Sequence[Span], predicted: Sequence[Span]) -> Iterator[Confusion]:
    """Pair each missed entity of a sentence with the prediction that covers most of it; then yield spurious ones."""
    gold_by_word, predicted_by_word = (
        {word: span for span in spans for word in range(span[1], span[2])} for spans in (gold, predicted)
    )
    for span in gold:
        if predicted_by_word.get(span[1]) != span:
            covering = Counter(predicted_by_word[word] for word in range(*span[1:]) if word in predicted_by_word)
            yield Confusion(span[0], covering.most_common(1)[0][0][0] if covering else None)
    for kind, first, after in predicted:
        if gold_by_word.keys().isdisjoint(range(first, after)):
            yield Confusion(None, kind)
