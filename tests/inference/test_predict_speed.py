"""The fast paths of prediction, each against the plain way to the same result."""

import random
import re
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import bertsmith
from bertsmith.data import words
from bertsmith.data.schema.tags import spans
from bertsmith.inference import session
from bertsmith.inference.files import read_tokenizer
from bertsmith.inference.manifest import read_manifest
from bertsmith.inference.predictor import make_predictor
from bertsmith.tasks.tagging.entities import find_entities
from tests import tiny

TEXTS = [text for text, _ in tiny.rows(3000, seed=3)]


@pytest.fixture
def runs(monkeypatch):
    """On two cores, records each run's threads, its padded tokens, and whether the caller's thread made it."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    seen, run = [], onnxruntime.InferenceSession.run

    def watched(self, outputs, inputs):
        in_caller = threading.current_thread() is threading.main_thread()
        seen.append((self.get_session_options().intra_op_num_threads, inputs["input_ids"].size, in_caller))
        return run(self, outputs, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    return seen


def predictor_of(folder, **metadata):
    graph = onnx.load(folder / "model.onnx")
    onnx.helper.set_model_props(graph, metadata)
    return make_predictor(graph.SerializeToString(), read_tokenizer(folder), read_manifest(folder))


def test_one_row_has_all_cores_and_many_rows_have_a_core_for_each_batch(exported, runs):
    model = bertsmith.load(exported)
    (one,) = model.predict(TEXTS[0])
    assert [(threads, in_caller) for threads, _, in_caller in runs] == [(2, True)]
    runs.clear()
    many = model.predict([TEXTS[0], *[" ".join(TEXTS[:4])] * 999])
    assert {(threads, in_caller) for threads, _, in_caller in runs} == {(1, False)}
    assert (many[0].label, many[0].score) == (one.label, pytest.approx(one.score, abs=1e-5))


@pytest.mark.parametrize(("metadata", "expected"), [({}, 2), ({"batch_tokens": "4096"}, 1)])
def test_a_large_graph_is_held_once(exported, runs, monkeypatch, metadata, expected):
    monkeypatch.setattr(session, "SMALL_GRAPH_BYTES", 0)
    model = predictor_of(exported, **metadata)
    model.predict(TEXTS[0])
    model.predict(TEXTS)
    assert {threads for threads, _, _ in runs} == {expected}


def test_a_graph_may_ask_for_larger_batches(exported, runs):
    expected = bertsmith.load(exported).predict(TEXTS)
    assert max(size for _, size, _ in runs) <= 1024
    actual = predictor_of(exported, batch_tokens="1500").predict(TEXTS)
    assert 1400 < max(size for _, size, _ in runs) <= 1500
    assert [(each.label, pytest.approx(each.score, abs=1e-5)) for each in actual] == [
        (each.label, each.score) for each in expected
    ]


def test_make_predictor_leaves_the_tokenizer_alone(exported):
    tokenizer = read_tokenizer(exported)
    tokenizer.enable_truncation(5)
    model = make_predictor(exported / "model.onnx", tokenizer, read_manifest(exported))
    assert model.predict(TEXTS[:20]) == bertsmith.load(exported).predict(TEXTS[:20])
    assert tokenizer.truncation["max_length"] == 5


def test_entities_of_all_sentences_at_once_are_those_of_each_alone():
    tags, draw = ["O", "B-A", "I-A", "E-A", "S-A", "B-B", "I-B", "L-B", "A", "I"], random.Random(0)
    for _ in range(200):
        sentences = [draw.choices(range(len(tags)), k=draw.randrange(6)) for _ in range(draw.randint(1, 5))]
        ends = np.cumsum(list(map(len, sentences)))
        expected = [
            (end - len(ids) + first, end - len(ids) + after)
            for ids, end in zip(sentences, ends, strict=True)
            for _, first, after in spans([tags[index] for index in ids])
        ]
        tag_ids = np.array([index for ids in sentences for index in ids], int)
        assert list(zip(*find_entities(tag_ids, tags, ends), strict=True)) == expected


def test_the_shortcut_for_plain_words_changes_no_split():
    pieces, draw = [*"aAnst10_.,'-@#:/(\"    \n", "Mr", "n't", "www", "http://", "qu"], random.Random(0)
    for _ in range(12):
        forms = tuple(name for name in words.FORMS if draw.random() < 0.6)
        pattern = words._word_pattern(forms).pattern
        plain = re.compile(pattern.replace(r"(?:\w++|\S)(?!\S)|", ""))
        assert plain.pattern != pattern
        for _ in range(300):
            text = "".join(draw.choices(pieces, k=12))
            assert words.find_words(text, by_character=False, forms=forms) == plain.findall(text)
