"""compress with training: teachers, students, recipes, resuming and several processes."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
import yaml
from scipy.special import rel_entr

import bertsmith
from bertsmith import InputError
from bertsmith.compression import budget
from bertsmith.compression.distill import data as teachers
from bertsmith.flags import flag_name
from bertsmith.model.io.folder import open_model
from bertsmith.tasks.base import probabilities
from tests import faults, tiny
from tests.distributed.processes import Processes
from tests.runs.test_parallel import on_host, one_thread, weights, with_unit_head  # noqa: F401

ROUNDS = [
    {"heads": [3, 2, 2], "widths": [32, 32, 16], "steps": 5},
    {"heads": [2, 0, 1], "widths": [16, 0, 16], "hidden_size": 24, "steps": 7, "simulate_int8": True},
]
EVERY_RULE = {
    "weight_quantization": [{"modules": ["query", "word_emb"], "bits": 4, "start_bits": 6, "period": 1}],
    "activation_quantization": [{"modules": ["intermediate"], "static": True, "start": 1}],
    "sparse_pruning": [{"modules": ["key"], "keep": 0.5, "method": "snip_momentum", "block": "4x1", "end": 4}],
    "row_pruning": [{"modules": ["intermediate.dense"], "keep": 0.5, "method": "topk", "start": 2}],
    "head_pruning": [{"modules": ["attention.output.dense"], "keep": 0.5, "start": 3}],
}


def recipe(folder, **content):
    (path := folder / "given.yaml").write_text(yaml.safe_dump(content))
    return path


def lines(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def first_losses(model, data, out, **options):
    """Of a step on all rows, before any weight has changed."""
    bertsmith.compress(model, data, out=out, eval=data, steps=1, batch_size=1000, **options)
    return lines(out)[0]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_table(tmp_path_factory.mktemp("few") / "few.csv", tiny.rows(33, longest=20))


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """No head, another width and depth, and a tokenizer that adds a token."""
    folder = tmp_path_factory.mktemp("narrow")
    tiny.save(folder, kind=transformers.AutoModel, hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
    other = shutil.copytree(folder, folder.with_name("other-tokens"))
    settings = json.loads((other / "tokenizer.json").read_text())
    settings["post_processor"]["single"] += settings["post_processor"]["single"][-1:]
    (other / "tokenizer.json").write_text(json.dumps(settings))
    return folder, other


def test_the_terms_are_those_of_transformers_models(tuned, bert, few, tmp_path, monkeypatch):
    """Two teachers, one of which lists its labels in another order; unlabelled rows; several micro-batches."""
    monkeypatch.setattr(teachers, "BLOCK_EXAMPLES", 7)
    second = tiny.save(tmp_path / "second", "electra", id2label=dict(enumerate(tiny.LABELS[1:] + tiny.LABELS[:1])))
    labelled, more = tiny.rows(33, longest=20), [(f"my fig {'old ' * n}fox",) for n in range(9)]
    (tmp_path / "more.txt").write_text("".join(f"{text.strip()}\n" for (text,) in more))
    settings = {"temperature": 3, "hard_weight": [0.5, 9], "matches": [{"teacher": 3, "student": 1, "weight": 2}]}
    options = {"student": bert, "teacher": second, "unlabelled": tmp_path / "more.txt", "accumulate": 3}
    found = first_losses(tuned, few, tmp_path / "out", recipe=recipe(tmp_path, distillation=settings), **options)

    texts = [row[:1] for row in labelled] + more
    inputs = tiny.oracle_inputs(bert, texts)
    ours, theirs = (tiny.oracle(each)(**inputs, output_hidden_states=True) for each in (bert, tuned))
    uncalibrated = theirs.logits.detach().numpy() / open_model(tuned).manifest.logit_scale
    wanted = (uncalibrated + np.roll(tiny.oracle_logits(second, texts), 1, 1)) / 2
    divergences = rel_entr(probabilities(wanted / 3), (ours.logits / 3).softmax(1).detach().numpy())
    soft = 9 * divergences.sum(1).mean()
    hard = torch.nn.functional.cross_entropy(ours.logits[:33], torch.arange(33) % 3)
    hidden = (ours.hidden_states[1] - theirs.hidden_states[3])[inputs["attention_mask"] == 1].square().mean()
    expected = {"loss/soft": soft, "loss/hard": 0.5 * hard.item(), "loss/hidden_mse": 2 * hidden.item()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert found["loss"] == pytest.approx(sum(expected.values()), rel=1e-4)
    assert found["teacher_accuracy"] == np.mean(wanted[:33].argmax(1) == np.arange(33) % 3)


def test_a_layer_is_trained_alone_between_the_teachers_states(tuned, few, tmp_path):
    found = first_losses(tuned, few, tmp_path / "out", recipe=recipe(tmp_path, layers=[1, 2]), distill="layerwise")
    oracle, inputs = tiny.oracle(tuned), tiny.oracle_inputs(tuned, [row[:1] for row in tiny.rows(33, longest=20)])
    wanted = oracle(**inputs, output_hidden_states=True).hidden_states[2]
    del oracle.bert.encoder.layer[0]
    ours = oracle(**inputs, output_hidden_states=True).hidden_states[1]
    assert found["loss/layer"] == pytest.approx((ours - wanted)[inputs["attention_mask"] == 1].square().mean().item())
    before, after = open_model(tuned).with_layers([1, 2]).weights, open_model(tmp_path / "out").weights
    changed = {name[:17] for name in after if not after[name].equal(before[name])}
    assert changed - {"head.weight", "head.bias"} == {"encoder.layers.0."}  # the head is calibrated anew


@pytest.mark.parametrize("same_tokens", [True, False])
def test_any_student_learns_from_text_alone(tuned, narrow, unseen_table, tmp_path, same_tokens):
    (texts := tmp_path / "texts.txt").write_text("".join(f"{text}\n" for text, _ in tiny.rows(300)))
    student, out = narrow[not same_tokens], tmp_path / "out"
    result = bertsmith.compress(tuned, texts, out=out, student=student, test=unseen_table, steps=80, lr=4e-3)
    assert result.after.test_metrics["accuracy"] > 0.9
    assert (result.heads, result.layers, result.steps) == ((2, 2), None, 80)
    assert ("loss/hidden_mse" in lines(out)[-1], lines(out)[-1]["agreement"] > 0.9) == (same_tokens, True)
    assert tiny.oracle(out).config.hidden_size == 16
    assert (out / "recipe.yaml").read_text().startswith("# Give the same --student with it.")


@pytest.mark.parametrize(
    "loss", ["hidden_mse", "cosine", "pkd", "fsp", "nst", "attention_mse_pooled", "attention_ce_pooled"]
)
def test_every_match_trains_through_its_projection(tuned, narrow, few, tmp_path, loss):
    """Each trains alone, or another's gradient would drown its own, and on all rows, whose lengths set its floor."""
    given = recipe(tmp_path, distillation={"matches": [{"teacher": 3, "student": 2, "loss": loss}], "soft_weight": 0})
    options = {"student": narrow[0], "recipe": given, "eval": few, "batch_size": 1000, "steps": 30, "lr": 2e-3}
    bertsmith.compress(tuned, few, out=tmp_path / "out", **options)
    first, *_, last = lines(tmp_path / "out")
    assert last[f"loss/{loss}"] < first[f"loss/{loss}"]


@pytest.mark.pages
def test_the_search_saves_a_recipe_that_gives_the_same_model(tuned, table, tmp_path):
    result = bertsmith.compress(
        tuned, table, out=tmp_path / "a", method="prune", speedup=1000, steps=27, lr=1e-3, seed=3, temperature=3
    )
    # No clock gives such a speedup, so the rounds are the same on any machine.
    assert [each.steps for each in result.candidates] == [9, 15, 27]
    assert {line["round"]: line["step"] for line in lines(tmp_path / "a")} == {1: 9, 2: 15, 3: 27}
    assert result.candidates[-1].score == result.after.metrics["accuracy"]
    assert "round 3" in (tmp_path / "a/report.html").read_text()
    bertsmith.compress(tuned, table, out=tmp_path / "b", recipe=tmp_path / "a/recipe.yaml")
    for name in ("model.onnx", "model.safetensors", "recipe.yaml"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_refused_rounds_are_left_out_of_the_recipe(tuned, table, tmp_path, monkeypatch):
    verdicts = iter([True, False, True, False])
    monkeypatch.setattr("bertsmith.compression.constraint.AccuracyConstraint.accepts", lambda *_: next(verdicts))
    result = bertsmith.compress(tuned, table, out=tmp_path / "a", method="prune", steps=12)
    assert [(each.accepted, each.steps) for each in result.candidates] == [(True, 3), (False, 6), (True, 6), (False, 9)]
    bertsmith.compress(tuned, table, out=tmp_path / "b", recipe=tmp_path / "a/recipe.yaml")
    assert (tmp_path / "a/model.onnx").read_bytes() == (tmp_path / "b/model.onnx").read_bytes()


def test_training_recovers_what_pruning_lost(tuned, table, tmp_path):
    given = recipe(tmp_path, rounds=[{"heads": [0, 0, 1], "widths": [0, 0, 0], "hidden_size": 8}])
    without, trained = (
        bertsmith.compress(
            tuned, table, out=tmp_path / str(steps), recipe=given, distill="logits", steps=steps, lr=3e-3
        )
        for steps in (0, 60)
    )
    assert without.after.metrics["accuracy"] + 0.05 < trained.after.metrics["accuracy"]


def test_a_regressor_trains_alike_in_any_unit(encoder, tmp_path):
    given, found = recipe(tmp_path, rounds=ROUNDS, distillation={"mode": "hidden", "hard_weight": 1}), []
    for unit in (1, 2**-14):
        rows = [(text, repr(unit * (len(text) + 0.5))) for text, _ in tiny.rows(60)]
        data, out = tiny.write_table(tmp_path / f"{unit}.csv", rows), tmp_path / str(unit)
        bertsmith.build(data, out=out, model=encoder, steps=0, recipe=given, task="regression", eval=data)
        found.append([line["loss"] for line in lines(out)])
    assert len(found[0]) == 2 and found[1] == pytest.approx(found[0], rel=1e-3)


def test_rows_that_were_taught_no_longer_count_as_held_out(tuned, table, unseen_table, tmp_path):
    options = {"recipe": recipe(tmp_path, layers=[0]), "steps": 1}
    for name, more in (("same", {}), ("all", {"eval": unseen_table})):
        bertsmith.compress(tuned, table, out=tmp_path / name, **options | more)
    held_out = [open_model(each).manifest.held_out.rows for each in (tuned, tmp_path / "same", tmp_path / "all")]
    assert held_out[0] == held_out[1] != held_out[2] == []


def test_minutes_cover_the_whole_run(tuned, few, tmp_path, monkeypatch):
    """On a clock at which measuring the original takes 10 s, and a step 5 s."""
    monkeypatch.setattr(budget.Budget, "elapsed", 10.0)
    monkeypatch.setattr("bertsmith.compression.distill.trainer.step_seconds", lambda *_: 5.0)
    given = recipe(tmp_path, distillation={"mode": "hidden"})
    assert bertsmith.compress(tuned, few, out=tmp_path / "a", recipe=given, minutes=1).steps == 7
    assert bertsmith.compress(tuned, few, out=tmp_path / "b", recipe=given, minutes=0.3).steps == 0


def test_a_cleaned_folder_scores_alike_and_can_be_used_again(tuned, table, tmp_path):
    given, out = recipe(tmp_path, layers=[0, 2], **EVERY_RULE, training={"steps": 3, "batch_size": 8}), tmp_path / "a"
    result = bertsmith.compress(tuned, table, out=out, recipe=given, steps=8, eval_every=1, distill="full", lr=1e-3)
    assert (result.heads, result.widths, result.layers, result.steps) == ((2, 2), (32, 32), (0, 2), 8)
    assert json.loads((out / "run.json").read_text())["options"]["batch_size"] == 8
    assert result.metrics_before_cleaning == result.metrics_after_cleaning
    assert result.compressed.weights_bytes == pytest.approx((out / "model.safetensors").stat().st_size, rel=0.01)
    assert max(result.compressed.bits) < 32 and max(result.compressed.density) < 1
    assert bertsmith.evaluate(out, table).backend == "onnx"
    assert bertsmith.export(out, out=tmp_path / "onnx").relative_error < 0.05
    assert bertsmith.finetune(table, out=tmp_path / "tuned", model=out, steps=2).steps == 2
    assert (
        bertsmith.compress(out, table, out=tmp_path / "again", recipe=recipe(tmp_path, layers=[1]), steps=2).steps == 2
    )


def test_no_weights_are_best_before_the_last_technique(tuned, table, tmp_path, monkeypatch):
    offers = []
    monkeypatch.setattr("bertsmith.training.weights.Best.offer", lambda _, step, score: offers.append((step, score)))
    bertsmith.compress(tuned, table, out=tmp_path / "a", recipe=recipe(tmp_path, **EVERY_RULE), steps=6, eval_every=1)
    assert [step for step, score in offers if score > -np.inf] == [5, 6]


def test_a_smaller_vocabulary_still_gives_the_same_answers(tmp_path):
    model = tiny.save(tmp_path / "model")
    words = {word: index for index, word in enumerate([*tiny.WORDS[:4], "a", "b", "##a", "##b"])}
    words |= {"a" + "b" * n: 7 + n for n in range(1, len(tiny.WORDS) - 7)}
    transformers.BertTokenizer(vocab=words, mask_token="[UNK]").save_pretrained(model)
    data = tiny.write_table(tmp_path / "a.csv", [("abb " * n + "a" + "b" * 20, tiny.LABELS[n % 3]) for n in range(12)])
    given = recipe(tmp_path, rounds=[{"steps": 0}])
    result = bertsmith.compress(model, data, out=tmp_path / "out", recipe=given, vocab_size=10)
    assert (result.original.vocab_size, result.compressed.vocab_size) == (44, 10)
    before, after = (bertsmith.predict(each, data) for each in (model, tmp_path / "out"))
    assert [each.score for each in after] == pytest.approx([each.score for each in before], abs=1e-5)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (EVERY_RULE, {"steps": 4}, "only from step 4, and training would end after 4"),
        (EVERY_RULE | {"rounds": ROUNDS}, {"steps": 6}, "would end after 4"),
        ({"head_pruning": [{"modules": ["nothing"], "keep": 0.5}]}, {}, "nothing"),
        ({"rounds": [{"heads": [4, 4]}]}, {}, "one number for each layer"),
        ({"rounds": ROUNDS[::-1]}, {}, "round 2 has the heads"),
        ({"rounds": [{"hidden_size": 16}]}, {}, r"these work: \[32\]"),
        ({"rounds": [{"steps": 0}, {}]}, {}, "to all, or to none"),
        ({"layers": [0]}, {"student": "narrow", "steps": 0}, "needs steps"),
        ({"layers": [3]}, {}, "3"),
        ({"layers": [0]}, {"speedup": 2}, "exclude each other"),
        ({"layers": [0]}, {"teacher": "encoder"}, "no trained head"),
        ({"layers": [0]}, {"student": "narrow", "distill": "layerwise"}, "trains no head"),
        ({"rounds": ROUNDS}, {"distill": "layerwise"}, "as wide as"),
        ({"layers": [0]}, {"student": "other", "distill": "full"}, "other tokens"),
        ({"distillation": {"soft_weight": 0}}, {}, "weights are 0"),
    ],
)
def test_refusals_come_before_any_work(tuned, encoder, narrow, few, tmp_path, content, options, message):
    folders = {"encoder": encoder, "narrow": narrow[0], "other": narrow[1]}
    options = {name: folders.get(value, value) for name, value in options.items()}
    with pytest.raises(InputError, match=message):
        bertsmith.compress(tuned, few, out=tmp_path / "out", recipe=recipe(tmp_path, **content), **options)
    assert not list((tmp_path / "out").glob("*.json"))


def test_build_refuses_a_wrong_recipe_before_it_fine_tunes(encoder, few, tmp_path):
    given = recipe(tmp_path, **EVERY_RULE)
    with faults.before(faults.STEP, 1, faults.forbid), pytest.raises(InputError, match="would end after 2"):
        bertsmith.build(few, out=tmp_path / "out", model=encoder, recipe=given, compress_steps=2)


@pytest.fixture(scope="module")
def options(tuned, few, unseen_table, tmp_path_factory):
    """Cached logits, matches, labels and every rule. An epoch's last batch leaves one of two processes no row."""
    settings = {"mode": "full", "hard_weight": [0, 1]}
    given = recipe(tmp_path_factory.mktemp("recipe"), rounds=ROUNDS, distillation=settings, **EVERY_RULE)
    inputs = {"model": tuned, "data": few, "eval": unseen_table, "recipe": given, "teacher": tuned}
    return inputs | {"method": "prune", "batch_size": 8, "lr": 1e-3, "save_every": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    bertsmith.compress(**options, out=(out := tmp_path_factory.mktemp("whole")))
    return out


def flags(options):
    named = (word for name, value in list(options.items())[2:] for word in (flag_name(name), value))
    return ["compress", options["model"], options["data"], *named]


def assert_same_files(out, expected):
    assert {file.name for file in out.iterdir()} == {file.name for file in expected.iterdir()}
    for name in ("model.safetensors", "model.onnx", "metrics.jsonl", "recipe.yaml"):
        assert (out / name).read_bytes() == (expected / name).read_bytes()


@pytest.mark.parametrize(
    ("target", "call", "steps_left"),
    [
        (faults.STEP, 4, 10),
        ("bertsmith.compression.benchmark.throughputs", 1, 7),
        (faults.STEP, 11, 3),
        ("bertsmith.compression.output.write_recipe", 1, 0),
    ],
)
def test_a_killed_run_resumes_to_the_same_bits(options, whole, tmp_path, target, call, steps_left):
    assert faults.command(flags(options | {"out": tmp_path}), target, call, faults.kill)[0] == -signal.SIGKILL
    with faults.before(faults.STEP, steps_left + 1, faults.forbid):
        assert bertsmith.compress(**options, out=tmp_path).steps == 12
    assert_same_files(tmp_path, whole)


def test_a_resumed_search_keeps_what_the_clock_decided(tuned, few, tmp_path, caplog):
    options = {"out": tmp_path, "method": "prune", "max_drop": 100, "steps": 12, "save_every": 1}
    with faults.before(faults.STEP, 8, faults.interrupt), pytest.raises(KeyboardInterrupt) as raised:
        bertsmith.compress(tuned, few, **options)
    assert raised.value.__notes__ == ["The work so far is saved. To resume, run the same command again."]
    with (
        faults.before("bertsmith.compression.prune.latency.pass_seconds", 1, faults.forbid),
        faults.before(faults.STEP, 5, faults.forbid),
    ):
        assert [each.steps for each in bertsmith.compress(tuned, few, **options).candidates] == [3, 6, 9, 12]
    assert [line["step"] for line in lines(tmp_path)] == [3, 6, 9, 12]


def test_a_round_is_planned_anew_if_its_plan_is_damaged(tuned, few, tmp_path, monkeypatch):
    options = {"out": tmp_path, "method": "prune", "max_drop": 100, "steps": 8, "save_every": 1}
    with faults.before(faults.STEP, 1, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.compress(tuned, few, **options)
    (plan,) = (tmp_path / "checkpoints").glob("search-*")
    plan.write_bytes(plan.read_bytes()[:-9])
    monkeypatch.setattr("bertsmith.compression.search.NARROWING", 0)  # other shapes, as another timing could give
    assert bertsmith.compress(tuned, few, **options).steps == 8


def test_two_processes_end_as_one_does(options, tmp_path):
    """Without the rules, whose thresholds would turn a rounding error into another choice."""
    given = recipe(
        tmp_path,
        rounds=[each | {"simulate_int8": False} for each in ROUNDS],
        distillation={"mode": "full", "hard_weight": 1},
    )
    bertsmith.compress(**options | {"recipe": given}, out=tmp_path / "alone")
    with Processes(2) as two:
        first, second = two.run(on_host, "compress", tmp_path, options | {"recipe": given})
        ruled = two.run(on_host, "compress", tmp_path / "ruled", options | {"exchange": "signsgd"})[0]
        searched = two.run(on_host, "compress", tmp_path / "searched", options | {"recipe": None, "steps": 4})
    assert first == second and searched[0] == searched[1] and not list((tmp_path / "1").iterdir())
    assert ruled.metrics_before_cleaning == ruled.metrics_after_cleaning
    shared, alone = (with_unit_head(weights(tmp_path / each)) for each in ("0/out", "alone"))
    torch.testing.assert_close(shared, alone, atol=2e-4, rtol=0)
    assert lines(tmp_path / "0/out") == [pytest.approx(line, rel=1e-3) for line in lines(tmp_path / "alone")]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_rule_on_a_gpu(options, tmp_path, precision):
    result = bertsmith.compress(**options | {"device": "cuda", "precision": precision}, out=tmp_path)
    assert result.metrics_before_cleaning == pytest.approx(result.metrics_after_cleaning, abs=0.02)
