"""What only MPNet has: a relative position bias that its layers share, with a column for each head."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

import bertsmith
from bertsmith.compression.distill.matches import RowPadding
from bertsmith.compression.distill.tracing import HiddenStates
from bertsmith.compression.prune.narrowing import narrow_network
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.compression.recipe.schema import Match
from bertsmith.data.tokens import tokenize
from bertsmith.errors import InputError
from bertsmith.inference.session import Session
from bertsmith.kernels.attention.relative_bias import buckets
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.onnx_export.export import build_graph
from tests import tiny
from tests.compression import test_rules as rules
from tests.compression.test_compress import recipe

CPU = torch.device("cpu")
TOKENS = tiny.random_tokens([200, 1, 5, 33, 2])
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BIAS = "encoder.embeddings.relative_bias.weight"


@pytest.fixture(scope="module")
def mpnet(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("mpnet"), "mpnet", max_position_embeddings=202, **NO_DROPOUT)


def with_heads(network, *heads):
    neurons = torch.arange(64)
    return slice_units(network, [each for kept in heads for each in (torch.tensor(kept, dtype=torch.int64), neurons)])


def test_buckets_equal_those_of_transformers():
    key_minus_query = -torch.arange(-4999, 5000)
    assert torch.equal(buckets(5000), MPNetEncoder.relative_position_bucket(key_minus_query))


def test_the_last_layer_of_training_has_the_same_logits_and_gradients(mpnet):
    network, batch = open_model(mpnet).classifier(), Packed.of(TOKENS, CPU)
    logits = network.train()(batch), network.eval()(batch)
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), network.get_parameter(BIAS)) for each in logits))


def test_heads_keep_their_columns_through_two_prunings_a_folder_and_the_graph(mpnet, tmp_path):
    model = open_model(mpnet)
    expected = with_heads(model.classifier(), [3], [0, 1, 2, 3], [0, 2]).logits(TOKENS)
    once = with_heads(model.classifier(), [1, 3], [0, 1, 2, 3], [0, 2, 3])
    model.holding(with_heads(once, [1], [0, 1, 2, 3], [0, 1])).save(tmp_path)
    network = open_model(tmp_path).classifier()
    np.testing.assert_array_equal(network.logits(TOKENS), expected)
    np.testing.assert_allclose(Session(build_graph(network, int8=False)).logits(TOKENS), expected, atol=1e-5)


def test_packed_storage_keeps_the_bias_and_its_columns_exact(mpnet, tmp_path):
    packed, _ = rules.trained(open_model(mpnet), rules.weights(2, (".",)) | rules.heads(("attn.o",)))
    packed.save(tmp_path)
    reopened = open_model(tmp_path)
    assert reopened.compact and BIAS not in reopened.compact and max(reopened.spec.heads) < 4
    np.testing.assert_array_equal(reopened.classifier().logits(TOKENS), packed.classifier().logits(TOKENS))


def test_without_any_head_the_bias_still_has_a_gradient_for_ddp(mpnet):
    network = with_heads(open_model(mpnet).classifier(), [], [], [])
    network(Packed.of(TOKENS, CPU)).sum().backward()
    assert torch.equal(network.get_parameter(BIAS).grad, torch.zeros(32, 4))


def test_a_narrowed_model_with_more_columns_than_heads_is_ours_alone(mpnet, tmp_path):
    model = open_model(mpnet)
    narrow = narrow_network(with_heads(model.classifier(), [0, 1], [2, 3], [0, 3]), range(16))
    model.holding(narrow).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "bertsmith"
    np.testing.assert_array_equal(open_model(tmp_path).classifier().logits(TOKENS), narrow.logits(TOKENS))
    with pytest.raises(InputError, match=r"use 4 columns .* each of the 2 heads"):
        bertsmith.export(tmp_path, out=tmp_path.with_name("stock"), format="transformers")


def test_a_trained_round_keeps_the_columns_of_the_heads_that_were_chosen(mpnet, tmp_path):
    data = tiny.write_table(tmp_path / "few.csv", tiny.rows(60))
    given = recipe(tmp_path, rounds=[{"heads": [2, 1, 3], "steps": 2}])
    bertsmith.compress(mpnet, data, out=tmp_path / "small", recipe=given, lr=1e-6, device="cpu")
    before, after, columns = open_model(mpnet).weights, open_model(tmp_path / "small").weights, []
    for layer in range(3):
        name = f"encoder.layers.{layer}.attention"
        queries = (each[f"{name}.query.weight"].reshape(-1, 8 * 32) for each in (after, before))
        columns.append(torch.cdist(*queries).argmin(1).tolist())
        assert torch.equal(after[f"{name}.bias_columns"], torch.eye(4)[columns[-1]])
    assert columns != [[0, 1], [0], [0, 1, 2]]
    bertsmith.export(tmp_path / "small", out=tmp_path / "stock", format="transformers")
    small = open_model(tmp_path / "small")
    ours = small.classifier().logits(tokenize(small.tokenizer, tiny.pairs()))
    np.testing.assert_allclose(tiny.oracle_logits(tmp_path / "stock", tiny.pairs()), ours, atol=1e-5)


def test_distillation_matches_the_attention_of_transformers(mpnet):
    model, texts = open_model(mpnet), tiny.pairs(1)
    batch = Packed.of(tokens := tokenize(model.tokenizer, texts), CPU)
    match = Match(loss="attention_ce", student=2, teacher=2)
    (scores,) = HiddenStates.of(model.classifier(), batch).read(match, 2, RowPadding(tokens.lengths, CPU))
    theirs = tiny.oracle(mpnet)(**tiny.oracle_inputs(mpnet, texts), output_attentions=True).attentions[1]
    torch.testing.assert_close(scores.softmax(-1), theirs)


def test_pairs_are_joined_by_two_separators_and_positions_ignore_the_padding_id(tmp_path):
    tiny.save(tmp_path, "mpnet", pad_token_id=0)
    words = ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", *tiny.WORDS[4:-1]]
    transformers.MPNetTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    model = open_model(tmp_path)
    assert tokenize(model.tokenizer, [("Cat", "dog")]).ids.tolist() == [0, 5, 2, 2, 6, 2]
    ours = model.classifier().logits(tokenize(model.tokenizer, tiny.pairs()))
    np.testing.assert_allclose(ours, tiny.oracle_logits(tmp_path, tiny.pairs()), atol=1e-5)


def test_other_numbers_of_buckets_are_refused(tmp_path):
    tiny.config("mpnet", relative_attention_num_buckets=64).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="relative_attention_num_buckets is 64"):
        open_model(tmp_path)
