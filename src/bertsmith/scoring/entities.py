"""Entity-level scores: an entity is right only if its type and both of its ends are."""

from collections import Counter
from collections.abc import Sequence

from bertsmith.data.tags import Span


def entity_metrics(gold: Sequence[Sequence[Span]], found: Sequence[Sequence[Span]]) -> dict[str, float]:
    """Micro averages over all sentences, and then the scores of each type."""
    wanted = Counter(kind for spans in gold for kind, _, _ in spans)
    given = Counter(kind for spans in found for kind, _, _ in spans)
    right = Counter(kind for one, other in zip(gold, found, strict=True) for kind, _, _ in set(one) & set(other))
    metrics = _scores(right.total(), given.total(), wanted.total())
    for kind in sorted(wanted | given):
        metrics |= {f"{name}/{kind}": score for name, score in _scores(right[kind], given[kind], wanted[kind]).items()}
    return metrics


def _scores(right: int, given: int, wanted: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(given + wanted, 1),
        "precision": right / max(given, 1),
        "recall": right / max(wanted, 1),
    }
