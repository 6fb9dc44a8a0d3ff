import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics import classification_report

from bertsmith.data.schema.tags import spans
from bertsmith.tasks.tagging.entities import entity_metrics

TAG = st.sampled_from(["O", "O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ["PER", "creative-work"])])
PAIR = st.tuples(TAG, TAG) | TAG.map(lambda tag: (tag, tag))
NAMES = {"f1": "f1-score", "precision": "precision", "recall": "recall"}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(PAIR, min_size=1, max_size=12), max_size=5))
def test_scores_equal_seqevals(sentences):
    sentences = [*sentences, [("B-LOC", "O")]]  # seqeval cannot average over no entities
    gold, found = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    report = classification_report(gold, found, output_dict=True, zero_division=0)
    expected = {name: report["micro avg"][key] for name, key in NAMES.items()}
    for kind in sorted(kind for kind in report if not kind.endswith(" avg")):
        expected |= {f"{name}/{kind}": report[kind][key] for name, key in NAMES.items()}
    metrics = entity_metrics([spans(tags) for tags in gold], [spans(tags) for tags in found])
    assert list(metrics) == list(expected)
    assert metrics == pytest.approx(expected)


def test_no_entities_score_zero():
    assert entity_metrics([[]], [[]]) == {"f1": 0, "precision": 0, "recall": 0}
