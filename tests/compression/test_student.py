"""Students and cascades, through the public verbs and the files that they write."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
import yaml

import bertsmith
from bertsmith import InputError
from bertsmith.compression.student import vectors
from bertsmith.compression.student.deferral import SHARES, Deferral, ExpectedLosses, has_unseen_entities
from bertsmith.compression.student.search import StudentSearch
from bertsmith.data.tokens import Tokens
from bertsmith.inference.manifest import read_manifest
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.classification.task import Classification
from tests import faults, tiny

TASKS = ["classification", "multilabel", "regression", "tagging"]
TEXTS = [text for text, _ in tiny.rows(120, seed=3, longest=14)]
QUICK = {"steps": 60, "edited_tokens": 10_000}


def write_data(folder, task, count=400, seed=0):
    rows = tiny.rows(count, seed)
    if task == "tagging":
        lines = (
            "".join(f"{w} {'B-' + kind if w in tiny.TOPICS[kind] else 'O'}\n" for w in t.split()) for t, kind in rows
        )
        (path := folder / "train.conll").write_text("\n".join(lines))
        return path
    label = {
        "classification": lambda text, kind: kind,
        "multilabel": lambda text, kind: kind + "|old" * ("old" in text),
        "regression": lambda text, kind: 1000.5 * tiny.LABELS.index(kind) + len(text),
    }[task]
    return tiny.write_table(folder / "train.csv", [(text, label(text, kind)) for text, kind in rows])


@pytest.fixture(scope="module")
def teachers(encoder, tmp_path_factory):
    made = {}

    def teacher(task):
        if task not in made:
            folder = tmp_path_factory.mktemp(task)
            made[task] = folder / "teacher", write_data(folder, task)
            bertsmith.finetune(made[task][1], out=made[task][0], model=encoder, steps=100, lr=2e-3)
        return made[task]

    return teacher


def replay(model, data, out, int8=False, **student):
    """Compress by a recipe, so that no clock decides anything."""
    recipe = out.with_suffix(".yaml")
    recipe.write_text(yaml.safe_dump({"student": QUICK | student, "int8": int8}))
    return bertsmith.compress(model, data, out=out, recipe=recipe)


def graph_logits(folder, texts, side="right"):
    """As a server without bertsmith gets them: one padded batch, and the real tokens' logits for a tagger."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(texts, padding=True, padding_side=side, return_tensors="np", return_token_type_ids=True)
    (logits,) = session.run(["logits"], {each.name: inputs[each.name] for each in session.get_inputs()})
    return [
        row[mask == 1] if row.ndim == 2 else row for row, mask in zip(logits, inputs["attention_mask"], strict=True)
    ]


def numbers(answers):
    return [float(each) for each in re.findall(r"(?<=[=\[ ])-?\d+\.\d+(?:e-?\d+)?", repr(answers))]


@pytest.mark.parametrize("task", TASKS)
def test_a_student_learns_each_task_and_torch_answers_as_its_graph(teachers, tmp_path, task):
    result = replay(*teachers(task), tmp_path / "small", steps=250, layers=2)
    assert (result.method, result.deferred) == ("student", 0)
    assert result.after.metrics[result.drop_metric] > result.before.metrics[result.drop_metric] - 0.05 > 0.7
    graph, weights = (bertsmith.load(tmp_path / "small", backend=each).predict(TEXTS) for each in ("onnx", "torch"))
    assert numbers(graph) == pytest.approx(numbers(weights), rel=0.01, abs=0.01) and numbers(graph)
    assert b"MultiHeadAttention" not in (tmp_path / "small/model.onnx").read_bytes()


@pytest.mark.parametrize("task", TASKS)
def test_a_cascade_gives_each_row_the_students_or_the_encoders_answer_whatever_its_batch(teachers, tmp_path, task):
    teacher, data = teachers(task)
    result = replay(teacher, data, tmp_path / "cascade", deferred=0.3)
    replay(teacher, data, tmp_path / "student")
    bertsmith.export(teacher, out=tmp_path / "encoder")
    assert (result.method, result.deferred) == ("cascade", pytest.approx(0.3, abs=0.08))

    cascade, student, encoder = (graph_logits(tmp_path / name, TEXTS) for name in ("cascade", "student", "encoder"))
    both, alone, whole = (read_manifest(tmp_path / name) for name in ("cascade", "student", "encoder"))
    factors = both.student.spec.logit_scale / alone.student.spec.logit_scale, both.logit_scale / whole.logit_scale
    same = [
        [np.allclose(one, factor * other, rtol=1e-4, atol=1e-3) for one, other in zip(cascade, each, strict=True)]
        for each, factor in zip((student, encoder), factors, strict=True)
    ]
    assert np.logical_xor(*same).all() and 0.05 < np.mean(same[1]) < 0.9

    alone = [graph_logits(tmp_path / "cascade", [text])[0] for text in TEXTS[:12]]
    for other in (alone, graph_logits(tmp_path / "cascade", TEXTS, side="left")):
        np.testing.assert_allclose(np.concatenate(other), np.concatenate(cascade[: len(other)]), rtol=1e-4, atol=1e-3)
    graph, weights = (bertsmith.load(tmp_path / "cascade", backend=each).predict(TEXTS) for each in ("onnx", "torch"))
    assert numbers(graph) == pytest.approx(numbers(weights), rel=0.01, abs=0.01)


def test_a_cascade_of_any_family_has_the_inputs_and_the_output_of_its_encoder(family_folder, table, tmp_path):
    replay(family_folder, table, tmp_path / "cascade", int8=True, deferred=0.2, steps=5)
    bertsmith.export(family_folder, out=tmp_path / "encoder")
    cascade, encoder = (onnx.load(tmp_path / name / "model.onnx").graph for name in ("cascade", "encoder"))
    assert (cascade.input, cascade.output) == (encoder.input, encoder.output)
    assert len(bertsmith.load(tmp_path / "cascade").predict(TEXTS)) == len(TEXTS)


def test_the_students_two_kinds_of_product_give_the_same_logits(teachers, tmp_path):
    teacher, data = teachers("classification")
    for name, int8 in (("integers", True), ("floats", False)):
        recipe = {"student": QUICK | {"int8": int8}, "rounds": [{"steps": 0}]}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        assert bertsmith.compress(teacher, data, out=tmp_path / name, recipe=tmp_path / "recipe.yaml").int8 == int8
    np.testing.assert_allclose(*(graph_logits(tmp_path / name, TEXTS) for name in ("integers", "floats")), atol=1e-3)


def test_a_student_reads_past_the_encoders_length_and_the_folder_keeps_that_encoder(teachers, tmp_path):
    teacher, data = teachers("classification")
    replay(teacher, data, small := tmp_path / "small", steps=250)
    late = ["the old " * 200 + f"{word} " * 400 for word in ("cat dog", "red blue", "pear fig")]
    assert [each.label for each in bertsmith.load(small, max_length=5000).predict(late)] == tiny.LABELS
    assert json.loads((small / "bertsmith.json").read_text())["format_version"] == 3

    bertsmith.export(small, out=tmp_path / "exported")
    bertsmith.finetune(data, model=small, out=tmp_path / "tuned", steps=0)
    expected = numbers(bertsmith.load(teacher).predict(TEXTS + late))
    for name in ("exported", "tuned"):
        assert numbers(bertsmith.load(tmp_path / name).predict(TEXTS + late)) == pytest.approx(expected, abs=1e-4)
    bertsmith.compress(teacher, data, out=small, method="prune", speedup=1, steps=0, overwrite=True)
    assert not (small / "student.safetensors").exists()


def test_a_student_needs_no_labels_and_learns_from_unlabelled_text(teachers, unseen_table, tmp_path, caplog):
    (few := tmp_path / "few.txt").write_text("\n".join(text for text, kind in tiny.rows(90) if kind == "animal"))
    (more := tmp_path / "more.txt").write_text("\n".join(text for text, _ in tiny.rows(300, seed=9)))
    teacher, _ = teachers("classification")
    result = bertsmith.compress(teacher, few, out=tmp_path / "small", method="student", unlabelled=more, steps=200)
    assert (result.method, result.after.metrics) == ("student", {})
    assert bertsmith.evaluate(tmp_path / "small", unseen_table).metrics["accuracy"] > 0.95


def test_in_a_large_vocabulary_tokens_share_rows(teachers, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "MOST_ROWS", 30)
    monkeypatch.setattr(vectors, "MOST_STAND_INS", 20)
    replay(*teachers("classification"), tmp_path / "small")
    texts = [f"{word} cat" for word in tiny.UNUSED]
    graph, weights = (bertsmith.load(tmp_path / "small", backend=each).predict(texts) for each in ("onnx", "torch"))
    assert numbers(graph) == pytest.approx(numbers(weights), abs=1e-3)
    assert len(set(numbers(graph))) > 1
    assert json.loads((tmp_path / "small/bertsmith.json").read_text())["student"]["spec"]["rows"] == 30


def test_the_search_writes_a_recipe_that_gives_the_same_file(teachers, tmp_path):
    teacher, data = teachers("classification")
    result = bertsmith.compress(teacher, data, out=tmp_path / "searched", method="cascade", steps=80, max_drop=5)
    assert result.method == "cascade" and result.target_met and 0 < result.deferred < 0.3
    assert [point.deferred for point in result.cascade_curve] == sorted(
        point.deferred for point in result.cascade_curve
    )
    bertsmith.compress(teacher, data, out=tmp_path / "again", recipe=tmp_path / "searched/recipe.yaml")
    assert (tmp_path / "again/model.onnx").read_bytes() == (tmp_path / "searched/model.onnx").read_bytes()


def test_auto_ships_nothing_slower_than_the_original(teachers, tmp_path):
    result = bertsmith.compress(*teachers("classification"), out=tmp_path, steps=20, max_drop=20)
    assert result.speedup >= 1 and result.target_met


def test_no_work_follows_a_student_that_is_too_slow_for_the_target(teachers, tmp_path):
    result = bertsmith.compress(*teachers("classification"), out=tmp_path, steps=20, speedup=5000)
    assert (result.steps, result.target_met) == (20, False)


@pytest.mark.parametrize("steps", [None, 10])
def test_long_rows_get_a_round_of_pruning_only_for_a_given_length(teachers, tmp_path, monkeypatch, steps):
    limits = {"SHARE_FOR_PRUNING": 0, "SHARE_FOR_PRUNING_SEARCH": 2, "MOST_STEP_TOKENS": 1}
    for name, value in limits.items():
        monkeypatch.setattr(f"bertsmith.compression.student.search.{name}", value)
    monkeypatch.setattr("bertsmith.compression.student.search.given_steps", lambda *_: 10)
    monkeypatch.setattr("bertsmith.compression.student.plan.given_steps", lambda *_: 10)
    result = bertsmith.compress(*teachers("classification"), out=tmp_path, max_drop=5, steps=steps)
    assert any("pruned" in each.name for each in result.candidates) == bool(steps)


def test_a_students_recipe_becomes_a_cascade_with_the_encoder_of_its_curve(teachers, tmp_path):
    teacher, data = teachers("classification")
    bertsmith.compress(teacher, data, out=tmp_path / "alone", method="student", steps=20)
    recipe = yaml.safe_load((tmp_path / "alone/recipe.yaml").read_text())
    recipe["student"]["deferred"] = 0.2
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = bertsmith.compress(teacher, data, out=tmp_path / "cascade", recipe=path)
    assert (result.method, result.int8, result.steps) == ("cascade", True, 20)


@pytest.mark.parametrize("step", [1, 25, 43], ids=["first step", "student", "pruning"])
def test_a_stopped_build_resumes_to_the_same_file(encoder, table, tmp_path, step):
    recipe = {"student": {"steps": 30, "edited_tokens": 10_000, "deferred": 0.2}, "int8": True}
    (path := tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(recipe | {"rounds": [{"heads": [2, 2, 2], "steps": 6}]})
    )
    options = {"model": encoder, "steps": 10, "save_every": 2, "recipe": path}
    bertsmith.build(table, out=tmp_path / "whole", **options)
    with faults.before(faults.STEP, step + 10 * (step == 1), faults.crash), pytest.raises(SystemError):
        bertsmith.build(table, out=tmp_path / "resumed", **options)
    bertsmith.build(table, out=tmp_path / "resumed", **options)
    for name in ("model.onnx", "student.safetensors", "metrics.jsonl"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_text": 1}, "two texts of a pair"),
        ({"compress_steps": 0}, "needs steps"),
        ({"vocab_size": 30}, "--vocab-size"),
    ],
)
def test_a_student_that_cannot_be_is_refused_before_any_training(encoder, table, tmp_path, options, message):
    with faults.before(faults.STEP, 1, faults.forbid), pytest.raises(InputError, match=message):
        bertsmith.build(table, out=tmp_path / "out", model=encoder, method="student", **options)
    assert not list(Path(tmp_path).glob("out/*"))


@pytest.mark.parametrize("rows", [200, 2000])
def test_the_deferred_share_keeps_the_drop_on_new_rows_with_few_validation_rows(rows):
    """In a made-up world where the student loses 5 points, mostly on its doubtful rows, the true drop is known."""
    rng, task, drops = np.random.default_rng(0), Classification(["a", "b"]), []
    for _ in range(60):
        ranks, truth, at = rng.random(rows), rng.integers(2, size=rows), np.arange(rows)
        differs, teacher_wins = rng.random(rows) < 0.7 * np.exp(-10 * ranks), rng.random(rows) < 6 / 7
        teacher, student = (np.eye(2)[truth ^ (differs & wrong)] for wrong in (~teacher_wins, teacher_wins))
        deferral = Deferral(task, Dataset(Tokens(at, at, np.ones_like(at)), at, truth), teacher, student, 1 - ranks)
        share = next(each for each in SHARES if deferral.estimated_drop(each, 0) <= 0.01)
        drops.append(0.05 * np.exp(-10 * share))
    assert 0.004 < np.mean(drops) < 0.01 and np.quantile(drops, 0.9) < 0.016


def test_held_out_texts_set_the_threshold_and_the_drop_in_place_of_the_validation_rows():
    doubts = np.linspace(1, 0, 1000)
    held_out = ExpectedLosses(0.5 * (doubts > 0.9), doubts, np.where(doubts > 0.9, 3, 1))
    deferral = Deferral(None, None, None, None, np.array([0.99, 0.93, 0.5]), unlabelled=held_out)
    drops = [deferral.estimated_drop(share, 0.01) for share in (0, 0.05, 0.2)]
    assert drops == pytest.approx([0.05, 0.025 + 0.005, 0.01])
    assert deferral.deferred_rows(0.05).tolist() == [0] and deferral.token_share(0.05) == 150 / 1200


def test_few_validation_rows_get_help_from_unlabelled_texts_that_no_student_sees(teachers, tmp_path, monkeypatch):
    (more := tmp_path / "more.txt").write_text("\n".join([text for text, _ in tiny.rows(2500, seed=9)] * 2))
    seen, train = [], StudentSearch._train
    monkeypatch.setattr(StudentSearch, "_train", lambda *args: seen.append(args) or train(*args))
    compress = partial(bertsmith.compress, *teachers("classification"), unlabelled=more)
    result = compress(out=tmp_path / "searched", method="cascade", steps=80)
    ((search, _, data, _),) = seen
    held, trained = (
        {each.take([at]).ids.tobytes() for at in range(len(each))} for each in (search._held_out.tokens, data.real)
    )
    assert result.held_out_texts == len(held) >= 300 and len(trained) > 4 * len(held) and not held & trained
    assert result.target_met and 0 < result.deferred < 1 / len(search._data.tokens)
    assert f"of {len(held)} held-out texts" in (tmp_path / "searched/README.md").read_text()
    compress(out=tmp_path / "again", recipe=tmp_path / "searched/recipe.yaml")
    assert (tmp_path / "again/model.onnx").read_bytes() == (tmp_path / "searched/model.onnx").read_bytes()


def test_texts_of_another_kind_do_not_judge_a_student(teachers, tmp_path, caplog):
    texts = np.random.default_rng(0).choice(tiny.UNUSED, (2000, 6))
    (more := tmp_path / "more.txt").write_text("\n".join(map(" ".join, texts)))
    result = bertsmith.compress(
        *teachers("classification"), unlabelled=more, out=tmp_path / "o", method="student", steps=5
    )
    assert not result.held_out_texts and "those alone decide" in caplog.text


def test_a_loss_on_unseen_names_counts_though_gains_on_seen_ones_hide_it():
    at, truth = np.arange(3000), np.zeros(3000, int)
    unseen, doubtful = at % 10 == 0, at < 600
    teacher_wrong, student_wrong = doubtful & (at % 10 == 1), doubtful & unseen
    logits = (np.eye(2)[wrong.astype(int)] for wrong in (teacher_wrong, student_wrong))
    blind = Deferral(Classification(["a", "b"]), Dataset(Tokens(at, at, np.ones_like(at)), at, truth), *logits, -at)
    aware = replace(blind, unseen=np.flatnonzero(unseen))
    assert blind.estimated_drop(0, 0) < 0.01
    assert aware.estimated_drop(0, 0) == pytest.approx(0.2 / 3, abs=0.01)
    assert aware.estimated_drop(0.3, 0) < 0.01


@pytest.mark.parametrize(("share", "deferred"), [(0.1, 1), (0.2, 5), (0.5, 5), (0.6, 6), (0.7, 10)])
def test_rows_of_the_same_doubt_lie_clear_of_the_threshold_on_one_side(share, deferred):
    doubts = np.array([0.9, 0.5, 0.5, 0.5, 0.5000001, 0.3, 0.1, 0.1, 0.1, 0.1], np.float32)
    deferral = Deferral(None, None, None, None, doubts)
    assert len(deferral.deferred_rows(share)) == deferred
    assert np.abs(doubts - deferral.threshold(share)).min() > 0.09


@pytest.mark.parametrize(("int8_speedup", "ships_int8"), [(0.9, True), (0.2, False)])
def test_a_cascade_defers_to_int8_unless_fp32_is_much_faster(teachers, tmp_path, monkeypatch, int8_speedup, ships_int8):
    def throughputs(original, candidate, tokens):
        return [1.0, 1000.0 if candidate.batch_tokens > original.batch_tokens else int8_speedup]

    monkeypatch.setattr("bertsmith.compression.student.search.serving_throughputs", throughputs)
    options = {"method": "cascade", "steps": 20, "max_drop": 2}
    bertsmith.compress(*teachers("classification"), out=tmp_path / "out", **options)
    assert yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())["int8"] == ships_int8


def test_only_sentences_with_an_entitys_word_that_training_lacks_count_as_unseen():
    def sentences(*rows):
        """A word is its ids and its tag. 1 and 2 open and close a row."""
        ids = [np.array([1, *(piece for word, _ in row for piece in word), 2], np.int32) for row in rows]
        starts = [[False, *(not at for word, _ in row for at in range(len(word))), False] for row in rows]
        flat = np.concatenate(ids)
        tokens = Tokens(flat, 0 * flat, np.array(list(map(len, ids))), np.concatenate(starts))
        return Dataset(tokens, np.arange(len(rows)), np.array([tag for row in rows for _, tag in row]))

    the, name, longer_name, number = ((5,), 0), ((6, 7), 1), ((6, 7, 8), 1), ((9,), 0)
    validation = sentences([name, the], [the, longer_name], [the, number], [((6,), 1), the])
    assert has_unseen_entities(validation, sentences([the, name])).tolist() == [False, True, False, True]
