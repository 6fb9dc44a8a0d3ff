import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from bertsmith.data.tokens import tokenize
from bertsmith.kernels.attention.packed import attention
from bertsmith.model.io.families import fuse
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from tests import tiny

CPU = torch.device("cpu")
TOKENS = tiny.random_tokens([60, 1, 5, 33, 2, 5])


def test_logits_and_gradients_equal_transformers(family_folder):
    texts, targets = tiny.pairs(), torch.arange(12) % 3
    model, oracle = open_model(family_folder), tiny.oracle(family_folder)
    network, batch = model.classifier(), Packed.of(tokenize(model.tokenizer, texts), CPU)
    assert len(batch.layout.masks) > 1

    ours, theirs = network(batch), oracle(**tiny.oracle_inputs(family_folder, texts)).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    (cross_entropy(ours, targets) + cross_entropy(theirs, targets)).backward()
    gradients = {
        model.config.family.stock_name(name, per_token=False): weight.grad
        for name, weight in network.named_parameters()
    }
    expected = {name: weight.grad for name, weight in oracle.named_parameters()}
    torch.testing.assert_close(fuse(gradients, model.config.family.fused), expected, atol=1e-5, rtol=1e-4)


def test_all_hidden_states_equal_transformers(family_folder):
    model, inputs = open_model(family_folder), tiny.oracle_inputs(family_folder, tiny.pairs())
    ours = model.classifier().encoder(Packed.of(tokenize(model.tokenizer, tiny.pairs()), CPU))
    theirs = tiny.oracle(family_folder).base_model(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("activation", ["relu", "gelu_new"])
def test_other_activations(tmp_path, activation):
    model = open_model(tiny.save(tmp_path, hidden_act=activation))
    ours = model.classifier().logits(tokenize(model.tokenizer, tiny.pairs()))
    np.testing.assert_allclose(ours, tiny.oracle_logits(tmp_path, tiny.pairs()), atol=1e-5)


def test_a_row_does_not_depend_on_its_batch(bert):
    network, tokens = open_model(bert).classifier(), TOKENS
    alone = np.concatenate([network.logits(tokens.take(np.array([row]))) for row in range(len(tokens))])
    np.testing.assert_allclose(network.logits(tokens), alone, atol=1e-5)


def test_the_reordered_last_layer_equals_the_plain_one_under_dropout(bert):
    last, batch = open_model(bert).classifier().encoder.layers[-1].attention.train(), Packed.of(TOKENS, CPU)
    hidden = torch.randn(len(TOKENS.ids), 32, requires_grad=True)
    torch.manual_seed(0)
    asking, ours = last.expand(hidden, batch, first_only=True)
    torch.manual_seed(0)
    heads = [x.unflatten(1, (4, 8)) for x in (last.query(asking), last.key(hidden), last.value(hidden))]
    plain = attention(*heads, batch.layout, first_only=True, dropout_p=last.attention_dropout).flatten(1)
    torch.testing.assert_close(ours, plain)
    inputs = [hidden, last.query.weight, last.key.weight, last.value.weight, last.value.bias]
    gradients = (torch.autograd.grad(x.square().mean(), inputs, retain_graph=True) for x in (ours, plain))
    torch.testing.assert_close(*gradients)
