"""With no option given, validation rows are unseen, rare classes count, and a useless model is called one."""

import csv
import json

import numpy as np
import pytest
from sklearn.metrics import f1_score

import bertsmith
from bertsmith.cli import main
from tests import tiny


def texts(count, seed=0, words=tiny.FILLERS + tiny.UNUSED):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(words, 7)) for _ in range(count)]


def held_out(folder, table):
    with table.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    held = json.loads((folder / "bertsmith.json").read_text())["held_out"]["rows"]
    return [rows[row] for row in held], [row for number, row in enumerate(rows) if number not in held]


def fraud_rows(common, rare, seed=0):
    frauds = [(text, "fraud") for text in texts(rare, seed + 100, ["cat", "dog", "fox", "the"])]
    return [(text, "other") for text in texts(common, seed)] + frauds


@pytest.fixture
def tune(encoder, tmp_path):
    def run(rows, name="model", header=("text", "label"), **options):
        table = tiny.write_table(tmp_path / f"{name}.csv", rows, header)
        result = bertsmith.finetune(table, out=tmp_path / name, **{"model": encoder, "steps": 0} | options)
        return result, tmp_path / name, table

    return run


def test_a_rare_class_is_learned_and_validated_and_its_f1_is_reported(tune):
    result, model, table = tune(fraud_rows(990, 10), steps=60, lr=2e-3, head_init="random")
    assert [label for _, label in held_out(model, table)[0]].count("fraud") == 3
    assert (result.positive_label, result.metrics["f1"], result.beats_constant) == ("fraud", 1, True)
    new = fraud_rows(200, 20, seed=5)
    predicted = [each.label for each in bertsmith.load(model).predict([text for text, _ in new])]
    assert f1_score([label for _, label in new], predicted, pos_label="fraud") > 0.9


@pytest.mark.parametrize(("rare", "common", "positive"), [("no", "Yes", "Yes"), ("0", "1", "1"), ("a", "b", "a")])
def test_binary_f1_is_of_the_positive_class_or_else_of_the_rarer(tune, tmp_path, capsys, rare, common, positive):
    def rows(first, second, seed):
        return list(zip(texts(first + second, seed), [rare] * first + [common] * second, strict=True))

    _, model, _ = tune(rows(40, 60, seed=0))
    new = rows(50, 20, seed=1)  # the other class is the rarer here, which must not change what f1 means
    table = tiny.write_table(tmp_path / "new.csv", new)
    predicted = [each.label for each in bertsmith.load(model).predict([text for text, _ in new])]
    expected = f1_score([label for _, label in new], predicted, pos_label=positive)
    assert bertsmith.evaluate(model, table).metrics["f1"] == pytest.approx(expected)
    main(["evaluate", str(model), str(table)])
    assert f"f1 of {positive}" in capsys.readouterr().out


@pytest.mark.pages
def test_a_model_that_is_no_better_than_a_constant_is_a_failure_first_of_all(encoder, tmp_path, capsys):
    # The tokenizer knows every word, and all are in every row, so a bag of them says nothing of the label.
    rows = [(text, "fraud" if number < 10 else "other") for number, text in enumerate(texts(400))]
    table, out = tiny.write_table(tmp_path / "train.csv", rows), tmp_path / "out"
    (recipe := tmp_path / "recipe.yaml").write_text("rounds: [{steps: 0}]\nint8: false\n")
    main(f"build {table} --model {encoder} --out {out} --steps 0 --recipe {recipe}".split())
    assert capsys.readouterr().out.startswith("Failed: the model is no better than")
    result = json.loads((out / "run.json").read_text())["result"]
    assert not (result["target_met"] or result["after"]["beats_constant"] or result["finetune"]["beats_constant"])
    assert "<h1>Failed" in (out / "report.html").read_text()


def test_compression_keeps_the_recall_of_a_rare_class(tune, tmp_path):
    _, model, table = tune(fraud_rows(990, 10), steps=60, lr=2e-3, head_init="random")
    result = bertsmith.compress(model, table, out=tmp_path / "small", method="prune", max_drop=1, steps=0)
    assert result.rare_classes == {"fraud": (3, 1, 1)}
    # Half are plain, and half have as many other words as those that mark them, which puts them on the boundary.
    frauds = [text for text, _ in fraud_rows(0, 200, seed=9)]
    frauds += [f"cat dog fox cat dog fox {text}" for text in texts(200, seed=9)]
    before, after = (
        np.mean([each.label == "fraud" for each in bertsmith.load(folder).predict(frauds)])
        for folder in (model, tmp_path / "small")
    )
    assert after > before - 0.1


@pytest.mark.parametrize("copy", [str.capitalize, lambda text: text.replace(" ", "  "), lambda text: f"{text} the"])
def test_copies_that_the_tokenizer_cannot_tell_apart_stay_on_one_side(tune, copy):
    rows = [(text, "ab"[number % 2]) for number, text in enumerate(texts(100))]
    _, model, table = tune(rows + [(copy(text), label) for text, label in rows], max_length=9)
    held, _ = held_out(model, table)
    assert held and sorted(copy(text) for text, _ in held[: len(held) // 2]) == sorted(
        text for text, _ in held[len(held) // 2 :]
    )


def test_the_same_rows_are_held_out_of_a_file_in_another_order(tune):
    rows = tiny.rows(300)
    first, second = (held_out(*tune(each, name)[1:])[0] for name, each in (("a", rows), ("b", rows[::-1])))
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize("seed", [0, 1])
def test_training_on_holds_out_no_row_that_was_trained_on(tune, seed):
    rows = [(text, "ab"[number % 2]) for number, text in enumerate(texts(400))]
    _, first, table = tune(rows, "first")
    _, second, longer = tune([("cat dog", "a"), *rows], "second", model=first, seed=seed)
    held = held_out(second, longer)[0]
    assert len(held) >= 15
    assert not {text for text, _ in held} & {text for text, _ in held_out(first, table)[1]}


def test_evaluate_says_how_many_rows_were_trained_on_and_scores_the_others(tune, tmp_path, caplog):
    rows = [(text, "ab"[number % 2]) for number, text in enumerate(texts(400))]
    tuned, model, table = tune(rows)
    again = bertsmith.evaluate(model, table)
    assert (again.trained_on, again.unseen_metrics) == (360, tuned.metrics)
    assert "was trained on about 360 of 400 rows" in caplog.text

    new = [(text, "ab"[number % 2]) for number, text in enumerate(texts(200, seed=3))]
    assert bertsmith.evaluate(model, tiny.write_table(tmp_path / "new.csv", new)).trained_on == 0
    mixed = tiny.write_table(tmp_path / "mixed.csv", new + held_out(model, table)[1][:100])
    assert bertsmith.evaluate(model, mixed).trained_on == pytest.approx(100, abs=20)


def test_a_regressor_keeps_the_weights_with_the_lowest_error(tune, tmp_path):
    prices = {"animal": 1e5, "colour": 5e5, "fruit": 2e6}
    rows = [(text, prices[label] + number) for number, (text, label) in enumerate(tiny.rows(300))]
    start, _, _ = tune(rows, "start", task="regression")
    result, model, _ = tune(rows, task="regression", steps=12, eval_every=1, lr=1e-2)
    logged = [json.loads(line)["rmse"] for line in (model / "metrics.jsonl").read_text().splitlines()]
    assert result.metrics["rmse"] == pytest.approx(min(start.metrics["rmse"], *logged), rel=1e-4)


def test_the_threshold_of_several_labels_is_tuned_and_lies_in_the_logits(tune, tmp_path):
    # Each topic has four labels, of which a row gets one at random: none is ever as likely as a half.
    rng = np.random.default_rng(0)
    rows = [(text, f"{label}{rng.integers(4)}") for text, label in tiny.rows(600)]
    result, model, _ = tune(rows, task="multilabel", steps=60, lr=2e-3)
    assert result.metrics["f1"] > 0.3 and result.beats_constant
    logits = tiny.oracle_logits(model, [(text,) for text, _ in rows[:100]])
    assert (logits > 0).any(1).mean() > 0.9


def test_a_built_model_knows_which_rows_it_was_not_trained_on(encoder, table, tmp_path):
    bertsmith.build(table, out=tmp_path, model=encoder, steps=0, method="prune", compress_steps=1, speedup=1)
    held, trained = held_out(tmp_path, table)
    result = bertsmith.evaluate(tmp_path, table)
    assert held and result.trained_on == len(trained) and result.unseen_metrics
