import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

import bertsmith
from bertsmith.data.batching import Shuffle
from bertsmith.kernels import dropout
from bertsmith.tasks.classification.task import Classification
from tests import tiny

ROWS = tiny.rows(44, longest=30)  # the last batch of an epoch is short
PLAIN = {
    "clip": 0.3,
    "head_init": "random",
    "dropout": 0,
    "label_smoothing": 0,
    "batch_size": 8,
    "lr": 1e-3,
    "eval_every": 1000,
}


@pytest.fixture
def run(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr("bertsmith.finetuning.calibration.fit_scale", lambda *_: 1.0)  # a plain loop has none
    data = tiny.write_table(tmp_path / "train.csv", ROWS)

    def finetune(name, **options):
        defaults = {"model": encoder, "eval": data, "device": "cpu"}
        result = bertsmith.finetune(data, out=tmp_path / name, **PLAIN | defaults | options)
        return result, load_file(tmp_path / name / "model.safetensors")

    return finetune


def assert_same_weights(ours, theirs, atol=2e-5):
    # A key's bias cancels in the softmax. Its gradient is rounding noise, which Adam scales up.
    ours, theirs = (
        {k: v for k, v in each.items() if not re.search(r"(key|k_lin|attn\.k)\.bias", k)} for each in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


def plain_loop(folder, steps, layer_decay=1.0, smoothing=0.0):
    model, groups = tiny.oracle(folder), []
    for name, parameter in model.named_parameters():
        layer = re.search(r"layer\.(\d)", name)
        depth = 3 - int(layer[1]) if layer else 4 if "embeddings" in name else 0
        decay = 0 if re.search("bias|norm", name.lower()) else 0.5
        groups.append({"params": [parameter], "lr": 1e-3 * layer_decay**depth, "weight_decay": decay})
    optimizer = torch.optim.AdamW(groups)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    inputs = tiny.oracle_inputs(folder, [row[:1] for row in ROWS])
    targets, norms = torch.tensor([tiny.LABELS.index(label) for _, label in ROWS]), []
    for step in range(steps):
        rows = torch.tensor(Shuffle(len(ROWS), 8, seed=0).batch(step))
        logits = model(**{name: tensor[rows] for name, tensor in inputs.items()}).logits
        cross_entropy(logits, targets[rows], label_smoothing=smoothing).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), PLAIN["clip"]))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert max(norms) > PLAIN["clip"]
    return model.state_dict()


@pytest.mark.parametrize(
    ("given", "factor"), [({}, 20), ({"lr": 1e-3}, 1), ({"head_init": "probe"}, 10), ({"from_scratch": True}, 1)]
)
def test_a_new_head_at_the_default_rate_learns_faster_than_the_encoder(run, monkeypatch, given, factor):
    monkeypatch.setattr("bertsmith.training.weights.Best.restore", lambda _: None)
    options = {"lr": None, "warmup": 0, "weight_decay": 0, "clip": 0, "patience": 1} | given
    (_, start), (_, end) = run("start", steps=0, **options), run("end", steps=1, **options)
    names = "classifier.weight", "bert.pooler.dense.weight"
    head, pooler = ((end[name] - start[name]).abs().max() for name in names)  # Adam's first step is its rate
    assert head / pooler == pytest.approx(factor, rel=0.01)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_twenty_steps_equal_a_plain_loop(run, tmp_path, family):
    start = tiny.save(tmp_path / "encoder", family, kind=transformers.AutoModel)
    run("start", model=start, steps=0)
    _, weights = run("end", model=start, steps=20, weight_decay=0.5)
    assert_same_weights(weights, plain_loop(tmp_path / "start", 20))


def test_layer_decay_and_smoothing_equal_a_plain_loop(run, tmp_path):
    run("start", steps=0)
    _, weights = run("end", steps=20, weight_decay=0.5, layer_decay=0.6, label_smoothing=0.1)
    assert_same_weights(weights, plain_loop(tmp_path / "start", 20, layer_decay=0.6, smoothing=0.1))


def test_accumulation_changes_nothing(run, monkeypatch):
    _, whole = run("whole", steps=12)
    assert_same_weights(run("five", steps=12, accumulate=5)[1], whole)
    monkeypatch.setattr("bertsmith.training.job.PASS_TOKENS", 40)
    assert_same_weights(run("automatic", steps=12)[1], whole)


def test_the_seed_fixes_the_run_and_the_callers_generator_is_left_alone(run):
    state = torch.get_rng_state()
    first, again, other = (run(f"run{n}", steps=4, dropout=0.2, seed=seed)[1] for n, seed in enumerate((1, 1, 2)))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.allclose(first["classifier.weight"], other["classifier.weight"])


def test_dropout_masks_differ_between_steps_and_layers(run, monkeypatch):
    masks, drawn = [], dropout.Mask.draw
    monkeypatch.setattr(dropout.Mask, "draw", lambda rate: masks.append(drawn(rate)) or masks[-1])
    run("out", steps=3, dropout=0.2, batch_size=1)
    per_step = 1 + 3 * 3  # the embeddings; then scores, attention output and feed-forward output in each layer
    dropped = [tuple((dropout._masked(torch.ones(4000), mask) == 0).tolist()) for mask in masks if mask.threshold]
    assert len(dropped) == len(set(dropped)) == 3 * per_step  # and none in evaluation
    assert np.mean(dropped) == pytest.approx(0.2, abs=0.005)


def test_the_best_weights_are_kept(run, monkeypatch):
    steady = {"schedule": "constant", "warmup": 0, "weight_decay": 0.5}
    _, after_four = run("four", steps=4, **steady)
    scores = iter([0.5, 0.9, 0.7, 0.8, 0.9])
    monkeypatch.setattr(Classification, "validation_score", lambda *_: next(scores))
    result, kept = run("eight", steps=8, eval_every=2, **steady)
    assert (result.steps, result.best_step) == (8, 4)
    torch.testing.assert_close(kept, after_four, atol=0, rtol=0)


def test_frozen_layers_stay_as_they_were(run):
    start, end = run("start", steps=0)[1], run("end", steps=5, freeze=2)[1]
    unchanged = {name for name in start if torch.equal(start[name], end[name]) and "key.bias" not in name}
    assert unchanged == {
        name for name in start if re.search(r"embeddings|layer\.[01]", name) and "key.bias" not in name
    }


def test_frozen_layers_are_kept_only_for_a_second_epoch_and_give_the_same_weights(run, monkeypatch, caplog):
    caplog.set_level("INFO", "bertsmith")
    run("once", epochs=1, freeze=2)
    assert "frozen layers' states" not in caplog.text
    kept = run("kept", epochs=2, freeze=2)[1]
    assert "frozen layers' states" in caplog.text
    monkeypatch.setattr("bertsmith.finetuning.frozen.MOST_BYTES", 0)
    assert_same_weights(kept, run("computed", epochs=2, freeze=2)[1])


def test_the_log_and_the_counts(run, tmp_path):
    result, _ = run("out", epochs=4, eval_every=12)
    lines = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "accuracy" in line) for line in lines] == [(10, False), (12, True), (20, False), (24, True)]
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert result.examples_per_second * result.train_seconds == pytest.approx(4 * len(ROWS))
    tokens = sum(len(text.split()) + 2 for text, _ in ROWS)
    assert result.tokens_per_second * result.train_seconds == pytest.approx(4 * tokens)


def test_minutes_become_steps_and_the_trial_leaves_no_trace(run):
    result, timed = run("timed", minutes=0.004)
    torch.testing.assert_close(timed, run("counted", steps=result.steps)[1], atol=0, rtol=0)


def test_bf16_stays_near_fp32(run):
    ours, exact = run("bf16", steps=3, precision="bf16")[1], run("fp32", steps=3)[1]
    assert not torch.equal(ours["classifier.weight"], exact["classifier.weight"])
    assert_same_weights(ours, exact, atol=4e-3)


@pytest.mark.parametrize("steps", [1, 10])
def test_a_run_that_diverges_is_never_saved_and_can_be_put_right(run, tmp_path, steps):
    with pytest.raises(bertsmith.InputError, match="Lower --lr"):
        run("out", steps=steps, lr=1e30)
    assert not (tmp_path / "out/model.safetensors").exists()
    assert run("out", steps=steps)[0].steps == steps


def test_training_that_only_harms_leaves_the_start(run):
    start, weights = run("start", steps=0, head_init="probe")
    end, kept = run("end", steps=5, head_init="probe", lr=1.0)
    assert (end.best_step, end.metrics) == (0, start.metrics)
    torch.testing.assert_close(kept, weights, atol=0, rtol=0)


@pytest.mark.cuda
def test_a_gpu_equals_the_cpu(run):
    assert_same_weights(run("gpu", steps=20, device="cuda", precision="fp32")[1], run("cpu", steps=20)[1], atol=2e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_build_on_a_gpu(table, tmp_path, family, precision):
    encoder = tiny.save(tmp_path / "encoder", family, kind=transformers.AutoModel)
    result = bertsmith.build(
        table,
        out=tmp_path / "out",
        method="prune",
        model=encoder,
        steps=120,
        lr=2e-3,
        device="cuda",
        precision=precision,
    )
    assert result.after.metrics["accuracy"] > 0.9
