import json
import shutil
from itertools import pairwise
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

import bertsmith
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.finetuning.datasets import Datasets
from bertsmith.tasks.base import probabilities
from tests import faults, tiny

UNSEEN = tiny.rows(150, seed=7)
FOLDER = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "bertsmith.json", "run.json"}
FOLDER |= {"README.md", "report.html"}


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_finetune_writes_a_folder_that_transformers_scores_alike(tuned, unseen_table):
    assert names(tuned) == FOLDER | {"metrics.jsonl"}
    expected = probabilities(tiny.oracle_logits(tuned, [row[:1] for row in UNSEEN]))
    found = bertsmith.predict(tuned, unseen_table)
    assert [each.label for each in found] == [tiny.LABELS[index] for index in expected.argmax(1)]
    assert [each.score for each in found] == pytest.approx(expected.max(1), abs=1e-5)
    accuracy = np.mean([each.label == label for each, (_, label) in zip(found, UNSEEN, strict=True)])
    assert bertsmith.evaluate(tuned, unseen_table).metrics["accuracy"] == accuracy > 0.95


def test_pairs_from_json_lines_with_several_evaluation_files(encoder, tmp_path):
    rows = [("the old one", text, label) for text, label in tiny.rows(300)]  # only the second text tells
    data = tmp_path / "pairs.jsonl"
    data.write_text("".join(json.dumps(dict(zip("aby", row, strict=True))) + "\n" for row in rows))
    evaluations = [tiny.write_table(tmp_path / f"{n}.tsv", rows[n::5], "aby") for n in (0, 1)]
    result = bertsmith.finetune(
        data, out=tmp_path / "out", model=encoder, text=["a", "b"], label=3, eval=evaluations, steps=120, lr=2e-3
    )
    assert list(result.metrics_by_file) == list(map(str, evaluations))
    assert result.metrics == bertsmith.evaluate(tmp_path / "out", evaluations[0]).metrics
    model = bertsmith.load(tmp_path / "out")
    assert [each.label for each in model.predict([("the old one", "fig pear"), ("the old one", "cat dog")])] == [
        "fruit",
        "animal",
    ]
    with pytest.raises(bertsmith.InputError, match="a pair of strings"):
        model.predict(["fig pear"])


def test_a_trained_head_is_kept_only_for_its_own_labels(tuned, tmp_path):
    def labels_after(name, rename, **options):
        data = tiny.write_table(tmp_path / f"{name}.csv", [(text, rename[label]) for text, label in UNSEEN])
        result = bertsmith.finetune(data, out=tmp_path / name, model=tuned, steps=0, head_init="random", **options)
        return bertsmith.load(tmp_path / name).labels, result.metrics["accuracy"] > 0.9

    assert labels_after("same", {label: label.upper() for label in tiny.LABELS}) == (tiny.LABELS, True)
    numbers = dict(zip(tiny.LABELS, "012", strict=True))
    with pytest.raises(bertsmith.InputError, match=r"--classes FILE.*--new-head"):
        labels_after("numbered", numbers)
    (classes := tmp_path / "classes.txt").write_text("\n".join(tiny.LABELS))
    assert labels_after("numbered", numbers, classes=classes) == (tiny.LABELS, True)
    assert labels_after("new", numbers, new_head=True)[0] == ["0", "1", "2"]
    assert labels_after("other", {"animal": "z", "colour": "y", "fruit": "z"})[0] == ["y", "z"]


def test_both_backends_agree(tuned, exported, unseen_table):
    onnx, torch = (bertsmith.evaluate(exported, unseen_table, backend=backend) for backend in (None, "torch"))
    assert (onnx.backend, torch.backend, onnx.examples) == ("onnx", "torch", 150)
    assert onnx.metrics == torch.metrics
    with pytest.raises(bertsmith.InputError, match="bertsmith export"):
        bertsmith.evaluate(tuned, unseen_table, backend="onnx")


def test_load_answers_empty_and_overlong_texts(exported):
    model = bertsmith.load(exported)
    assert model.predict([]) == []
    with pytest.raises(bertsmith.InputError, match="a dict for each row"):
        model.predict({"text": ["cat", "dog"]})
    assert model.predict("cat dog") == model.predict(["cat dog"])
    assert len(model.predict(["", "cat " * 5000])) == 2


def test_build_tokenizes_its_data_once(encoder, table, tmp_path):
    (tmp_path / "recipe.yaml").write_text("rounds: [{steps: 0}]")
    with mock.patch.object(Datasets, "encode", wraps=Datasets.encode) as encode:
        bertsmith.build(table, out=tmp_path / "out", model=encoder, steps=0, recipe=tmp_path / "recipe.yaml")
    assert encode.call_count == 1


def test_build_reports_what_plain_onnxruntime_gets_from_the_file(encoder, table, unseen_table, tmp_path):
    result = bertsmith.build(table, out=tmp_path, method="prune", model=encoder, test=unseen_table, steps=120, lr=2e-3)
    assert names(tmp_path) == FOLDER | {"metrics.jsonl", "model.onnx", "recipe.yaml"}
    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    tuning = sum("round" not in line for line in logged)
    assert logged[tuning - 1]["step"] == 120 and "round" in logged[tuning]
    assert all(earlier["step"] < later["step"] for earlier, later in pairwise(logged))
    assert result.after.bytes == (tmp_path / "model.onnx").stat().st_size < result.before.bytes / 2
    assert result.before.test_metrics == result.finetune.test_metrics
    assert result.before.metrics["accuracy"] - result.after.metrics["accuracy"] <= 0.01
    assert sum(result.heads) + sum(result.widths) < 3 * (4 + 64)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    tokenizer, right = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), []
    labels = json.loads((tmp_path / "config.json").read_text())["id2label"]
    for text, label in UNSEEN:
        row = tokenizer.encode(text)
        feed = {"input_ids": [row.ids], "attention_mask": [row.attention_mask], "token_type_ids": [row.type_ids]}
        right.append(labels[str(session.run(None, feed)[0].argmax())] == label)
    assert result.after.test_metrics["accuracy"] == np.mean(right) > 0.9


def test_pruning_needs_no_labels_and_its_result_can_be_used_again(tuned, table, unseen_table, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("".join(f"{text}\n" for text, _ in tiny.rows(300)))
    small = tmp_path / "small"
    (recipe := tmp_path / "recipe.yaml").write_text("rounds: [{heads: [3, 2, 2], widths: [32, 32, 16], steps: 0}]")
    result = bertsmith.compress(tuned, texts, out=small, recipe=recipe)
    assert result.speedup == result.after.examples_per_second / result.before.examples_per_second
    assert (result.after.metrics, result.drop_interval) == ({}, None)
    assert result.agreement > 0.9
    assert bertsmith.evaluate(small, unseen_table).metrics["accuracy"] > 0.9

    again = bertsmith.compress(small, table, out=tmp_path / "smaller", method="prune", max_drop=100)
    assert sum(again.widths) + sum(again.heads) < sum(result.widths) + sum(result.heads)
    assert bertsmith.finetune(table, out=tmp_path / "tuned", model=tmp_path / "smaller", steps=3).steps == 3

    bertsmith.export(small, out=tmp_path / "stock", format="transformers")
    expected = probabilities(tiny.oracle_logits(tmp_path / "stock", [row[:1] for row in UNSEEN])).max(1)
    assert [each.score for each in bertsmith.predict(small, unseen_table, backend="torch")] == pytest.approx(
        expected, abs=1e-5
    )


def test_a_target_out_of_reach_is_said_so(tuned, table, tmp_path, caplog):
    result = bertsmith.compress(tuned, table, out=tmp_path, method="prune", speedup=1000, steps=0)
    assert not result.target_met
    assert "cannot be met" in caplog.text
    assert bertsmith.evaluate(tmp_path, table).backend == "onnx"


def test_the_model_stays_whole_where_even_int8_loses_too_much(tuned, table, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(AccuracyConstraint, "accepts", lambda *_: False)
    result = bertsmith.compress(tuned, table, out=tmp_path, method="prune", max_drop=0)
    assert (result.int8, result.agreement, result.after.bytes) == (False, 1, result.before.bytes)
    assert "stays whole" in caplog.text


def test_compress_holds_out_unseen_rows_or_warns(tuned, bert, table, unseen_table, tmp_path, caplog):
    (recipe := tmp_path / "recipe.yaml").write_text("rounds: [{steps: 1}]")

    def held_out(folder):
        return json.loads((folder / "bertsmith.json").read_text())["held_out"]["rows"]

    bertsmith.compress(tuned, table, out=tmp_path / "same", seed=5, recipe=recipe)
    assert held_out(tmp_path / "same") == held_out(tuned)
    bertsmith.compress(tuned, unseen_table, out=tmp_path / "other", recipe=recipe)
    assert "may have been trained" not in caplog.text
    bertsmith.compress(bert, table, out=tmp_path / "unknown", recipe=recipe)
    assert "may have been trained" in caplog.text


def test_no_file_of_the_folder_holds_the_users_texts(tuned):
    written = b"".join(file.read_bytes() for file in tuned.iterdir())
    assert not [text for text, _ in tiny.rows(600) if text.encode() in written]


def test_compress_remembers_the_columns_and_passes_over_unrelated_labels(bert, tmp_path):
    rows = [(*pair, "xy"[n % 2]) for n, pair in enumerate(tiny.pairs(40))]
    data = tiny.write_table(tmp_path / "pairs.csv", rows, ("question", "answer", "topic"))
    result = bertsmith.compress(
        bert, data, out=tmp_path / "out", method="prune", text=["question", "answer"], speedup=1
    )
    assert result.after.metrics == {}
    expected = [each.score for each in bertsmith.load(tmp_path / "out").predict(tiny.pairs(40))]
    assert [each.score for each in bertsmith.predict(tmp_path / "out", data)] == pytest.approx(expected, abs=1e-3)


def test_classes_renamed_in_the_config_are_renamed_in_predictions(exported, tmp_path):
    config = shutil.copytree(exported, tmp_path / "copy") / "config.json"
    config.write_text(config.read_text().replace("animal", "beast"))
    assert bertsmith.load(config.parent).predict(["cat dog"])[0].label == "beast"


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(bertsmith.InputError, match="no model folder runs/typo"):
        bertsmith.load("runs/typo")


def test_the_home_folder_is_expanded(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    bertsmith.export(tuned, out="~/served")
    assert (tmp_path / "served/model.onnx").exists()


def test_an_interrupted_compression_leaves_the_tuned_model(encoder, table, tmp_path):
    with faults.before(faults.STEP, 1, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.build(table, out=tmp_path, method="prune", model=encoder, steps=0, compress_steps=8)
    assert bertsmith.evaluate(tmp_path, table).metrics["accuracy"] > 0.75
