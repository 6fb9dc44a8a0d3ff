"""Notes held as codes, with fixed vectors: from pretraining to a shipped file, and inside a larger model."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import bertsmith
from bertsmith.model.encoder import Encoder
from bertsmith.model.io.folder import open_model
from bertsmith.training.weights import WORDS
from tests import tiny

VECTORS = np.random.default_rng(0).normal(size=(40, 10)).astype(np.float32)


def note(row):
    return " ".join(map(str, np.random.default_rng(row).integers(20, size=12) + 20 * (row % 2)))


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    np.save(folder / "vectors.npy", VECTORS)
    notes = [(row, "2020-01-01", note(row)) for row in range(80)]
    return {
        "corpus": tiny.write_table(folder / "notes.csv", notes, ("pid", "timestamp", "NOTE_TEXT")),
        "vocab": tiny.write_table(folder / "vocab.csv", [(f"w{n}", n) for n in range(40)], ("word", "id")),
        "vectors": folder / "vectors.npy",
        "codes": True,
        "steps": 3,
        "batch_size": 8,
    }


@pytest.fixture(scope="module")
def notes(given, tmp_path_factory):
    bertsmith.pretrain(out=(out := tmp_path_factory.mktemp("model")), size="notes", **given)
    return out


def words(folder):
    return open_model(folder).weights[WORDS].numpy()


def test_its_shapes_and_its_vectors_stay_while_special_tokens_learn(notes, given, tmp_path):
    model = open_model(notes)
    spec = model.config.spec
    assert (spec.hidden_size, spec.heads, spec.head_size, spec.intermediate_sizes) == (10, (12,) * 6, 64, (200,) * 6)
    assert model.heads["language.decoder"].shape == (44, 10) and model.manifest.max_length == 325
    assert (words(notes)[4:] == VECTORS).all()
    more = {"model": notes, "codes": True, "steps": 3, "lr": 2e-5}  # or on so few held-out tokens the start may win
    bertsmith.pretrain(given["corpus"], out=tmp_path / "more", **more)
    assert (words(tmp_path / "more") != words(notes)).any(1).nonzero()[0].tolist()[-3:] == [1, 2, 3]
    bertsmith.pretrain(given["corpus"], out=tmp_path / "free", train_vectors=True, **more)
    assert (words(tmp_path / "free")[4:] != VECTORS).all()
    with pytest.raises(ValueError, match="bertsmith"):
        transformers.AutoModelForMaskedLM.from_pretrained(notes)
    with pytest.raises(bertsmith.InputError, match="transformers cannot hold"):
        bertsmith.export(notes, out=tmp_path / "exported", format="transformers")


def test_notes_of_one_line_can_train_a_projection(given, tmp_path):
    bertsmith.pretrain(out=tmp_path / "model", size="notes", objectives="mlm,rg", **given | {"steps": 1})
    result = bertsmith.embed(tmp_path / "model", given["corpus"], out=tmp_path / "found.npy", pooling="projection")
    assert (result.examples, result.dimensions) == (80, 128)


def test_forgotten_codes_are_pointed_out(given, tmp_path, caplog):
    bertsmith.pretrain(given["corpus"], out=tmp_path, size="tiny", steps=0)
    assert "add --codes" in caplog.text


def test_vectors_of_another_width_give_a_stock_model(given, tmp_path):
    bertsmith.pretrain(out=tmp_path, size="tiny", **given)
    oracle, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and (oracle.get_input_embeddings().weight[4:].detach().numpy() == VECTORS).all()


def test_it_can_be_fine_tuned_and_compressed(notes, tmp_path):
    rows = [(row, note(row), "ab"[row % 2]) for row in range(120)]
    table = tiny.write_table(tmp_path / "labelled.csv", rows, ("pid", "NOTE_TEXT", "label"))
    bertsmith.finetune(table, out=tmp_path / "tuned", model=notes, steps=3)
    assert (words(tmp_path / "tuned") == words(notes)).all()
    small = bertsmith.compress(tmp_path / "tuned", table, out=tmp_path / "small", method="prune", max_drop=20, steps=2)
    assert small.after.bytes < small.before.bytes and small.after.metrics["accuracy"] > 0.7


def train_jointly(model, pooling, steps):
    """The encoder, the texts, and each step's loss of the task."""
    torch.manual_seed(0)
    encoder, texts = bertsmith.TextEncoder(model, pooling=pooling), [note(row) for row in range(8)]
    head = torch.nn.Linear(encoder.dimensions, 2).requires_grad_(False)  # so only the encoder can learn the task
    optimizer, history = torch.optim.AdamW(encoder.parameters(), 5e-4), []
    for _ in range(steps):
        loss, embeddings = encoder(texts)
        outer = torch.nn.functional.cross_entropy(5 * head(embeddings), torch.arange(8) % 2)
        history.append(outer.item())
        optimizer.zero_grad()
        (loss + outer).backward()
        optimizer.step()
    return encoder, texts, np.array(history)


def test_one_call_gives_a_loss_and_embeddings_that_train_the_encoder(notes):
    history = train_jointly(notes, "mean", 40)[2]
    assert np.median(history[-15:]) < np.log(2) / 3


def test_a_projection_that_was_trained_jointly_is_saved(notes, given, tmp_path):
    encoder, texts, _ = train_jointly(notes, "projection", 2)
    assert all(weight.grad.any() for name, weight in encoder.named_parameters() if "key.bias" not in name)
    encoder.eval().save(tmp_path / "joint")
    assert (words(tmp_path / "joint")[4:] == VECTORS).all()
    bertsmith.embed(tmp_path / "joint", given["corpus"], out=tmp_path / "found.npy", pooling="projection")
    np.testing.assert_allclose(np.load(tmp_path / "found.npy")[:8], encoder.embed(texts).detach(), atol=1e-5)
    bertsmith.export(tmp_path / "joint", out=tmp_path / "graph", pooling="projection")
    np.testing.assert_allclose(
        bertsmith.load(tmp_path / "graph").embed(texts), encoder.embed(texts).detach(), atol=1e-5
    )
    assert bertsmith.load(notes).embed(texts).shape == (8, 10)
    with pytest.raises(bertsmith.InputError, match="no trained projection"):
        bertsmith.embed(notes, given["corpus"], out=tmp_path / "none.npy", pooling="projection")
    with pytest.raises(bertsmith.InputError, match="in use"):
        encoder.save(tmp_path / "joint")


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_the_call_equals_transformers_on_the_same_masks(masked_lm, pooling):
    encoder, seen = bertsmith.TextEncoder(masked_lm, pooling=pooling, mask_share=1).eval(), []
    (inner,) = (module for module in encoder.modules() if isinstance(module, Encoder))
    inner.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].ids))
    loss, embeddings = encoder(["the cat one two three ."])
    labels = transformers.AutoTokenizer.from_pretrained(masked_lm)(
        "the cat one two three .", return_tensors="pt"
    ).input_ids
    labels[:, [0, -1]] = -100
    oracle = transformers.AutoModelForMaskedLM.from_pretrained(masked_lm).eval()
    expected = oracle(seen[0][None], labels=labels, output_hidden_states=True)
    states = expected.hidden_states[-1]
    torch.testing.assert_close(
        (loss, embeddings), (expected.loss, states.mean(1) if pooling == "mean" else states[:, 0])
    )
    assert encoder([""]).loss == 0


def test_the_example_of_joint_training_leaves_a_model_with_a_projection(masked_lm, tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/joint_training.py"))["main"](masked_lm, tmp_path)
    assert open_model(tmp_path).heads["heads.rg.projection.weight"].shape == (128, 32)
