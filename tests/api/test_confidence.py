"""Calibrated scores and abstaining, from the verbs to what a user reads."""

import csv
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import expit, logit

import bertsmith
from bertsmith.cli import main
from bertsmith.data.documents import Windows
from bertsmith.data.tokens import tokenize
from bertsmith.finetuning.out_of_scope import OutOfScope
from bertsmith.inference.session import Session
from bertsmith.model.io.compact import Compact
from bertsmith.model.io.folder import open_model
from bertsmith.model.io.student import open_network
from bertsmith.onnx_export.export import build_graph
from tests import tiny


def mixed_rows(count, seed):
    """Every fourth text has a word of each of two topics, so its label is a toss of a coin."""
    rng, rows = np.random.default_rng(seed), tiny.rows(count, seed)
    for at in range(0, count, 4):
        topics = rng.permutation(tiny.LABELS)[:2]
        words = [*(rng.choice(tiny.TOPICS[topic]) for topic in topics), *rng.choice(tiny.FILLERS, 3)]
        rows[at] = " ".join(rng.permutation(words)), str(topics[0])
    return rows


def strange_texts(count, seed):
    rng = np.random.default_rng(seed)
    return [
        " ".join(rng.permutation([*rng.choice(tiny.UNUSED, 2), *rng.choice(tiny.FILLERS, 2)])) for _ in range(count)
    ]


TEST_ROWS = mixed_rows(600, 3)
TEXTS, LABELS = (list(column) for column in zip(*TEST_ROWS, strict=True))


def manifest(folder):
    return json.loads((folder / "bertsmith.json").read_text())


def scores(folder, texts=TEXTS, **options):
    return np.array([each.score for each in bertsmith.load(folder, **options).predict(texts)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("confidence")
    tables = {"data": mixed_rows(600, 1), "eval": mixed_rows(600, 2), "test": TEST_ROWS}
    (folder / "other.txt").write_text("\n".join(strange_texts(150, 4)))
    paths = {name: tiny.write_table(folder / f"{name}.csv", rows) for name, rows in tables.items()}
    return paths | {"out_of_scope": folder / "other.txt", "device": "cpu"}


@pytest.fixture(scope="module")
def careful(tuned, files, tmp_path_factory):
    """A model whose label smoothing leaves its scores far too low."""
    out = tmp_path_factory.mktemp("careful")
    options = {"steps": 100, "lr": 2e-3, "label_smoothing": 0.3, "head_init": "random", "min_precision": 0.95}
    return out, bertsmith.finetune(**files, out=out, model=tuned, **options)


@pytest.fixture(scope="module")
def cascade(careful, files, tmp_path_factory):
    out, recipe = tmp_path_factory.mktemp("cascade"), tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    recipe.write_text("int8: true\nstudent: {steps: 60, deferred: 0.1, edited_tokens: 3000, taught_tokens: 9000}\n")
    return out, bertsmith.compress(careful[0], **files, out=out, recipe=recipe)


@pytest.fixture(params=["careful", "cascade"])
def shipped(request):
    folder, result = request.getfixturevalue(request.param)
    return folder, getattr(result, "after", result)


def test_scores_are_calibrated_and_answers_as_precise_as_asked(shipped, files):
    folder, result = shipped
    predictions = bertsmith.load(folder).predict(TEXTS)
    right = np.array([each.label for each in predictions]) == LABELS
    answered = ~np.array([each.abstain for each in predictions])
    assert scores(folder).mean() == pytest.approx(right.mean(), abs=0.04)
    assert np.array_equal(answered, scores(folder) >= manifest(folder)["abstention"]["min_score"])
    assert right.mean() < 0.92 and right[answered].mean() > 0.94 and answered.mean() > 0.3
    assert result.abstention.shown and manifest(folder)["format_version"] == 3

    evaluated = bertsmith.evaluate(folder, files["test"])
    expected = {"coverage": answered.mean(), "precision": right[answered].mean()}
    for metrics in (evaluated.metrics, result.test_metrics):
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert evaluated.calibration_error == pytest.approx(result.test_calibration_error, abs=1e-4)


def test_new_texts_out_of_scope_get_no_answer(shipped):
    predictions = bertsmith.load(shipped[0]).predict(strange_texts(100, 5), top_k=2)
    assert np.mean([each.abstain for each in predictions]) > 0.75
    assert np.mean([each.score for each in predictions]) < scores(shipped[0]).mean() - 0.1


def test_a_text_out_of_scope_keeps_its_side_in_any_file(tuned):
    model, texts = open_model(tuned), list(zip(dict.fromkeys(strange_texts(90, 0))))
    whole, part = (
        OutOfScope.split(each, model.manifest.make_task(), model.tokenizer, 99, 99) for each in (texts, texts[:29:-1])
    )
    assert set(part.texts) == set(whole.texts) & set(texts[30:])
    assert len(whole.held_out) == len(texts) - len(whole.texts) > 15


def test_transformers_gives_the_calibrated_scores(careful):
    assert manifest(careful[0])["logit_scale"] > 1.2
    logits = torch.from_numpy(tiny.oracle_logits(careful[0], list(zip(TEXTS))))
    assert scores(careful[0]) == pytest.approx(logits.softmax(1).amax(1).numpy(), abs=1e-4)


def test_compression_measures_the_calibrated_original_and_fits_anew(careful, cascade):
    result = cascade[1]
    assert result.before.test_metrics == pytest.approx(careful[1].test_metrics, abs=0.005)  # a tie may flip
    assert result.before.test_calibration_error == pytest.approx(careful[1].test_calibration_error, abs=0.005)
    assert result.after.abstention.min_precision == 0.95
    assert result.after.abstention.min_score != careful[1].abstention.min_score
    assert np.abs(scores(cascade[0]) - scores(cascade[0], backend="torch")).mean() < 0.005


def test_calibration_moves_no_row_between_the_stages_of_a_cascade(cascade):
    network, model = open_network(cascade[0])
    tokens, spec = tokenize(model.tokenizer, list(zip(TEXTS))), network.student.spec
    calibrated = Session(cascade[0] / "model.onnx").logits(tokens)
    network.student.spec = replace(spec, logit_scale=1.0)
    kept = network.student.doubts(tokens) <= network.threshold
    plain = Session(build_graph(network, int8=True)).logits(tokens)
    assert spec.logit_scale != 1 and 0.5 < kept.mean() < 1
    assert calibrated == pytest.approx(plain * np.where(kept, spec.logit_scale, 1)[:, None], abs=1e-4)


def test_a_long_document_and_a_packed_head_only_scale(bert):
    model = open_model(bert)
    head = Compact.sparse(model.weights["head.weight"], model.weights["head.weight"] > 0)
    model = replace(
        model,
        manifest=replace(model.manifest, windows=Windows.of(model.tokenizer, 16)),
        weights={**model.weights, "head.weight": head.expand()},
        compact={"head.weight": head},
    )
    scaled, tokens = model.with_logit_scale(3), tiny.random_tokens([60, 5, 41])
    assert scaled.compact["head.weight"].fits(scaled.weights["head.weight"])
    for network in (scaled.classifier(), Session(build_graph(scaled.classifier(), int8=False))):
        assert network.logits(tokens) == pytest.approx(3 * model.classifier().logits(tokens), abs=1e-3)


def test_training_on_is_as_from_the_uncalibrated_model(careful, files, tmp_path):
    (tmp_path / "plain").mkdir()
    open_model(careful[0]).with_logit_scale(1).save(tmp_path / "plain")
    for name, start in {"a": careful[0], "b": tmp_path / "plain"}.items():
        result = bertsmith.finetune(**files, out=tmp_path / name, model=start, steps=5)
    assert np.array_equal(scores(tmp_path / "a"), scores(tmp_path / "b"))
    assert result.abstention.min_precision == 0.95


def test_export_keeps_the_threshold_and_every_output_has_it(careful, files, tmp_path, capsys):
    bertsmith.export(careful[0], out=(model := tmp_path / "model"))
    expected = [each.abstain for each in bertsmith.load(careful[0]).predict(TEXTS)]
    for suffix in ("csv", "jsonl", "parquet"):
        bertsmith.predict(model, files["test"], out=tmp_path / f"out.{suffix}")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [json.loads(row["abstain"]) for row in rows] == expected
    assert [json.loads(line)["abstain"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    assert pq.read_table(tmp_path / "out.parquet")["abstain"].to_pylist() == expected
    main(["predict", str(model), str(files["test"]), "--json"])
    assert [json.loads(line)["abstain"] for line in capsys.readouterr().out.splitlines()] == expected
    main(["predict", str(model), str(files["test"])])
    assert [line.endswith("\tabstain") for line in capsys.readouterr().out.splitlines()] == expected


def test_a_precision_that_the_rows_cannot_show_is_said_everywhere(tuned, table, tmp_path, capsys):
    main(["finetune", str(table), "--model", str(tuned), "--out", str(tmp_path), "--steps=0", "--min-precision=0.999"])
    for text in (capsys.readouterr().out, *((tmp_path / name).read_text() for name in ("report.html", "README.md"))):
        assert "--min-precision 0.999 cannot be shown" in text
    assert json.loads((tmp_path / "run.json").read_text())["result"]["abstention"]["shown"] is False


def test_build_with_only_texts_out_of_scope_has_a_threshold_too(encoder, table, tmp_path):
    (tmp_path / "recipe.yaml").write_text("int8: true")
    options = {"model": encoder, "steps": 0, "compress_steps": 2, "recipe": tmp_path / "recipe.yaml"}
    result = bertsmith.build(table, out=tmp_path / "out", out_of_scope=strange_texts(30, 0), **options)
    for abstention in (result.finetune.abstention, result.after.abstention):
        assert abstention.min_precision is None and abstention.rows > 50 and 0 < abstention.out_of_scope_rows < 20
    assert "It abstains below" in (tmp_path / "out/report.html").read_text()


def test_without_labels_compression_keeps_to_the_originals_scores(careful, tmp_path):
    (tmp_path / "int8.yaml").write_text("int8: true")
    options = {"out": tmp_path / "out", "steps": 0, "recipe": tmp_path / "int8.yaml"}
    result = bertsmith.compress(careful[0], [{"text": text} for text in TEXTS], **options)
    assert not result.after.abstention.shown
    assert result.after.abstention.min_score == careful[1].abstention.min_score
    assert scores(tmp_path / "out").mean() == pytest.approx(scores(careful[0]).mean(), abs=0.01)


@pytest.mark.parametrize("task", ["regression", "multilabel", "tagging"])
def test_other_tasks_are_refused_before_training(task, of_each_task, files, tmp_path):
    model, data = of_each_task[task]
    with pytest.raises(bertsmith.InputError, match=f"--min-precision .* {task}"):
        bertsmith.build(data, model=model, task=task, out=tmp_path / "out", min_precision=0.9)
    with pytest.raises(bertsmith.InputError, match=f"--out-of-scope .* {task}"):
        bertsmith.compress(model, data, out=tmp_path / "out", out_of_scope=files["out_of_scope"])
    assert not (tmp_path / "out").exists()


def tagged_rows(count, seed):
    """A topic's word earns its label four times in ten, and "old" always: the best threshold is below one half."""
    rng = np.random.default_rng(seed)
    return [
        (text, "|".join([label] * (rng.random() < 0.4) + ["old"] * ("old" in text)))
        for text, label in tiny.rows(count, seed)
    ]


def test_the_scores_of_several_labels_say_how_often_they_are_right(tuned, tmp_path):
    rows = {name: tagged_rows(800, seed) for seed, name in enumerate(("data", "eval", "test"))}
    files = {name: tiny.write_table(tmp_path / f"{name}.csv", each) for name, each in rows.items()}
    texts, teacher, small = [text for text, _ in rows["test"]], tmp_path / "teacher", tmp_path / "small"
    results = {
        teacher: bertsmith.finetune(**files, out=teacher, model=tuned, task="multilabel", steps=60, device="cpu"),
        small: bertsmith.compress(teacher, **files, out=small, method="student", steps=100, device="cpu").after,
    }
    for folder, result in results.items():
        answers = bertsmith.load(folder).predict(texts)
        given = [
            (score, label in row[1])
            for answer, row in zip(answers, rows["test"], strict=True)
            for label, score in zip(answer.labels, answer.scores, strict=True)
        ]
        mean_score, precision = np.mean(given, 0)
        assert mean_score == pytest.approx(precision, abs=0.05)
        assert manifest(folder)["label_threshold"] <= min(given)[0] < 0.45
        assert manifest(folder)["format_version"] == 3
        evaluated = bertsmith.evaluate(folder, files["test"])
        assert evaluated.calibration_error == pytest.approx(result.test_calibration_error, abs=1e-4)

    bertsmith.export(small, out=tmp_path / "encoder")
    exported = [score for answer in bertsmith.load(tmp_path / "encoder").predict(texts) for score in answer.scores]
    logits, threshold = tiny.oracle_logits(teacher, list(zip(texts))), manifest(teacher)["label_threshold"]
    expected = expit(np.concatenate([np.sort(row[row > 0])[::-1] for row in logits]) + logit(threshold))
    predicted = [score for answer in bertsmith.load(teacher).predict(texts) for score in answer.scores]
    assert predicted == pytest.approx(expected, abs=1e-4)
    assert np.mean(exported) == pytest.approx(np.mean(predicted), abs=0.03)
