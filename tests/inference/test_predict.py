import threading
from types import SimpleNamespace

import onnx
import pytest

import bertsmith
from bertsmith.api.predict import stream
from bertsmith.data.batching import CHUNK_ROWS
from bertsmith.inference.inputs import in_large_chunks
from bertsmith.inference.session import BATCH_TOKENS, Session
from bertsmith.options import PredictOptions
from bertsmith.tasks.base import probabilities
from tests import tiny

ROWS = tiny.rows(2 * CHUNK_ROWS + 77, seed=3)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("large") / "rows.csv", ROWS)


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


def test_many_chunks_on_several_cores_keep_their_order(tuned, exported, large):
    expected = probabilities(tiny.oracle_logits(tuned, [row[:1] for row in ROWS]))
    for found in bertsmith.predict(exported, large), bertsmith.load(exported).predict(text for text, _ in ROWS):
        assert [each.label for each in found] == [tiny.LABELS[index] for index in expected.argmax(1)]
        assert [each.score for each in found] == pytest.approx(expected.max(1), abs=1e-5)


def test_batches_run_side_by_side_within_their_tokens(exported, large, monkeypatch):
    logits, together, sizes = Session.logits, threading.Barrier(3, timeout=30), []

    def watched(session, tokens):
        sizes.append(len(tokens) * tokens.lengths.max())
        if together.parties >= len(sizes):
            together.wait()
        return logits(session, tokens)

    monkeypatch.setattr(Session, "logits", watched)
    assert bertsmith.evaluate(exported, large).metrics["accuracy"] > 0.95
    assert 0.9 * BATCH_TOKENS < max(sizes) <= BATCH_TOKENS


def test_a_file_is_read_one_chunk_ahead_and_no_thread_outlives_its_reader(exported, large, monkeypatch):
    prepare, rows, before = Session.prepare, [], set(threading.enumerate())
    monkeypatch.setattr(Session, "prepare", lambda self, tokens: rows.append(len(tokens)) or prepare(self, tokens))
    answers = stream(PredictOptions(exported, large))
    assert len(next(answers)) == 16
    answers.close()
    assert sum(rows) == 16 + 64
    assert set(threading.enumerate()) <= before


def test_a_chunk_of_long_rows_has_few_of_them():
    texts = ["cat"] * 10_000 + ["cat " * 5000] * 300
    rows = [SimpleNamespace(cells=[str(number), text]) for number, text in enumerate(texts)]
    chunks = list(in_large_chunks(iter(rows)))
    assert [row for chunk in chunks for row in chunk] == rows
    assert [len(chunk) for chunk in chunks[:5]] == [16, 64, 256, 1024, 4096]
    assert max(sum(len(row.cells[1]) for row in chunk) for chunk in chunks) < 1_500_000


def test_a_failure_in_a_worker_reaches_the_caller_and_leaves_no_file(exported, large, tmp_path, monkeypatch):
    def failing(*_):
        raise MemoryError

    monkeypatch.setattr("onnxruntime.InferenceSession.run", failing)
    with pytest.raises(MemoryError):
        bertsmith.predict(exported, large, out=tmp_path / "answers.csv")
    assert not list(tmp_path.iterdir())


def test_the_processor_reaches_the_file_and_needs_int8(tuned, table, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("int8: true\nrounds: [{simulate_int8: true}]")
    bertsmith.export(tuned, out=tmp_path / "a", int8=True, processor="vnni")
    bertsmith.compress(tuned, table, out=tmp_path / "b", recipe=recipe, steps=2, processor="vnni")
    for name in "ab":
        assert [each.value for each in onnx.load(tmp_path / name / "model.onnx").metadata_props] == ["vnni"]
        assert bertsmith.evaluate(tmp_path / name, table).metrics["accuracy"] > 0.95
    with pytest.raises(bertsmith.InputError, match="Add --int8"):
        bertsmith.export(tuned, out=tmp_path / "c", processor="vnni")
    recipe.write_text("int8: false")
    with pytest.raises(bertsmith.InputError, match="int8: true"):
        bertsmith.compress(tuned, table, out=tmp_path / "c", recipe=recipe, processor="vnni")
