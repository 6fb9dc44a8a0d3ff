"""Few labels, unlabelled texts, the names of classes alone, and a head that gains classes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import bertsmith
from bertsmith.cli import main
from bertsmith.data.schema.class_ids import read_descriptions
from bertsmith.data.splits import assign_folds
from bertsmith.finetuning.few_labels import inputs, pipeline
from bertsmith.finetuning.few_labels.regression import distributions, fit_regression, self_train
from tests import faults, tiny
from tests.stored import make

FEW, NEW = tiny.rows(24), tiny.rows(90, seed=7)
CLASSES = "".join(f"{label}: {' '.join(words)}\n" for label, words in tiny.TOPICS.items())


@pytest.fixture(autouse=True)
def as_for_users(monkeypatch):
    monkeypatch.setattr(inputs, "MOST_ROWS", 5000)
    monkeypatch.setattr(inputs, "FOLDS", 3)


@pytest.fixture
def tune(encoder, tmp_path):
    def run(rows, name="model", verb=bertsmith.finetune, **options):
        table = tiny.write_table(tmp_path / f"{name}.csv", rows, ("text", "label")[: len(rows[0])])
        return verb(table, out=tmp_path / name, **{"model": encoder, "device": "cpu"} | options), tmp_path / name

    return run


@pytest.fixture
def new(tmp_path):
    return tiny.write_table(tmp_path / "new.csv", NEW)


def accuracy(folder, rows):
    answers = bertsmith.load(folder).predict([text for text, _ in rows])
    return np.mean([each.label == label for each, (_, label) in zip(answers, rows, strict=True)])


def noise(count, seed=0):
    rng = np.random.default_rng(seed)
    return [(" ".join(rng.choice(tiny.UNUSED, 5)), "ab"[row % 2]) for row in range(count)]


def test_the_regression_equals_scikit_learn():
    torch.manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(30, 6))
    features = torch.cat([features, -features])  # of unit length, and with a mean of 0
    targets = (3 * features[:, :3] + torch.randn(60, 3)).argmax(1)
    expected = LogisticRegression(C=100, tol=1e-8).fit(features, targets).predict_proba(features)
    regression = fit_regression(7 * features + 2, distributions(targets, 3))
    np.testing.assert_allclose(regression(7 * features + 2).softmax(1), expected, atol=0.01)


def test_self_training_moves_the_boundary_into_the_gap_between_clusters():
    torch.manual_seed(0)
    classes = torch.arange(400) % 2
    points = torch.randn(400, 30) * 0.5 + (2 * classes - 1)[:, None] * torch.eye(30)[0]
    targets = distributions(classes[:4], 2)
    start = fit_regression(points[:4], targets)
    before, after = (
        (each(points).argmax(1) == classes).float().mean() for each in (start, self_train(points[:4], targets, points))
    )
    assert after > before + 0.04


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet"])
def test_the_head_reads_the_mean_and_transformers_agrees(family, tune, tmp_path):
    start = tiny.save(tmp_path / "start", family, kind=transformers.AutoModel)
    _, model = tune(FEW, model=start, steps=0)
    texts = [(text,) for text, _ in NEW[:8]]
    batch = tiny.oracle_inputs(model, texts)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(start)(**batch).last_hidden_state
        pooled = tiny.oracle(model).base_model(**batch).last_hidden_state[:, 0]
    assert torch.cosine_similarity(pooled, (states * batch.attention_mask[..., None]).sum(1)).min() > 0.99
    scores = [each.score for each in bertsmith.load(model).predict([text for (text,) in texts])]
    np.testing.assert_allclose(scores, torch.tensor(tiny.oracle_logits(model, texts)).softmax(1).amax(1), atol=1e-4)


def test_every_row_is_trained_on_and_scored_by_a_model_that_never_saw_it(tune, tmp_path):
    rows = noise(30)
    result, model = tune(rows, steps=4, lr=1e-3, track="tensorboard")
    assert result.folds == 3 and result.metrics["accuracy"] < 0.75  # the labels are chance
    seen = bertsmith.evaluate(model, tmp_path / "model.csv")
    assert seen.trained_on == 30 and seen.metrics["accuracy"] > 0.9
    assert not (model / "checkpoints").exists() and any((model / "tensorboard").iterdir())

    small = bertsmith.compress(model, tmp_path / "model.csv", out=tmp_path / "small", steps=2, method="student")
    assert not small.before.metrics and not small.after.metrics


@pytest.mark.parametrize(("options", "folds"), [({"steps": 1}, 2), ({"steps": 1, "min_precision": 0.5}, 3)])
def test_only_as_many_folds_are_trained_as_give_enough_rows(tune, monkeypatch, options, folds):
    monkeypatch.setattr(inputs, "ENOUGH_VALIDATION_ROWS", 30)
    result, model = tune(tiny.rows(60, longest=3), **options)
    assert result.folds == folds and result.metrics["accuracy"] > 0.7  # each row kept its own label
    assert bertsmith.evaluate(model, model.with_suffix(".csv")).trained_on == 60


@pytest.mark.parametrize(("count", "options", "few"), [(90, {}, False), (45, {}, True), (90, {"max_length": 20}, True)])
def test_some_dozen_long_documents_a_class_are_not_averaged(tune, count, options, few):
    rows = [(f"{text} {' '.join(tiny.FILLERS * 20)}", label) for text, label in tiny.rows(count)]
    assert bool(tune(rows, steps=0, **options)[0].folds) == few


def test_two_rows_a_class_make_two_folds_that_each_have_every_class(tune):
    assert tune(tiny.rows(6), steps=0)[0].folds == 2


def test_tuning_is_dropped_where_it_does_harm(tune):
    probed, _ = tune(FEW, "probed", steps=0)
    result, _ = tune(FEW, steps=3, lr=1.0)
    assert (result.steps, result.metrics) == (0, probed.metrics)


def test_contrastive_tuning_learns_what_the_frozen_encoder_hides(tune, new):
    rows = tiny.rows(120)
    frozen, tuned = (tune(rows, f"steps{steps}", eval=new, steps=steps, lr=3e-3)[0] for steps in (0, 30))
    assert tuned.steps == 30 and tuned.metrics["accuracy"] > max(0.95, frozen.metrics["accuracy"])


def test_folds_share_out_each_class_and_keep_copies_together():
    rng = np.random.default_rng(0)
    for _ in range(30):
        groups = rng.integers(25, size=rng.integers(2, 60)).astype(np.uint64)
        folds = assign_folds(groups, [str(group % 3) for group in groups], 5)
        assert sorted(np.concatenate(folds)) == list(range(len(groups))) and all(map(len, folds))
        assert sum(len(set(groups[fold])) for fold in folds) == len(set(groups))
        assert (
            np.ptp([np.bincount(np.unique(groups[fold]).astype(int) % 3, minlength=3) for fold in folds], 0).max() <= 1
        )


def test_a_run_that_is_stopped_in_a_fold_resumes_to_the_same_model(tune, monkeypatch):
    options = {"steps": 4, "lr": 1e-4, "save_every": 2, "unlabelled": [text for text, _ in NEW]}
    expected, whole = tune(FEW, "whole", **options)
    stop = faults.before("bertsmith.training.checkpoints.write_checkpoint", 4, faults.interrupt)
    with stop, pytest.raises(KeyboardInterrupt):
        tune(FEW, **options)
    result, model = tune(FEW, **options)
    assert result.steps == 4 and result.metrics == expected.metrics
    assert (model / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_unlabelled_texts_that_are_scored_change_nothing(tune, new, monkeypatch):
    more, seen = [text for text, _ in tiny.rows(60, seed=3, longest=20) if len(text.split()) > 8], []
    monkeypatch.setattr(pipeline, "self_train", lambda *given: seen.append(len(given[-1])) or self_train(*given))
    tune(FEW, steps=0, test=new, unlabelled=more + [text.upper() for text, _ in NEW + FEW])
    assert set(seen) == {len(more)}


@pytest.mark.parametrize("method", ["student", "cascade", "prune"])
def test_build_judges_by_rows_that_the_teacher_never_saw(tune, tmp_path, method):
    options = {"steps": 2, "compress_steps": 2, "method": method, "unlabelled": [text for text, _ in noise(30, 1)]}
    result, model = tune(noise(40), verb=bertsmith.build, **options)
    assert result.method == method and result.finetune.folds == 0 and result.after.metrics
    assert bertsmith.evaluate(model, tmp_path / "model.csv").trained_on == 36


@pytest.mark.pages
@pytest.mark.parametrize("verb", ["finetune", "build --compress-steps 2"])
def test_without_labels_no_accuracy_is_claimed(verb, encoder, tmp_path, capsys, caplog):
    (texts := tmp_path / "texts.txt").write_text("\n".join(text for text, _ in tiny.rows(120)))
    (classes := tmp_path / "classes.txt").write_text(CLASSES)
    out = tmp_path / "out"
    assert main(f"{verb} {texts} --classes {classes} --model {encoder} --out {out}".split()) == 0
    result = json.loads((out / "run.json").read_text())["result"]
    assert result.get("after", result)["metrics"] == {} and bertsmith.load(out).labels == tiny.LABELS
    said = [*capsys.readouterr(), caplog.text, (out / "README.md").read_text(), (out / "report.html").read_text()]
    assert not [line for text in said for line in text.splitlines() if "accuracy" in line and "%" in line]


def test_without_labels_a_labelled_test_file_is_measured(tune, tmp_path):
    (classes := tmp_path / "classes.txt").write_text(CLASSES)
    ids = tiny.write_table(tmp_path / "ids.csv", [(text, tiny.LABELS.index(label)) for text, label in NEW])
    result, model = tune([(text,) for text, _ in tiny.rows(120)], classes=classes, test=ids)
    assert not result.metrics and result.test_metrics["accuracy"] == pytest.approx(accuracy(model, NEW))
    assert result.test_metrics["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ("P1\nP2", {}, "no words of its own"),
        (CLASSES, {"task": "multilabel"}, "do not do for --task multilabel"),
        (CLASSES, {"out_of_scope": ["unused1"]}, "--out-of-scope needs some"),
        (CLASSES, {"verb": bertsmith.build, "max_drop": 1}, "no labels to measure a drop"),
    ],
)
def test_what_needs_labels_is_refused(tune, tmp_path, lines, options, message):
    (classes := tmp_path / "classes.txt").write_text(lines)
    with pytest.raises(bertsmith.InputError, match=message):
        tune([(text,) for text, _ in NEW], classes=classes, **options)


def test_names_and_descriptions_become_texts(tmp_path):
    (classes := tmp_path / "classes.txt").write_text(
        "LOST_CARD\ntopUp\tadd money\nP1: it is down\nLABEL_0\nLABEL_1\n7\n体育", "utf-8"
    )
    described = read_descriptions(classes, "utf-8")
    assert inputs.class_texts(list(described), described) == {
        0: "lost card",
        1: "top up: add money",
        2: "it is down",
        6: "体育",
    }
    classes.write_text("card: lost\ncard: stolen")
    assert list(read_descriptions(classes, "utf-8")) == ["card: lost", "card: stolen"]


@pytest.mark.parametrize(("task", "label"), [("multilabel", "animal|odd"), ("tagging", "B-animal B-odd")])
def test_other_heads_gain_classes_too(tune, of_each_task, task, label):
    _, data = of_each_task[task]
    old = data.with_name(f"{task}-tuned")
    rows = [tuple(line.split(",")) for line in data.read_text().splitlines()[1:]]
    _, model = tune(rows + [(f"cat {word}", label) for word in tiny.UNUSED], model=old, task=task, steps=0)
    before, after = (transformers.AutoConfig.from_pretrained(each).id2label for each in (old, model))
    assert after.items() > before.items() and "odd" in after[len(before)]
    heads = [load_file(each / "model.safetensors")["classifier.weight"][: len(before)] for each in (old, model)]
    assert torch.cosine_similarity(*heads).min() > 0.9999


def test_a_run_of_the_first_release_resumes_on_its_own_rows(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "bertsmith")
    monkeypatch.chdir(shutil.copytree(Path(make.__file__).parent / "0.1.0", tmp_path / "stored"))
    assert bertsmith.finetune("train.csv", out="unfinished-tuning", **make.TUNING).folds == 0
    assert "Resuming from step 8" in caplog.messages


def new_class(count, seed):
    return [(text, "noise") for text, _ in noise(count, seed)]


@pytest.mark.parametrize("old", [tiny.LABELS, tiny.LABELS[:1], []])
def test_a_head_gains_a_class_and_keeps_the_others(tune, tuned, old, caplog):
    known, lacks_some = [row for row in tiny.rows(60, seed=9) if row[1] in old], old != tiny.LABELS
    result, model = tune(known + new_class(60, 0), model=tuned, **{} if lacks_some else {"steps": 0})
    assert bertsmith.load(model).labels == [*tiny.LABELS, "noise"] and result.steps == 0
    assert accuracy(model, NEW) > 0.9 and accuracy(model, new_class(100, 1)) > 0.7
    assert lacks_some == ("add a few rows of every class" in caplog.text)
    if lacks_some:  # such rows cannot calibrate the other classes, whose scores stay
        heads = [load_file(each / "model.safetensors")["classifier.weight"][:3] for each in (tuned, model)]
        torch.testing.assert_close(*heads)


def test_one_class_is_refused_where_no_head_can_gain_it(tune, tuned):
    for options in ({}, {"model": tuned, "new_head": True}):
        with pytest.raises(bertsmith.InputError, match="only one class"):
            tune(new_class(20, 0), **options)
    with pytest.raises(bertsmith.InputError, match="a smaller model would forget"):
        tune(new_class(20, 0), model=tuned, verb=bertsmith.build)
