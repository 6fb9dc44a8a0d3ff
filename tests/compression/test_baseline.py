"""The TF-IDF baseline, against scikit-learn's own pipeline and on data whose answers are plain."""

import random
import tracemalloc
from dataclasses import replace

import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from bertsmith.compression import baseline
from bertsmith.compression.baseline import fit_baseline
from bertsmith.data.examples import Examples, Words
from bertsmith.data.schema.columns import Columns
from bertsmith.tasks.base import task_class
from tests import tiny

pytestmark = pytest.mark.filterwarnings("error")
TOKENIZER = tiny.tokenizer("bert").backend_tokenizer


def examples(rows, task="classification"):
    texts = [row[0] if isinstance(row[0], Words) else row[:-1] for row in rows]
    return Examples("made up", Columns(("text",), "label"), texts, [row[-1] for row in rows], task)


def fit(training, validation, test=None, *, labels=None):
    kind = task_class(training.task)
    task = kind(labels or kind.new_labels(training))
    return fit_baseline(
        task, training, *(each and (each.texts, task.encode(TOKENIZER, each)) for each in (validation, test))
    )


def noisy_rows(count, seed):
    noise = random.Random(seed)
    return [
        (text, noise.choice(tiny.LABELS) if noise.random() < 0.3 else label) for text, label in tiny.rows(count, seed)
    ]


def test_it_scores_as_scikit_learns_pipeline_does():
    training, validation, test = noisy_rows(300, 0), noisy_rows(200, 1), noisy_rows(1500, 2)
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", sublinear_tf=True)
    characters = TfidfVectorizer(ngram_range=(2, 5), analyzer="char_wb", sublinear_tf=True)
    oracle = make_pipeline(make_union(words, characters), LinearSVC(C=0.5)).fit(*zip(*training, strict=True))
    result = fit(*map(examples, (training, validation, test)))
    expected = [oracle.score(*zip(*rows, strict=True)) for rows in (validation, test)]
    assert [result.score, result.test_score] == pytest.approx(expected, abs=0.011)
    assert 0.6 < result.score < 0.9
    assert (result.training_share, result.texts_per_second > 0) == (1, True)


@pytest.mark.parametrize(
    ("task", "label"),
    [
        ("multilabel", lambda text, topic: (topic, "always", *["old"] * ("old" in text.split()))),
        ("regression", lambda text, topic: 1e6 + 100 * tiny.LABELS.index(topic)),
    ],
)
def test_other_tasks(task, label):
    splits = (examples([(text, label(text, topic)) for text, topic in tiny.rows(200, seed)], task) for seed in range(3))
    result = fit(*splits)
    assert min(result.score, result.test_score) > 0.95


def test_pairs_are_compared():
    def pairs(seed):
        choose = random.Random(seed).choice
        words = [(choose(tiny.FILLERS), choose(tiny.FILLERS)) for _ in range(100)]
        return examples([(a, b, str(a == b)) for first, other in words for a, b in ((first, first), (first, other))])

    assert fit(pairs(0), pairs(1)).score > 0.95


def test_it_does_not_apply_without_labels_or_to_tagging():
    rows = examples(tiny.rows(30))
    bare, tagged = replace(rows, labels=None), examples([(Words(["a", "cat"]), ("O", "B-X"))], "tagging")
    assert fit(bare, rows, labels=tiny.LABELS) is fit(rows, bare) is fit(tagged, tagged) is None
    assert fit(rows, rows, bare).test_score is None


@pytest.mark.parametrize(
    ("rows", "score"),
    [
        ([("a", "fruit")], 1),
        ([("🙂", "fruit"), ("?", "animal")], 1),
        ([("退款", "fruit"), ("x" * 1_000_000, "animal")], 1),
        ([("same", "fruit"), ("same", "animal")], 0.5),
        ([("a", "fruit"), ("b", "not the model's")], 0.5),
        ([("a", "", "fruit"), ("", "b", "animal")], 1),
    ],
)
def test_tiny_and_odd_data(rows, score):
    assert fit(examples(rows), examples(rows), labels=tiny.LABELS).score == score


def test_blank_texts_give_none():
    rows = examples([(" ", "fruit"), ("", "animal")])
    assert fit(rows, rows) is None


def test_a_large_file_is_sampled_from_all_its_parts(monkeypatch):
    monkeypatch.setattr(baseline, "MAX_TRAINING_CHARACTERS", 5000)
    result = fit(examples(sorted(tiny.rows(3000), key=lambda row: row[1])), examples(tiny.rows(100, 1)))
    assert result.training_share < 0.2
    assert result.score > 0.95


def test_thousands_of_classes_take_little_memory():
    def rows(*fillers):
        return examples([(f"{filler} item{n}", f"class {n}") for filler in fillers for n in range(3000)])

    tracemalloc.start()
    try:
        result, peak = fit(rows("my", "a"), rows("the")), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.score > 0.99
    assert peak < 200e6  # dense weights alone would take over 500 MB
