"""ModernBERT through the verbs."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertsmith
from bertsmith import InputError
from bertsmith.compression.distill.matches import RowPadding
from bertsmith.compression.distill.tracing import HiddenStates
from bertsmith.compression.prune.calibration import calibration_batches
from bertsmith.compression.prune.pruning import refit, slice_units
from bertsmith.compression.recipe.schema import Match
from bertsmith.data.tokens import tokenize
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.pretraining.network import PretrainingNetwork
from tests import tiny
from tests.compression.test_compress import recipe
from tests.pretraining import corpora
from tests.tasks.test_tasks import TASKS, sentences, write

CPU = torch.device("cpu")
TOKENS = tiny.random_tokens([9, 40, 3, 17])


@pytest.fixture(scope="module")
def masked_lm(tmp_path_factory):
    """As the published ones are."""
    kind = transformers.AutoModelForMaskedLM
    return tiny.save(tmp_path_factory.mktemp("start"), "modernbert", kind, classifier_pooling="mean")


@pytest.fixture(scope="module")
def classifier(masked_lm, table, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier")
    assert bertsmith.finetune(table, out=out, model=masked_lm, steps=20, lr=1e-3, dropout=0.1).metrics["accuracy"] > 0.9
    return out


def logits(folder):
    model = open_model(folder)
    return model.classifier().logits(tokenize(model.tokenizer, tiny.pairs()))


def test_fine_tuning_leaves_a_stock_model(classifier):
    assert [name for name in load_file(classifier / "model.safetensors") if "bias" in name] == ["classifier.bias"]
    np.testing.assert_allclose(logits(classifier), tiny.oracle_logits(classifier, tiny.pairs()), atol=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_the_probe_starts_the_other_tasks_on_the_pretrained_pooler(masked_lm, tmp_path, task):
    data = write(tmp_path / "a.jsonl", task, sentences(300))
    result = bertsmith.finetune(data, out=tmp_path / "out", model=masked_lm, steps=0)
    assert next(iter(result.metrics.values())) > 0.7
    start, end = (load_file(each / "model.safetensors") for each in (masked_lm, tmp_path / "out"))
    assert all(torch.equal(start[name], end[name]) for name in ("head.dense.weight", "head.norm.weight"))


def test_it_trains_in_bf16_and_the_final_norm_has_the_rate_of_the_head(masked_lm, table, tmp_path):
    options = {"steps": 3, "lr": 1e-2, "layer_decay": 1e-3, "head_init": "random", "precision": "bf16"}
    bertsmith.finetune(table, out=tmp_path, model=masked_lm, **options)
    start, end = (load_file(each / "model.safetensors") for each in (masked_lm, tmp_path))
    moved = {name for name in start.keys() & end.keys() if (start[name] - end[name]).abs().max() > 1e-3}
    assert moved == {"model.final_norm.weight", "head.dense.weight", "head.norm.weight"}


def test_a_compressed_folder_reloads_and_goes_back_to_transformers(classifier, table, tmp_path):
    result = bertsmith.compress(
        classifier, table, out=tmp_path / "small", method="prune", max_drop=10, steps=8, distill="full"
    )
    assert sum(result.heads) + sum(result.widths) < 3 * (4 + 64) and result.compressed.hidden_size == 32
    assert result.int8 and result.after.metrics["accuracy"] >= result.before.metrics["accuracy"] - 0.1 > 0.8
    assert json.loads((tmp_path / "small/config.json").read_text())["model_type"] == "bertsmith"
    bertsmith.export(tmp_path / "small", out=tmp_path / "stock", format="transformers")
    expected = tiny.oracle_logits(tmp_path / "stock", tiny.pairs())
    np.testing.assert_allclose(logits(tmp_path / "small"), expected, atol=1e-4)


def test_rules_act_on_the_parts_of_fused_matrices(classifier, table, tmp_path):
    rules = {
        "weight_quantization": [{"modules": ["Wqkv.key", "Wi"], "bits": 4, "groups": 4}],
        "activation_quantization": [{"modules": ["Wqkv.value", "Wi.gate"]}],
        "row_pruning": [{"modules": ["mlp.Wi"], "related": ["mlp.Wo"], "keep": 0.5}],
        "head_pruning": [{"modules": ["attn.Wo"], "related": ["Wqkv"], "keep": 0.5}],
    }
    given = recipe(tmp_path, layers=[0, 2], distillation={"mode": "layerwise"}, **rules)
    result = bertsmith.compress(classifier, table, out=tmp_path / "small", recipe=given, steps=2)
    assert (result.heads, result.widths) == ((2, 2), (32, 32))
    assert result.metrics_after_cleaning == result.metrics_before_cleaning
    assert len(open_model(tmp_path / "small").compact) == len(open_model(tmp_path / "small").config.rounding) + 2 == 6


def test_narrowing_is_refused(classifier, table, tmp_path):
    given = recipe(tmp_path, rounds=[{"heads": [2, 2, 2], "hidden_size": 16}])
    with pytest.raises(InputError, match="cannot be narrowed"):
        bertsmith.compress(classifier, table, out=tmp_path / "small", recipe=given)


def test_refitting_recovers_removed_copies_of_units(classifier):
    network = open_model(classifier).classifier().requires_grad_(False)
    for name, weight in network.state_dict().items():
        if name.split(".")[-2] in ("query", "key", "value", "input", "gate"):
            weight[len(weight) // 2 :] = weight[: len(weight) // 2]
    expected, small = network.logits(TOKENS), slice_units(network, [torch.arange(count) for count in (2, 32) * 3])
    unfitted = np.abs(small.logits(TOKENS) - expected).mean()
    refit(small, network, calibration_batches(tiny.random_tokens([12, 5, 20] * 150, seed=1), CPU))
    assert np.abs(small.logits(TOKENS) - expected).mean() < 0.05 * unfitted


def test_every_weight_of_an_emptied_layer_gets_the_gradient_that_ddp_waits_for(classifier):
    network = slice_units(open_model(classifier).classifier(), [torch.arange(count) for count in (1, 8, 0, 0, 1, 8)])
    network(Packed.of(TOKENS, CPU)).sum().backward()
    assert not [name for name, weight in network.named_parameters() if weight.numel() and weight.grad is None]


def test_matched_scores_are_those_of_transformers(classifier):
    tokens = tiny.random_tokens([5, 5])  # within the window
    trace = HiddenStates.of(open_model(classifier).classifier(), Packed.of(tokens, CPU))
    oracle = transformers.AutoModel.from_pretrained(classifier, attn_implementation="eager")
    expected = oracle(torch.from_numpy(tokens.padded()["input_ids"]), output_attentions=True).attentions
    found = trace.read(Match(teacher=1, student=1, loss="attention_mse"), (1, 2, 3), RowPadding(tokens.lengths, CPU))
    torch.testing.assert_close([scores.softmax(-1) for scores in found], list(expected))


def test_pretraining_keeps_its_pooler_apart_from_the_language_head_and_folds_in_task_vectors(tmp_path):
    model = open_model(corpora.save_model(tmp_path / "start", "modernbert"))
    torch.manual_seed(0)
    network, batch = PretrainingNetwork(model, ["mlm", "rg"], tasks=1), Packed.of(tiny.random_tokens([9]), CPU)
    batch.ids.clamp_(max=len(corpora.WORDS) - 1)
    for weight in network.parameters():
        weight.detach().add_(0.1 * torch.randn_like(weight))
    network.to_model(model).save(tmp_path)
    reloaded = PretrainingNetwork(open_model(tmp_path), ["mlm", "rg"])
    assert not reloaded.new

    hidden = network.encoder.embeddings(batch, network.task_vectors[0])
    states = network.encoder.states_at(hidden, batch, torch.arange(9))
    torch.testing.assert_close(reloaded.pool(reloaded.encoder(batch)), network.pool(states))
    ours = network.language.transform(states) @ network.encoder.embeddings.words.weight.T + network.language.bias
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)(batch.ids[None]).logits[0]
    torch.testing.assert_close(theirs.softmax(1), ours.softmax(1))
