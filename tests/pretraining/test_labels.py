import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from bertsmith.pretraining.corpus.passages import PAIRS
from bertsmith.pretraining.corpus.store import WORD_START
from bertsmith.pretraining.objectives.batches import label_examples
from bertsmith.pretraining.objectives.edits import ORDERS, RANDOM_TOKEN, Masking
from tests.pretraining import corpora
from tests.pretraining.corpora import WORDS

CLS, SEP, MASK = map(WORDS.index, ["[CLS]", "[SEP]", "[MASK]"])
BY_HAND = [["Playing the cat", "the cat the"], ["the ox"], ["the green"], ["the banana play"]]


def draw(sampler, tasks, count=64, seed=0):
    rng = np.random.default_rng(seed)
    windows = rng.integers(len(sampler.passages.windows.starts), size=count)
    return sampler.examples(tasks, windows, count, rng)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return corpora.sampler(tmp_path_factory.mktemp("mixed"), corpora.random_documents(0, count=40))


def sentences_of(store, inputs):
    return np.searchsorted(store.sentences, inputs, "right") - 1


def documents_of(store, inputs):
    return np.searchsorted(store.documents, sentences_of(store, inputs), "right") - 1


def segments_of(examples):
    """By row, the sources of each segment."""
    parts = np.split(examples.text.sources, examples.text.lengths.ravel().cumsum()[:-1])
    width = examples.text.lengths.shape[1]
    return [parts[at : at + width] for at in range(0, len(parts), width)]


def test_token_labels_equal_values_worked_out_by_hand(tmp_path):
    names = ["tf", "tf_idf", "wlen", "cap"]
    rows = label_examples(corpora.sampler(tmp_path, BY_HAND).examples(names, np.array([0]), 1, None), names)
    assert " ".join(WORDS[each] for each in rows.tokens.ids) == "[CLS] play ##ing the cat the cat the [SEP]"
    scores = np.array([math.log(2), math.log(4), 0, 2 * math.log(4), 0, 2 * math.log(4), 0])
    expected = {
        "tf": [0, 0, 10, 5, 10, 5, 10],
        "tf_idf": 10 * scores / scores.max(),
        "wlen": [4, 3, 3, 3, 3, 3, 3],
        "cap": [1, 0, 0, 0, 0, 0, 0],
    }
    for name in names:
        np.testing.assert_allclose(rows.labels[name], [np.nan, *expected[name], np.nan], err_msg=name)


def test_equal_counts_give_a_target_of_zero(tmp_path):
    rows = label_examples(corpora.sampler(tmp_path, BY_HAND).examples(["tf"], np.array([1]), 1, None), ["tf"])
    assert rows.labels["tf"][1:-1].tolist() == [0, 0]


@pytest.mark.parametrize("length", [3, 8, 24, 500])
def test_windows_cover_each_token_once_and_cut_only_what_cannot_fit(tmp_path, length):
    sampler = corpora.sampler(tmp_path, corpora.random_documents(1), length)
    (starts, lengths), store = sampler.passages.windows, sampler.passages.part.store
    assert starts.tolist() == (lengths.cumsum() - lengths).tolist() and lengths.sum() == len(store.ids)
    assert lengths.max() <= length - 2
    assert (documents_of(store, starts) == documents_of(store, starts + lengths - 1)).all()
    cut = sentences_of(store, np.setdiff1d(starts, store.sentences))
    assert (np.diff(store.sentences)[cut] > length - 2).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    edits=st.sets(st.sampled_from(["mlm", "tc", "tgs"])),
    shape=st.sampled_from([[], ["nsp"], ["psp"], ["sd"], ["so"], ["sc"], ["rg"], ["fs", "so"], ["rg", "sc"]]),
    unit=st.sampled_from(["token", "word", "span"]),
    seed=st.integers(0, 2**32),
)
def test_labels_stay_with_their_tokens_under_any_mix_of_edits(mixed, edits, shape, unit, seed):
    tasks, store = ["tf", "wlen", "cap", *edits, *shape], mixed.passages.part.store
    sampler = replace(mixed, masking=Masking(unit=unit))
    examples = draw(sampler, tasks, 32, seed)
    text, tokens, labels = examples.text, examples.tokens, label_examples(examples, tasks).labels
    assert tokens.lengths.max() <= 24 and (tokens.ids[tokens.starts] == CLS).all()
    special = np.delete(np.arange(len(tokens.ids)), examples.positions)
    assert set(tokens.ids[special]) == {CLS, SEP} and not {CLS, SEP} & set(tokens.ids[examples.positions])
    assert all(np.isnan(labels[name][special]).all() for name in ["tf", "wlen", "cap", *edits])

    for place, source in zip(examples.positions, text.sources, strict=True):
        masked = "mlm" in edits and not np.isnan(labels["mlm"][place])
        if source == RANDOM_TOKEN:
            assert not masked and np.isnan(labels["wlen"][place]) and ("tc" not in edits or labels["tc"][place])
            continue
        piece, document = store.ids[source], documents_of(store, source)
        assert (labels["mlm"][place] if masked else tokens.ids[place]) == piece
        assert labels["wlen"][place] == len(WORDS[piece].removeprefix("##"))
        assert labels["cap"][place] == store.flags[source] & 1
        counts = Counter(store.ids[slice(*store.sentences[store.documents[document : document + 2]])].tolist())
        low, high = min(counts.values()), max(counts.values())
        assert labels["tf"][place] == pytest.approx(10 * (counts[piece] - low) / max(1, high - low))

    # Undoing the trigrams and leaving out the corrupted tokens gives the corpus's order back.
    for last in np.flatnonzero(~np.isnan(text.orders)):
        three = text.sources[last - 2 : last + 1].copy()
        assert (three - three.min()).tolist() == ORDERS[int(labels["tgs"][examples.positions[last]])].tolist()
        text.sources[last - 2 : last + 1] = np.sort(three)
    intact = np.split(~text.corrupted, text.lengths.ravel().cumsum()[:-1])
    for inputs, kept in zip((each for row in segments_of(examples) for each in row), intact, strict=True):
        assert (np.diff(inputs[kept]) > 0).all() and (not kept.all() or (np.diff(inputs) == 1).all())


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    documents = corpora.random_documents(2, count=20, most_sentences=60, longest=20)
    return corpora.sampler(tmp_path_factory.mktemp("long"), documents, length=128)


@pytest.mark.parametrize("unit", ["token", "word", "span"])
@pytest.mark.parametrize("share", [0.15, 0.4])
def test_masking_shares(long, unit, share):
    examples = draw(replace(long, masking=Masking(share, unit)), ["mlm"], 3000)
    text = examples.text
    chosen = ~np.isnan(text.masked_ids)
    assert chosen.mean() == pytest.approx(share, abs=0.002)
    assert np.bincount(text.rows, chosen).min() >= 1
    seen, kept = text.ids[chosen], text.ids[chosen] == text.masked_ids[chosen]
    assert (seen == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert kept.mean() == pytest.approx(0.1 + 0.1 / (len(WORDS) - 5), abs=0.01)
    assert set(seen) == {MASK, *range(5, len(WORDS))}
    continues = np.flatnonzero(
        (long.passages.part.store.flags[text.sources] & WORD_START == 0) & (text.places()[0] > 0)
    )
    assert (chosen[continues] == chosen[continues - 1]).all() == (unit != "token")
    runs = chosen.sum() / np.count_nonzero(np.diff(chosen.astype(int)) == 1)
    assert (runs > 3) == (unit == "span")


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_predictions_are_capped(long, unit):
    text = draw(replace(long, masking=Masking(unit=unit, max_predictions=3)), ["mlm"], 500).text
    counts = np.bincount(text.rows, ~np.isnan(text.masked_ids))
    assert (counts.min(), counts.max()) == (1, 3)


def test_shares_of_corruption_and_trigrams(long):
    examples = draw(long, ["tc", "sc"], 4000)
    text = examples.text
    counts = np.bincount(text.rows, text.corrupted)
    assert (counts > 0).mean() == pytest.approx(0.5, abs=0.03)
    full = (counts > 0) & (text.row_lengths > 30)
    assert np.abs(counts - 0.1 * text.row_lengths)[full].max() <= 1.5
    assert counts[(counts > 0) & (text.row_lengths > 1)].min() == 2
    assert (label_examples(examples, ["sc"]).labels["sc"][examples.tokens.starts] == (counts > 0)).all()
    swapping = (np.bincount(text.rows, text.sources == RANDOM_TOKEN) == 0)[counts > 0]
    assert swapping.mean() == pytest.approx(1 / 3, abs=0.04)
    orders = draw(long, ["tgs"], 2000).text.orders
    assert np.mean(~np.isnan(orders)) == pytest.approx(0.05 * 0.95**2, abs=0.003)
    np.testing.assert_allclose(
        np.bincount(orders[~np.isnan(orders)].astype(int)) / np.sum(orders >= 0), 1 / 6, atol=0.02
    )


@pytest.mark.parametrize("tasks", [[name] for name in PAIRS] + [["so", "rg"]])
def test_a_pair_is_what_its_label_says(mixed, tasks):
    examples, store = draw(mixed, tasks, 320), mixed.passages.part.store
    rows = np.split(examples.tokens.token_type_ids, examples.tokens.starts[1:])
    for (first, second), label, segment_ids in zip(segments_of(examples), examples.classes, rows, strict=True):
        assert first[-1] + 1 in store.sentences and second[0] in store.sentences
        assert segment_ids.tolist() == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        if documents_of(store, first[0]) != documents_of(store, second[0]):
            found = "x", "other"
        else:
            found = ("y", "x") if second[-1] < first[0] else ("x", "y" if second[0] == first[-1] + 1 else "gap")
        assert found == PAIRS[tasks[0]][label]
    assert set(examples.classes) == set(range(len(PAIRS[tasks[0]])))


@pytest.mark.parametrize("tasks", [["rg"], ["fs"], ["rg", "so"]])
def test_partners_are_consecutive_passages(mixed, tasks):
    examples, store = draw(mixed, tasks, 31), mixed.passages.part.store
    rows = [np.concatenate(row) for row in segments_of(examples)]
    assert len(rows) == 32
    for earlier, later in zip(rows[0::2], rows[1::2], strict=True):
        assert len(set(documents_of(store, np.append(earlier, later)))) == 1 and earlier.max() < later.min()
        assert "so" in tasks or (later[0] == earlier[-1] + 1 and later[0] in store.sentences)
    batch = label_examples(examples, ["fs"]).batch(np.array([3, 1]), torch.device("cpu"))
    token, sentence = batch.positions[batch.reads["fs"]].T.numpy()
    starts = batch.inputs.first.numpy()
    assert (sentence == starts[(np.searchsorted(starts, token, "right") - 1) ^ 1]).all()


@pytest.mark.parametrize("corpus", ["mixed", "long"])
@pytest.mark.parametrize("tasks", [*([name] for name in PAIRS), ["sc"], ["so", "rg"]])
def test_a_label_cannot_be_read_off_lengths_or_segment_ids(request, corpus, tasks):
    examples = draw(request.getfixturevalue(corpus), tasks, 6016)
    tokens = examples.tokens
    features = np.stack([tokens.lengths, np.add.reduceat(tokens.token_type_ids.astype(int), tokens.starts)], 1)
    assert_says_nothing(features, label_examples(examples, tasks[:1]).labels[tasks[0]][tokens.starts])


def assert_says_nothing(features, labels):
    forest = RandomForestClassifier(10, random_state=0).fit(features[:3000], labels[:3000])
    assert forest.score(features[3000:], labels[3000:]) < 1 / len(set(labels)) + 0.035


@pytest.mark.parametrize("tasks", [*([name] for name in PAIRS), ["so", "rg"]])
@pytest.mark.parametrize("sentences", [5, 60])
def test_nor_off_which_segment_is_whole(tmp_path, tasks, sentences):
    rng = np.random.default_rng(0)
    documents = [["the " * rng.integers(5, 40) for _ in range(sentences)] for _ in range(1500 // sentences)]
    sampler = corpora.sampler(tmp_path, documents, length=128)
    examples = draw(sampler, tasks, 6016)
    outer = np.array([(first[0], second[-1] + 1) for first, second in segments_of(examples)])
    assert_says_nothing(np.isin(outer, sampler.passages.part.store.sentences), examples.classes)


def test_swapped_segments_are_neighbours_but_for_their_cuts(tmp_path):
    examples = draw(corpora.sampler(tmp_path, [["the cat one ."] * 50], length=35), ["so"], 200)
    for (first, second), swapped in zip(segments_of(examples), examples.classes, strict=True):
        if len(first) == 15:
            assert (first[0] - second[-1] if swapped else second[0] - first[-1]) == (3 if swapped else 1)
    assert np.mean(examples.text.lengths == 15) > 0.8


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_short_rows_are_masked_no_more(tmp_path, unit):
    sampler = corpora.sampler(tmp_path, [["the cat " * words] for words in range(4, 9)])
    text = draw(replace(sampler, masking=Masking(unit=unit)), ["mlm"], 2000).text
    assert np.mean(~np.isnan(text.masked_ids)) == pytest.approx(0.15, abs=0.005)


def test_unknown_tokens_have_no_labels(tmp_path):
    names, sampler = ["mlm", "wlen", "tf", "tc"], corpora.sampler(tmp_path, [["zebra the zebra"]])
    examples = replace(sampler, masking=Masking(1)).examples(names[:3], np.array([0]), 1, np.random.default_rng(0))
    for labels in label_examples(examples, names).labels.values():
        assert np.flatnonzero(~np.isnan(labels)).tolist() == [2]
