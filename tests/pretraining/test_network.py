import math

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cosine_similarity, cross_entropy

from bertsmith.model.io.families import fuse
from bertsmith.model.io.folder import open_model
from bertsmith.pretraining import memory
from bertsmith.training.job import TrainingState
from tests import tiny
from tests.pretraining import corpora


def losses(pretraining, step=0):
    job = pretraining.job(pretraining.training, 0)
    return sum(map(job.loss, job.step(TrainingState(planned_steps=100, steps=step)).batches))


def gradients(network):
    return {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_mlm_loss_and_gradients_equal_transformers(tmp_path, varied, family, tied):
    folder = corpora.save_model(tmp_path, family, tie_word_embeddings=tied)
    pretraining = corpora.pretraining(varied, model=folder, accumulate=2)
    (loss := losses(pretraining)).backward()
    rows = pretraining.rows(TrainingState())[1]
    inputs = {name: torch.from_numpy(each) for name, each in rows.tokens.padded().items() if name != "token_type_ids"}
    real, labels = inputs["attention_mask"].bool(), torch.full_like(inputs["input_ids"], -100)
    inputs["input_ids"][~real], labels[real] = 1, torch.from_numpy(np.nan_to_num(rows.labels["mlm"], nan=-100)).long()
    oracle = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    (expected := oracle(**inputs, labels=labels).loss).backward()
    torch.testing.assert_close(loss[0], expected)

    names, renamed = open_model(folder).config.family, {}
    for ours, found in gradients(pretraining.network).items():
        if ours.startswith("language."):
            theirs = names.language.stock_names(ours.removeprefix("language."), tied=tied)[0]
        else:
            theirs = names.stock_name(ours, per_token=False)
        renamed[theirs] = found
    for theirs, found in (renamed := fuse(renamed, names.fused)).items():
        torch.testing.assert_close(found, oracle.get_parameter(theirs).grad, atol=2e-6, rtol=1e-4, msg=theirs)
    assert len(renamed) == len(gradients(oracle))


@pytest.mark.parametrize(
    ("name", "classes"),
    [("mlm", len(corpora.WORDS)), ("sbo", len(corpora.WORDS)), ("cap", 2), ("tc", 2), ("tgs", 6), ("nsp", 2),
     ("psp", 3), ("sd", 3), ("so", 2), ("sc", 2), ("rg", 16)],
)  # fmt: skip
def test_uniform_logits_give_the_logarithm_of_the_classes(masked_lm, varied, name, classes):
    pretraining = corpora.pretraining(varied, model=masked_lm, objectives=f"{name}:3")
    for weight in pretraining.network.parameters():
        weight.detach().zero_()
    assert losses(pretraining).item() == pytest.approx(3 * math.log(classes), rel=1e-5)


def test_the_other_heads_equal_plain_twins_on_the_states_of_transformers(masked_lm, varied):
    names = ["sbo", "tf", "tgs", "so", "rg", "fs"]
    pretraining = corpora.pretraining(varied, model=masked_lm, objectives=names, batch_size=64, accumulate=2)
    network, rows = pretraining.network, pretraining.rows(TrainingState())[1]
    heads, inputs = network.heads, {name: torch.from_numpy(each) for name, each in rows.tokens.padded().items()}
    padded = transformers.AutoModel.from_pretrained(masked_lm).eval()(**inputs).last_hidden_state
    states, pooled = padded[inputs["attention_mask"].bool()], torch.tanh(network.pooler(padded[:, 0]))

    def labels(name):
        places = np.flatnonzero(~np.isnan(rows.labels[name]))
        return places, torch.from_numpy(rows.labels[name][places]).float()

    expected = {}
    at, truth = labels("sbo")
    boundary = heads["sbo"].transform(torch.cat([states[at - 1], states[at + 1]], 1))
    words = network.encoder.embeddings.words.weight
    expected["sbo"] = cross_entropy(boundary @ words.T + network.language.bias, truth.long())
    at, truth = labels("tf")
    expected["tf"] = (heads["tf"].output(heads["tf"].transform(states[at]))[:, 0] - truth).square().mean()
    partners = padded[np.arange(64) ^ 1, 0].repeat_interleave(torch.from_numpy(rows.tokens.lengths), 0)
    cosines = cosine_similarity(heads["fs"].token(states[at]), heads["fs"].sentence(partners[at]))
    expected["fs"] = (cosines - 1).square().mean()
    at, truth = labels("tgs")
    three = torch.cat([states[at - 2], states[at - 1], states[at]], 1)
    expected["tgs"] = cross_entropy(heads["tgs"].output(heads["tgs"].transform(three)), truth.long())
    expected["so"] = cross_entropy(heads["so"].output(pooled), labels("so")[1].long())
    vectors, each = torch.tanh(heads["rg"].projection(pooled)), []
    for row in range(64):
        candidates = vectors[row // 32 * 32 + 1 - row % 2 :: 2][:16]
        each.append(cross_entropy(cosine_similarity(vectors[row][None], candidates) / 0.1, torch.tensor(row % 32 // 2)))
    expected["rg"] = torch.stack(each).mean()
    torch.testing.assert_close(losses(pretraining), torch.stack([expected[name] for name in names]))


def test_activation_checkpointing_keeps_less_and_changes_no_gradient(masked_lm, varied):
    found, kept = [], []
    for recompute in (False, True):
        pretraining = corpora.pretraining(
            varied, model=masked_lm, objectives="mlm,so", checkpoint_activations=recompute
        )
        pretraining.network.train()
        kept.append(0)

        def keep(tensor):
            kept[-1] += tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = losses(pretraining).sum()
        loss.backward()
        found.append(gradients(pretraining.network))
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert kept[1] < kept[0] / 3


def test_micro_batches_shrink_to_fit_memory(masked_lm, varied, monkeypatch):
    def passes(**given):
        return len(corpora.pretraining(varied, model=masked_lm, **given).step(TrainingState()).batches)

    assert passes() == 1
    monkeypatch.setattr(memory, "CPU_SHARE", 1e6 / memory.usable_memory())
    assert passes() > 3 and passes(accumulate=2) == 2


def test_task_embeddings_are_folded_into_the_positions(masked_lm, varied, tmp_path):
    pretraining = corpora.pretraining(
        varied, model=masked_lm, objectives="mlm,tf,cap", task_schedule="alternating", task_embeddings=True
    )
    network = pretraining.network
    losses(pretraining, step=1).sum().backward()
    assert network.task_vectors.grad.abs().sum(1).bool().tolist() == [False, True]
    network.task_vectors.detach().normal_()
    before = pretraining.evaluate_losses(pretraining.training)["mlm_loss"]
    network.to_model(open_model(masked_lm)).save(tmp_path)
    folded, unchanged = (corpora.pretraining(varied, model=folder) for folder in (tmp_path, masked_lm))
    assert folded.evaluate_losses(pretraining.training)["mlm_loss"] == pytest.approx(before, rel=1e-5)
    assert unchanged.evaluate_losses(pretraining.training)["mlm_loss"] != pytest.approx(before, rel=1e-3)


@pytest.mark.parametrize("step", range(14))
def test_a_step_makes_no_tensor_on_another_device(masked_lm, varied, step):
    pretraining = corpora.pretraining(
        varied, model=masked_lm, objectives=corpora.ALL, task_schedule="alternating", task_embeddings=True
    )
    pretraining.network.to("meta").train()
    (loss := losses(pretraining, step).sum()).backward()
    assert loss.is_meta
