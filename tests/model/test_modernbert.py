"""What ModernBERT has and the other families lack. The tests that all families share cover the rest."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from bertsmith import InputError
from bertsmith.inference.session import Session
from bertsmith.model.io.families import fuse
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.onnx_export.export import build_graph
from tests import tiny

CLASSIFIER, TAGGER = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
# With a reach of 4, a row fits the window up to 5 tokens, and is one block up to 16.
TOKENS = tiny.random_tokens([61, 1, 5, 6, 16, 17, 40, 2, 4, 15, 3, 5])
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
VARIANTS = {
    "mean": (CLASSIFIER, {"classifier_pooling": "mean"}),
    "a global top": (CLASSIFIER, {"global_attn_every_n_layers": 2, "local_attention": 7}),
    "biases": (CLASSIFIER, BIASES | {"hidden_activation": "gelu_new", "classifier_activation": "relu"}),
    "tagger": (TAGGER, {"classifier_pooling": "mean"}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    kind, changes = VARIANTS[request.param]
    return kind, tiny.save(tmp_path_factory.mktemp("modernbert"), "modernbert", kind, **changes)


def inputs_of(tokens):
    return {name: each for name, each in tokens.padded().items() if name != "token_type_ids"}


def oracle_logits(oracle, tokens):
    inputs = {name: torch.from_numpy(each) for name, each in inputs_of(tokens).items()}
    logits = oracle(**inputs).logits
    return logits[inputs["attention_mask"].bool()] if logits.ndim == 3 else logits


def test_logits_and_gradients_in_training_equal_transformers_on_the_saved_folder(variant, tmp_path):
    kind, folder = variant
    model = open_model(folder)
    model.save(tmp_path)
    network, oracle = model.classifier().train(), kind.from_pretrained(tmp_path)
    torch.testing.assert_close(oracle.state_dict(), kind.from_pretrained(folder).state_dict(), atol=0, rtol=0)

    ours, theirs = network(Packed.of(TOKENS, network.device)), oracle_logits(oracle, TOKENS)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    targets = torch.arange(len(ours)) % 3
    (cross_entropy(ours, targets) + cross_entropy(theirs, targets)).backward()
    family, per_token = model.config.family, kind is TAGGER
    gradients = {family.stock_name(name, per_token=per_token): each.grad for name, each in network.named_parameters()}
    expected = {name: each.grad for name, each in oracle.named_parameters()}
    torch.testing.assert_close(fuse(gradients, family.fused), expected, atol=1e-5, rtol=1e-4)


def test_a_pass_makes_no_tensor_on_the_wrong_device_and_reads_none(variant):
    network = open_model(variant[1]).classifier().to("meta").train()
    network(Packed.of(TOKENS, network.device)).sum().backward()
    assert all(weight.grad.is_meta for weight in network.parameters())


def test_onnx_equals_pytorch_at_every_length_and_padded_on_either_side(variant):
    kind, folder = variant
    network = open_model(folder).classifier()
    session = onnxruntime.InferenceSession(build_graph(network, int8=False))
    for rows in ([1], [1, 2], [3, 2], [4, 7], [5], range(len(TOKENS))):
        tokens = TOKENS.take(np.array(rows))
        right = {name: np.pad(each, ((0, 0), (0, 3))) for name, each in inputs_of(tokens).items()}
        left = {name: np.stack(list(map(np.roll, each, -tokens.lengths))) for name, each in right.items()}
        for inputs in (right, left):
            (found,) = session.run(None, inputs)
            found = found[inputs["attention_mask"] == 1] if kind is TAGGER else found
            np.testing.assert_allclose(found, network.logits(tokens), atol=1e-5)


def test_no_value_of_the_graph_outgrows_the_length_under_local_attention(tmp_path):
    """The scores inside the attention operator are no value of the graph, so they are counted from its inputs."""
    changes = {"layer_types": ["sliding_attention"] * 3, "classifier_pooling": "mean"}
    network = open_model(tiny.save(tmp_path, "modernbert", **changes)).classifier()
    graph = onnx.load_from_string(build_graph(network, int8=False))
    names = [node.output[0] for node in graph.graph.node if node.output[0] != "logits"]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(graph.SerializeToString())

    def elements(length):
        values = dict(zip(names, session.run(names, inputs_of(tiny.random_tokens([length]))), strict=True))
        attentions = [node.input for node in graph.graph.node if node.op_type == "MultiHeadAttention"]
        scores = sum(values[query][..., 0].size * values[key].shape[1] for query, key, *_ in attentions)
        return np.array([sum(value.size for value in values.values()), scores])

    assert all(elements(2000) <= 4.01 * elements(500))


def test_int8_keeps_neurons_far_below_the_minimum_of_gelu(tmp_path):
    network = open_model(tiny.save(tmp_path, "modernbert", TAGGER, initializer_range=0.4)).classifier()
    tokens = replace(TOKENS, word_starts=np.ones(len(TOKENS.ids), bool))
    found, expected = Session(build_graph(network, int8=True)).logits(tokens), network.logits(tokens)
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def test_a_masked_language_model_without_a_decoder_bias_keeps_its_head(tmp_path):
    kind = transformers.AutoModelForMaskedLM
    model = open_model(tiny.save(tmp_path / "start", "modernbert", kind, decoder_bias=False))
    model.heads["language.bias"].add_(1)
    model.save(tmp_path)
    before, after = (oracle_logits(kind.from_pretrained(each), TOKENS) for each in (tmp_path / "start", tmp_path))
    torch.testing.assert_close(after, before + 1)


def test_kept_layers_keep_their_kind_of_attention(tmp_path):
    model = open_model(tiny.save(tmp_path / "start", "modernbert", global_attn_every_n_layers=2))
    model.with_layers([0, 2, 1, 1]).save(tmp_path)
    assert open_model(tmp_path).config.spec.sliding_windows == (None, None, 4, 4)
    expected = oracle_logits(tiny.oracle(tmp_path), TOKENS).detach()
    np.testing.assert_allclose(model.with_layers([0, 2, 1, 1]).classifier().logits(TOKENS), expected, atol=1e-5)
    for layers in ([1, 2], [0, 0]):
        with pytest.raises(InputError, match="Name layer 0 first"):
            model.with_layers(layers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "of the type linear"),
        ({"local_attention": 1}, "at least 2"),
        ({"classifier_activation": "silu"}, "silu"),
    ],
)
def test_settings_that_the_encoder_lacks_are_refused(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "modernbert"} | changes))
    with pytest.raises(InputError, match=message):
        open_model(tmp_path)
