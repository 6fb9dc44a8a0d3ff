import numpy as np
import pytest
import torch

from bertsmith.finetuning import frozen
from bertsmith.finetuning.frozen import FrozenLayerCache
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from tests import tiny

TOKENS, ROWS = tiny.random_tokens([5, 30, 2, 17, 9]), np.array([3, 0, 4])
BATCH = Packed.of(TOKENS.take(ROWS), torch.device("cpu"))


@pytest.fixture
def network(tmp_path):
    return open_model(tiny.save(tmp_path)).classifier()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("layers", [1, 3])
def test_equals_the_whole_network(network, layers, repeats):
    ours, theirs = FrozenLayerCache(network, layers, TOKENS).logits(BATCH, ROWS, repeats=repeats), network(BATCH)
    torch.testing.assert_close(ours, theirs)
    trained = [*network.encoder.layers[layers:].parameters(), *network.head.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), trained) for each in (ours, theirs)))


@pytest.mark.parametrize(("most_bytes", "passes"), [(1 << 20, 1), (100, 3)])
def test_frozen_layers_run_once_if_their_states_fit_and_never_with_dropout(network, monkeypatch, most_bytes, passes):
    monkeypatch.setattr(frozen, "MOST_BYTES", most_bytes)
    below, calls, exact = FrozenLayerCache(network, 3, TOKENS), [], network(BATCH)
    network.encoder.embeddings.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        network.train()
        torch.testing.assert_close(below.logits(BATCH, ROWS, repeats=True), exact)
    assert len(calls) == passes
