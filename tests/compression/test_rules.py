import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith import InputError
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.compression.qat.apply import QatController
from bertsmith.compression.qat.schedules import last_rule_step
from bertsmith.compression.qat.targets import check_rules
from bertsmith.compression.recipe.schema import (
    ActivationQuantization,
    HeadPruning,
    Recipe,
    SparsePruning,
    UnitPruning,
    WeightQuantization,
)
from bertsmith.distributed.world import ALONE
from bertsmith.inference.session import Session
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.onnx_export.export import build_graph, write_onnx
from bertsmith.onnx_export.int8 import fake_quantize_network
from bertsmith.training.weights import UsedRows
from tests import tiny

TOKENS = tiny.random_tokens([7, 20, 1, 2, 11, 7])
BATCH = Packed.of(TOKENS, torch.device("cpu"))
LAYERS = ("attention.self", "intermediate", "output.dense")


def weights(bits, modules=(*LAYERS, "word_embeddings"), **settings):
    return {"weight_quantization": (WeightQuantization(modules=modules, bits=bits, **settings),)}


def activations(bits=8, modules=(".",), **settings):
    return {"activation_quantization": (ActivationQuantization(modules=modules, bits=bits, **settings),)}


def sparse(keep=0.5, modules=LAYERS, **settings):
    return {"sparse_pruning": (SparsePruning(modules=modules, keep=keep, **settings),)}


def rows(modules=("intermediate.dense",), related=(r"layer.\w+.output.dense",), **settings):
    return {"row_pruning": (UnitPruning(modules=modules, related=related, keep=0.3, **settings),)}


def heads(modules=("attention.output.dense",), **settings):
    return {"head_pruning": (HeadPruning(modules=modules, keep=0.5, **settings),)}


EVERYTHING = weights(4, groups=8, symmetric=False) | activations(symmetric=False) | sparse() | rows() | heads()
# The blocks, and the heads, widths, bits and kept share of each layer afterwards.
CASES = {
    "1 bit": (weights(1, groups=4), (4, 64, 1, 1)),
    "ternary": (weights(2, start_bits=4, period=1, blend=0.5), (4, 64, 2, 1)),
    "3 bits": (weights(3, groups=32, stochastic=True), (4, 64, 3, 1)),
    "8 bits": (weights(8, (".",), symmetric=False), (4, 64, 8, 1)),
    "dynamic": (activations(), (4, 64, 32, 1)),
    "dynamic, 4 bits": (activations(4, ("key", "output"), symmetric=False), (4, 64, 32, 1)),
    "static": (activations(static=True, start=1), (4, 64, 32, 1)),
    "l1": (sparse(0.25), (4, 64, 32, 0.25)),
    "topk": (sparse(method="topk", block="2:4"), (4, 64, 32, 0.5)),
    "snip": (sparse(0.5, (".",), method="snip_momentum", block="4x1", end=2, excluded=("pooler",)), (4, 64, 32, 0.5)),
    "rows": (rows(method="topk"), (4, 20, 32, 1)),
    "heads": (heads(num_heads=4, related=("self.query", "self.key", "self.value"), start=2), (2, 64, 32, 1)),
    "sparse binary": (weights(1, groups=2) | sparse(), (4, 64, 1, 0.5)),
    "everything": (EVERYTHING, (2, 20, 4, pytest.approx(0.5, abs=0.06))),
}


@pytest.fixture(scope="module")
def model(bert):
    return open_model(bert)


def begin(model, blocks, **settings):
    network = model.classifier().assign({name: weight.clone() for name, weight in model.weights.items()})
    return network, QatController(Recipe(**blocks), network, model.config.family, **settings)


def forward(network, rules, batch=BATCH):
    return torch.func.functional_call(network, rules.weights(), batch)


def trained(model, blocks):
    """The cleaned model, and the logits from before cleaning."""
    torch.manual_seed(0)
    network, rules = begin(model, blocks)
    rules.calibrate([BATCH])
    network.train()
    for step in range(last_rule_step(Recipe(**blocks)) + 1):
        rules.at(step)
        forward(network, rules).square().mean().backward()
        rules.before_update(ALONE)
        for parameter in (*network.parameters(), *rules.parameters()):
            if parameter.grad is not None:
                parameter.detach().sub_(0.01 * parameter.grad)
                parameter.grad = None
    assert all(state.is_floating_point() and state.isfinite().all() for state in rules.state_dict().values())
    before = forward(network.eval(), rules.eval()).detach().numpy()
    cleaned = rules.clean(model)
    assert not any(getattr(module, "rounders", ()) for module in network.modules())
    return cleaned, before


def assert_close_but_for_ties(found, expected):
    """A value halfway between two levels may be rounded the other way, which shows in a row or two."""
    assert np.median(np.abs(found - expected).max(1)) < 1e-5
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.fixture(scope="module")
def cleaned_folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cleaned")
    trained(model, EVERYTHING)[0].save(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_reloaded_folder_is_as_asked_and_answers_as_before(model, tmp_path, case):
    blocks, (head_count, width, bits, kept) = CASES[case]
    cleaned, before = trained(model, blocks)
    cleaned.save(tmp_path)
    reloaded = open_model(tmp_path)
    network = reloaded.classifier()

    assert (network.spec.heads, network.spec.intermediate_sizes) == ((head_count,) * 3, (width,) * 3)
    assert reloaded.layer_storage() == [(bits, kept)] * 3
    assert reloaded.weights_bytes() == pytest.approx((tmp_path / "model.safetensors").stat().st_size, abs=1500)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "bertsmith"
    assert reloaded.manifest.format_version == (1 if case in ("rows", "heads") else 2)
    assert_close_but_for_ties(network.logits(TOKENS), before)
    alone = np.concatenate([network.logits(TOKENS.take(np.array([row]))) for row in range(len(TOKENS))])
    assert_close_but_for_ties(alone, before)

    for int8, twin in ((False, network), (True, fake_quantize_network(network))):
        write_onnx(network, tmp_path / "model.onnx", TOKENS, int8=int8)
        assert_close_but_for_ties(Session(tmp_path / "model.onnx").logits(TOKENS), twin.logits(TOKENS))


def test_rules_work_on_a_pruned_model_of_each_family(family_folder):
    model = open_model(family_folder)
    model = model.holding(slice_units(model.classifier(), [torch.arange(count) for count in (0, 5, 3, 0, 1, 64)]))
    blocks = weights(2, (".",), groups=16) | activations(static=True) | sparse(0.5, (".",), block="2:4")
    blocks |= rows(("intermediate|lin1|Wi",), ()) | heads(("attention.out|attn.o|attn.Wo",), num_heads=4, method="topk")
    cleaned, before = trained(model, blocks)
    assert (cleaned.config.spec.heads, cleaned.config.spec.intermediate_sizes) == ((0, 2, 1), (2, 0, 20))
    assert_close_but_for_ties(cleaned.classifier().logits(TOKENS), before)


@pytest.mark.parametrize("blocks", [{}, activations(4), activations(4, ("key",)), weights(4, groups=32)])
def test_training_simulates_the_int8_graph(tmp_path, blocks):
    model = open_model(tiny.save(tmp_path, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    network, rules = begin(model, blocks, int8_from=1)
    plain = forward(network.train(), rules).detach().numpy()
    rules.at(1)
    (found := forward(network, rules)).sum().backward()
    assert all(weight.grad.any() for name, weight in network.named_parameters() if weight.ndim == 2)
    cleaned = rules.clean(model).classifier()
    assert_close_but_for_ties(found.detach().numpy(), fake_quantize_network(cleaned).logits(TOKENS))
    assert_close_but_for_ties(plain, cleaned.logits(TOKENS))


def test_nothing_changes_before_a_rule_starts(model):
    late = weights(1, start=3) | activations(start=3) | sparse(start=3) | rows(start=3)
    for blocks in ({}, late):
        network, rules = begin(model, blocks)
        assert rules.weights() == {}
        np.testing.assert_array_equal(network.logits(TOKENS), model.classifier().logits(TOKENS))
    assert begin(model, {})[1].clean(model).is_plain


def test_pruned_units_can_earn_their_way_back(model):
    network, rules = begin(model, rows(method="topk") | heads(method="topk"))
    forward(network, rules).square().sum().backward()
    assert [bool(scores.grad.all()) for scores in rules.parameters()] == [True] * 6


def test_training_may_hold_only_some_embeddings(model):
    network, rules = begin(model, weights(2), int8_from=0)
    expected = forward(network, rules)
    UsedRows(network.encoder.embeddings, TOKENS.ids)
    assert torch.equal(forward(network, rules), expected)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (weights(8, ("q_lin",)), "weight_quantization.*'q_lin' matches no.*bert.encoder.layer.N.attention.self.query"),
        (weights(8, groups=48), "48 groups do not divide"),
        (weights(2, symmetric=False), "always symmetric"),
        ({"weight_quantization": weights(8)["weight_quantization"] * 2}, "matched both by"),
        (activations(1), "2 to 8 bits"),
        (activations(8, ("word_embeddings",)), "matches no linear layer"),
        (sparse(0.25, block="2:4"), "at least 0.5"),
        (sparse(excluded=("pooling",)), "'pooling' matches no"),
        (sparse(excluded=("encoder",)), "Exclude less"),
        (rows(("dense",)), "row_pruning.*cannot be sliced.*only bert.encoder.layer.N.intermediate.dense"),
        (rows(related=("output.dense",)), "attention.output.dense, which does not follow"),
        (heads(("query",)), "head_pruning.*cannot be sliced"),
        (heads(num_heads=12), "num_heads is 12.* 4"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(model, blocks, message):
    with pytest.raises(InputError, match=message):
        check_rules(Recipe(**blocks), model.config, 3)


def test_packing_lasts_only_as_long_as_the_weights(cleaned_folder, tmp_path):
    cleaned = open_model(cleaned_folder)
    network, plain = cleaned.classifier(), cleaned.plain()
    assert plain.is_plain and plain.plain() is plain and plain.weights is cleaned.weights
    assert (cleaned.holding(network).compact, cleaned.holding(network).config) == (cleaned.compact, cleaned.config)
    cleaned.with_layers([2, 2]).save(tmp_path)
    assert open_model(tmp_path).layer_storage() == cleaned.layer_storage()[2:] * 2
    network.encoder.layers[0].attention.key.weight.detach().add_(1)
    assert not cleaned.holding(network).compact
    with pytest.raises(RuntimeError, match="changed since"):
        cleaned.save(tmp_path)


def test_exports_of_a_cleaned_folder(cleaned_folder, tmp_path):
    bertsmith.export(cleaned_folder, out=tmp_path / "onnx", int8=True)
    assert (tmp_path / "onnx/model.safetensors").read_bytes() == (cleaned_folder / "model.safetensors").read_bytes()
    bertsmith.export(cleaned_folder, out=tmp_path / "stock", format="transformers")
    plain = open_model(cleaned_folder).plain()
    expected = plain.classifier().logits(plain.manifest.make_task().unlabelled(plain.tokenizer, tiny.pairs()).tokens)
    np.testing.assert_allclose(tiny.oracle_logits(tmp_path / "stock", tiny.pairs()), expected, atol=1e-4)
    assert open_model(tmp_path / "stock").manifest.format_version == 1


@pytest.mark.parametrize("part", ["codes", "scales", "counts", "mask"])
def test_a_damaged_packed_weight_is_named(cleaned_folder, tmp_path, part):
    path = shutil.copytree(cleaned_folder, tmp_path / "copy") / "model.safetensors"
    stored, name = load_file(cleaned_folder / path.name), f"bert.encoder.layer.1.output.dense.weight.{part}"
    save_file(stored | {name: stored[name][..., 1:].clone()}, path)
    with pytest.raises(InputError, match=r"layer.1.output.dense.weight cannot be unpacked"):
        open_model(path.parent)


@pytest.mark.parametrize(
    "changes",
    [
        {"heads": [2]},
        {"widths": "wide"},
        {"rounding": {"nowhere": {"bits": 8, "symmetric": True}}},
        {"rounding": {"classifier": {"bits": 0, "symmetric": True}}},
        {"rounding": {"classifier": {"bits": 8, "symmetric": True, "range": [1, -1]}}},
    ],
)
def test_a_damaged_config_is_refused(cleaned_folder, tmp_path, changes):
    path = shutil.copytree(cleaned_folder, tmp_path / "copy") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"bertsmith": config["bertsmith"] | changes}))
    with pytest.raises(InputError, match=r"config.json that cannot be used"):
        open_model(path.parent)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_the_int8_graph_keeps_coarse_weights_exact_and_packed(model, tmp_path, monkeypatch, bits):
    monkeypatch.setattr("bertsmith.onnx_export.graph.LEAST_PACKED", 0)
    cleaned = begin(model, weights(bits, groups=2))[1].clean(model)
    network, twin = cleaned.classifier(), fake_quantize_network(cleaned.classifier())
    for name in cleaned.compact:
        torch.testing.assert_close(twin.get_parameter(name), cleaned.weights[name], atol=1e-7, rtol=1e-6)

    graph = build_graph(network, int8=True)
    assert_close_but_for_ties(Session(graph).logits(TOKENS), twin.logits(TOKENS))
    constants = onnx.load_from_string(graph).graph.initializer
    packed = sum(len(each.raw_data) for each in constants if each.data_type == onnx.TensorProto.UINT8 and each.dims)
    assert packed == sum(each.shape.numel() for each in cleaned.compact.values()) * bits / 8

    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    onnxruntime.InferenceSession(graph, settings)
    assert "Slice" not in {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node}
