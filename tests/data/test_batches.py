from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith import InputError
from bertsmith.data.batching import Shuffle, as_they_arrive, by_length, in_chunks
from bertsmith.data.repeats import text_hashes
from bertsmith.data.splits import hold_out
from bertsmith.data.tokens import _encode, limit_length
from bertsmith.tasks.classification.task import Classification
from tests import tiny

quick = settings(max_examples=40, derandomize=True, deadline=None)


def held_out(rows, seed):
    texts, labels = [(text,) for text, _ in rows], [label for _, label in rows]
    return hold_out(text_hashes(texts), labels, seed)


@quick
@given(st.integers(1, 90), st.integers(1, 20), st.integers(0, 9))
def test_each_epoch_visits_each_row_once_in_whatever_order_steps_are_asked_for(rows, size, seed):
    shuffle = Shuffle(rows, size, seed)
    steps = range(2 * shuffle.steps_per_epoch)
    batches = [shuffle.batch(step).tolist() for step in steps]
    assert [shuffle.batch(step).tolist() for step in reversed(steps)] == batches[::-1]
    for epoch in np.concatenate(batches).reshape(2, rows):
        assert sorted(epoch) == list(range(rows))


def test_epochs_and_seeds_have_their_own_orders():
    assert len({tuple(Shuffle(50, 50, seed).batch(step)) for seed in (0, 1) for step in (0, 1)}) == 4


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=80).map(np.array))
def test_batches_by_length_cover_all_rows_within_the_limits(lengths):
    batches = by_length(lengths, max_rows=8, max_tokens=256)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or (len(rows) <= 8 and lengths[rows].sum() <= 256) for rows in batches)


def test_tokens_equal_transformers_with_the_longer_side_cut_first(caplog, monkeypatch):
    monkeypatch.setattr("bertsmith.data.tokens.CHUNK_ROWS", 5)
    tokenizer, texts, order = tiny.tokenizer("bert").backend_tokenizer, tiny.pairs(), np.arange(12)[::-1]
    limit_length(tokenizer, 24, pair=True)
    found = Classification([]).unlabelled(tokenizer, texts, "t.csv").tokens.take(order).padded()
    expected = tiny.tokenizer("bert")(texts[::-1], truncation=True, max_length=24, padding=True, return_tensors="np")
    for name, array in found.items():
        np.testing.assert_array_equal(array, expected[name] * expected["attention_mask"])
    assert "rows are longer than 24 tokens" in caplog.text


def test_a_stratified_tenth_is_held_out():
    rows = [(f"text {n}", label) for n, label in enumerate("a" * 700 + "b" * 200 + "c" * 100)]
    assert Counter(rows[row][1] for row in held_out(rows, seed=0)) == {"a": 70, "b": 20, "c": 10}
    assert held_out(rows, seed=0) != held_out(rows, seed=1)


@quick
@given(
    st.lists(st.tuples(st.sampled_from("tuvwxyz"), st.sampled_from("abc")), min_size=2, max_size=30), st.integers(0, 9)
)
def test_no_text_is_on_both_sides_and_every_class_is_trained(rows, seed):
    rows = [*rows, *((f"one of {n} more", rows[0][1]) for n in range(4))]
    held = set(held_out(rows, seed))
    training = [row for index, row in enumerate(rows) if index not in held]
    assert held
    assert not {rows[index][0] for index in held} & {text for text, _ in training}
    assert {label for _, label in training} == {label for _, label in rows}


def test_too_few_rows_to_hold_out():
    assert held_out([("yes", "a"), ("no", "b")], seed=0) == []


@pytest.mark.parametrize("chunked", [in_chunks, as_they_arrive])
def test_chunks_keep_every_row_and_pass_on_errors(chunked):
    def failing():
        yield 1
        raise InputError("ragged")

    chunks = list(chunked(iter(range(5000))))
    assert [row for chunk in chunks for row in chunk] == list(range(5000))
    assert max(map(len, chunks)) <= 1025
    with pytest.raises(InputError, match="ragged"):
        list(chunked(failing()))


@quick
@given(st.integers(0, 150), st.integers(0, 150), st.integers(5, 24))
def test_long_pairs_are_cut_as_the_tokenizer_would_but_keep_few_windows(first, second, limit):
    tokenizer, pair = tiny.tokenizer("bert").backend_tokenizer, ("green fox " * first, "small plum " * second)
    limit_length(tokenizer, limit, pair=True)
    (found,), expected = _encode(tokenizer, [pair], limit), tokenizer.encode(*pair)
    assert (found.ids, found.type_ids) == (expected.ids, expected.type_ids)
    assert len(found.overflowing) < 40


def test_only_rows_that_lose_tokens_are_reported_as_cut(caplog):
    tokenizer = tiny.tokenizer("bert").backend_tokenizer
    limit_length(tokenizer, 6, pair=True)
    texts = [("cat " * 4,), ("cat " * 5,), ("cat", "dog dog"), ("cat " * 9, "dog " * 9)]
    Classification([]).unlabelled(tokenizer, texts, "t.csv")
    assert caplog.messages == ["t.csv: 2 of 4 rows are longer than 6 tokens, and are cut there."]
