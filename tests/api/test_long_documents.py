"""Documents that are longer than the encoder, through the verbs."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bertsmith
from bertsmith.errors import InputError
from tests import tiny

QUICK = {"device": "cpu", "batch_size": 8}


def documents(count, seed=0, fillers=90):
    """Only the words after the encoder's 66 positions tell the label."""
    rng = np.random.default_rng(seed)
    return [(" ".join([*rng.choice(tiny.FILLERS, fillers), text]), label) for text, label in tiny.rows(count, seed)]


TEXTS = [text for text, _ in [*documents(5, 3), *documents(2, 4, 700), *tiny.rows(3)]]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    return tiny.write_table(folder / "train.csv", documents(200)), tiny.write_table(
        folder / "test.csv", documents(45, 1)
    )


@pytest.fixture(scope="module")
def reader(tuned, files, tmp_path_factory):
    out = tmp_path_factory.mktemp("reader")
    bertsmith.finetune(files[0], out=out, model=tuned, steps=60, lr=1e-3, **QUICK)
    return out


def assert_same(found, expected, tolerance=1e-4):
    assert [each.label for each in found] == [each.label for each in expected]
    assert [each.score for each in found] == pytest.approx([each.score for each in expected], abs=tolerance)


def served(folder, monkeypatch):
    """Answer TEXTS with the manual's snippet."""
    page, names = (Path(__file__).parents[2] / "docs/serve.md").read_text(encoding="utf-8"), {}
    (snippet,) = (each for each in re.findall("```python\n(.*?)```", page, re.DOTALL) if "InferenceSession" in each)
    monkeypatch.chdir(folder.parent)
    exec(snippet, names)
    return [SimpleNamespace(label=label, score=score) for label, score in names["predict"](TEXTS)]


def test_the_end_of_a_document_decides_unless_it_is_cut_which_is_reported(reader, files, caplog):
    assert bertsmith.evaluate(reader, files[1]).metrics["accuracy"] > 0.9
    assert not any("are cut" in message for message in caplog.messages)
    assert bertsmith.evaluate(reader, files[1], max_length=80).metrics["accuracy"] < 0.6
    caplog.clear()
    bertsmith.predict(reader, files[1], max_length=80)
    assert caplog.messages == ["The input: 45 of 45 rows are longer than 80 tokens, and are cut there."]


def test_both_backends_and_the_serving_snippet_agree(reader, tmp_path, monkeypatch):
    bertsmith.export(reader, out=tmp_path / "model")
    expected = bertsmith.load(reader).predict(TEXTS)
    assert_same(bertsmith.load(tmp_path / "model").predict(TEXTS), expected)
    assert_same(served(tmp_path / "model", monkeypatch), expected)


@pytest.mark.parametrize("method", ["student", "cascade", "prune"])
def test_a_compressed_model_reads_to_the_end(reader, files, tmp_path, monkeypatch, method):
    monkeypatch.setattr("bertsmith.compression.prune.pipeline.LONGEST_DISTILLED", 95)
    (recipe := tmp_path / "recipe.yaml").write_text("rounds: [{heads: [4, 3, 4], widths: [48, 48, 48]}]\nint8: true\n")
    target = {"recipe": recipe, "distill": "hidden", "steps": 4} if method == "prune" else {"steps": 40, "max_drop": 30}
    out = tmp_path / "model"
    result = bertsmith.compress(reader, files[0], out=out, test=files[1], method=method, **target, **QUICK)
    assert result.after.test_metrics["accuracy"] > 0.6
    expected = bertsmith.load(out).predict(TEXTS)
    assert_same(served(out, monkeypatch), expected)
    assert_same(bertsmith.load(out, backend="torch").predict(TEXTS), expected, 0.1)


@pytest.mark.parametrize("mode", ["none", "logits", "layerwise"])
def test_each_mode_of_distillation_takes_documents(reader, files, tmp_path, mode):
    (recipe := tmp_path / "recipe.yaml").write_text("int8: false\n")
    result = bertsmith.compress(reader, files[0], out=tmp_path / "out", recipe=recipe, distill=mode, steps=3, **QUICK)
    assert result.after.metrics["accuracy"] > 0.8


def test_a_student_with_fewer_positions_has_shorter_windows(reader, files, tmp_path):
    student = tiny.save(tmp_path / "student", "roberta", max_position_embeddings=42)
    bertsmith.compress(reader, files[0], out=tmp_path / "out", student=student, steps=2, **QUICK)
    assert json.loads((tmp_path / "out/bertsmith.json").read_text())["windows"]["size"] == 40


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_the_probe_and_frozen_layers_see_the_end_of_a_document(tuned, tmp_path, task):
    def label(name):
        return tiny.LABELS.index(name) * 1000 if task == "regression" else f"{name}|thing"

    table = tiny.write_table(tmp_path / "train.csv", [(text, label(name)) for text, name in documents(200)])
    result = bertsmith.finetune(table, out=tmp_path / "out", model=tuned, task=task, freeze=2, steps=30, **QUICK)
    assert next(iter(result.metrics.values())) > 0.85


@pytest.mark.parametrize(("max_length", "version"), [(60, 1), (80, 3)])
def test_a_model_that_was_trained_on_cut_rows_goes_on_cutting(tuned, files, tmp_path, caplog, max_length, version):
    bertsmith.finetune(files[0], out=tmp_path, model=tuned, steps=1, max_length=max_length, **QUICK)
    assert json.loads((tmp_path / "bertsmith.json").read_text())["format_version"] == version
    bertsmith.load(tmp_path).predict(TEXTS)
    assert caplog.messages[-1] == f"The input: 7 of 10 rows are longer than {max_length} tokens, and are cut there."


def test_pairs_and_classifiers_from_elsewhere_are_cut_and_say_so(bert, tuned, tmp_path, caplog):
    rows = [(text, "cat", label) for text, label in documents(30)]
    table = tiny.write_table(tmp_path / "pairs.csv", rows, ("a", "b", "label"))
    bertsmith.finetune(table, out=tmp_path / "out", model=tuned, text=["a", "b"], steps=0, **QUICK)
    for model, text in (tmp_path / "out", rows[0][:2]), (bert, rows[0][0]):
        caplog.clear()
        bertsmith.load(model).predict([text])
        assert caplog.messages[-1] == "The input: 1 of 1 rows are longer than 66 tokens, and are cut there."


@pytest.mark.parametrize(("words", "limit"), [(99_999, "100,000 tokens"), (250_001, "1,000,000 characters")])
def test_a_text_past_the_limit_is_refused_unless_it_is_cut(reader, words, limit):
    texts = ["cat", "owl " * words, "red"]
    with pytest.raises(InputError, match=f"Text 2: more than {limit}. Divide the text, or give --max-length"):
        bertsmith.load(reader).predict(texts)
    assert len(bertsmith.load(reader, max_length=100).predict(texts)) == 3


def test_check_tells_windows_from_cuts(encoder, files):
    whole, cut = (bertsmith.check(files[0], model=encoder, max_length=length) for length in (None, 80))
    assert (whole.tokens["limit"], whole.share_too_long, whole.too_long_are_cut) == (66, 1, False)
    assert (cut.tokens["limit"], cut.share_too_long, cut.too_long_are_cut) == (80, 1, True)


def test_an_embedding_is_still_of_the_start_of_a_text(reader, files, tmp_path, caplog):
    bertsmith.embed(reader, files[1], out=tmp_path / "vectors.npy")
    assert any("45 of 45 rows are longer than 66 tokens" in message for message in caplog.messages)
