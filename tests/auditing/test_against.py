"""`evaluate --against` agrees with each model's own predictions."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

import bertsmith
from bertsmith.cli import main
from tests import tiny


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def labels_of(model, texts):
    return np.array([each.label.lower() for each in bertsmith.load(model).predict(texts)])


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Of another family, with two of the three classes, in another order and spelling."""
    return tiny.save(tmp_path_factory.mktemp("old"), "distilbert", id2label={0: "FRUIT", 1: "ANIMAL"})


def test_models_with_other_classes_and_backends(of_each_task, old, tmp_path, caplog):
    new, rows = of_each_task["classification"][0], [(f"{text} unused1", label) for text, label in tiny.rows(200, 9)]
    data = tiny.write_table(tmp_path / "a.csv", [("", "fruit"), *rows])
    result = bertsmith.evaluate(new, data, against=old, out=tmp_path / "out.csv")
    texts, truth = map(np.array, zip(*rows, strict=True))
    after, before = labels_of(new, texts.tolist()), labels_of(old, texts.tolist())
    gains = (after == truth).astype(int) - (before == truth)

    assert (result.backend, result.against.backend) == ("onnx", "torch")
    assert result.metrics == bertsmith.evaluate(new, data).metrics
    assert result.against.metrics["accuracy"] == pytest.approx(np.mean(before == truth))
    assert result.against.metrics["f1"] == pytest.approx(f1_score(truth, before, average="macro"))
    assert result.difference.value == pytest.approx(gains.mean())
    margin = 1.96 * gains.std() / len(gains) ** 0.5
    assert result.difference.interval == pytest.approx(gains.mean() + np.array([-margin, margin]), abs=0.015)
    for name, change in result.classes.items():
        expected = [f1_score(truth == name, each == name) for each in (after, before)]
        assert [change.f1, change.against_f1, change.count] == pytest.approx([*expected, sum(truth == name)])
    assert sorted(result.classes) == tiny.LABELS

    assert result.fixed_rows == (np.flatnonzero(gains > 0) + 2).tolist() and result.fixed == sum(gains > 0) > 0
    assert result.broken_rows == (np.flatnonzero(gains < 0) + 2).tolist() and result.broken == sum(gains < 0) > 0
    written = read(tmp_path / "out.csv")
    assert [int(row["row"]) for row in written] == result.broken_rows + result.fixed_rows
    for row in written:
        at = int(row["row"]) - 2
        assert (row["text"], row["predicted"], row["against"].lower()) == (texts[at], after[at], before[at])
        assert row["change"] == ("fixed" if row["predicted"] == row["label"] else "broken")
    assert f"for {old}: the model has no class 'colour'" in caplog.text and result.unseen_difference is None


@pytest.mark.parametrize("task", ["regression", "multilabel", "tagging"])
def test_the_other_tasks(of_each_task, encoder, tmp_path, task):
    new, data = of_each_task[task]
    bertsmith.finetune(data, out=(old := tmp_path / "old"), model=encoder, task=task, steps=0, head_init="random")
    result = bertsmith.evaluate(new, data, against=old, out=tmp_path / "out.csv")
    alone, metric = bertsmith.evaluate(old, data), result.difference.metric
    assert result.against == alone
    low, high = result.difference.interval
    assert low < result.difference.value == pytest.approx(result.metrics[metric] - alone.metrics[metric])
    assert result.difference.value < high and result.fixed > result.broken
    written = read(tmp_path / "out.csv")
    assert len(written) == result.fixed + result.broken
    for row in written:
        better, worse = (row[name] for name in ("predicted", "against")[:: 1 if row["change"] == "fixed" else -1])
        if task == "regression":
            assert abs(float(better) - float(row["label"])) < abs(float(worse) - float(row["label"]))
        else:
            assert sorted(better.split("|")) == sorted(row["label"].split("|")) != sorted(worse.split("|"))
    assert bool(result.classes) == (task != "regression")


def test_each_model_reads_its_own_column(of_each_task, tmp_path):
    new = of_each_task["classification"][0]
    old = shutil.copytree(new, tmp_path / "old")
    manifest = json.loads((old / "bertsmith.json").read_text())
    (old / "bertsmith.json").write_text(json.dumps(manifest | {"columns": {"text": ["note"], "label": "label"}}))
    rows = [
        (text, note, label) for (text, label), (note, _) in zip(tiny.rows(30, 3), tiny.rows(31, 4)[1:], strict=True)
    ]
    data = tiny.write_table(tmp_path / "a.csv", rows, ("text", "note", "label"))
    result = bertsmith.evaluate(new, data, against=old)
    assert result.against.metrics == bertsmith.evaluate(old, data).metrics != result.metrics


def test_rows_that_either_was_trained_on(of_each_task, old, capsys):
    trained, data = map(str, of_each_task["classification"])
    assert main(["evaluate", str(old), data, "--against", trained]) == 0
    printed = capsys.readouterr()
    assert f"for {trained}: the model was trained on" in printed.err
    assert "that neither was trained on" in printed.out and "this model is worse" in printed.out
    assert main(["evaluate", trained, data, "--against", trained, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["fixed"], result["broken"], result["against"]["metrics"]) == (0, 0, result["metrics"])
    assert result["unseen_difference"]["examples"] == result["examples"] - result["trained_on"]


def test_refusals(of_each_task, tmp_path):
    model, data = of_each_task["classification"]
    with pytest.raises(bertsmith.InputError, match="same task"):
        bertsmith.evaluate(model, data, against=of_each_task["tagging"][0])
    with pytest.raises(bertsmith.InputError, match="Add --against"):
        bertsmith.evaluate(model, data, out=tmp_path / "out.csv")
    with pytest.raises(bertsmith.InputError, match="is the input"):
        bertsmith.evaluate(model, data, against=model, out=data, overwrite=True)
    assert main(["predict", str(model), str(data), "--against", str(model)]) == 2
