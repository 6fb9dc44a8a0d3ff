"""A classifier reads a long row in windows: against transformers on hand-made windows, and in the graph."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy.special import softmax

from bertsmith.data.batching import PASS_TOKENS
from bertsmith.data.documents import SplitRows, Windows, rows_per_step, window_lengths
from bertsmith.data.tokens import Tokens
from bertsmith.inference.session import Session
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import open_model
from bertsmith.onnx_export.export import build_graph
from tests import tiny

WINDOWS = Windows(18, 1, 1)  # 16 tokens of text, of which a window shares at least 4 with the next
# A row's length, and where its windows begin and end.
BY_HAND = {5: [(1, 4)], 18: [(1, 17)], 19: [(1, 12), (7, 18)], 42: [(1, 17), (13, 29), (25, 41)]}
TOKENS = tiny.random_tokens([42, 5, 19, 18])


def test_only_the_default_batch_size_shrinks_for_long_rows():
    assert [rows_per_step(size, np.full(99, 2048), WINDOWS) for size in (32, 16, 64)] == [8, 16, 64]


def classifier(folder, windows=WINDOWS, task="classification"):
    whole = open_model(folder).classifier()
    return Classifier(replace(whole.spec, windows=windows, task=task), whole.outputs).assign(whole.state_dict())


def window_logits(folder, row):
    oracle, row = tiny.oracle(folder), TOKENS.take(np.array([row]))
    places = [[0, *range(*bounds), -1] for bounds in BY_HAND[len(row.ids)]]
    with torch.no_grad():
        return oracle(
            torch.tensor(row.ids[places]), token_type_ids=torch.tensor(row.token_type_ids[places]).long()
        ).logits.numpy()


@pytest.mark.parametrize("seed", range(30))
def test_windows_fit_overlap_and_cover_the_row_between_its_own_special_tokens(seed):
    rng = np.random.default_rng(seed)
    opening, closing = rng.integers(3, size=2).tolist()
    windows = Windows(opening + closing + int(rng.choice([1, 3, 14, 200])), opening, closing)
    lengths = windows.special + rng.integers(not windows.special, 6 * windows.room, 9)
    tokens = Tokens(np.arange(lengths.sum()), np.zeros(lengths.sum(), np.int8), lengths)
    split = SplitRows.of(tokens, windows)
    assert split.windows.lengths.max() <= windows.size
    assert split.windows.lengths.tolist() == window_lengths(lengths, windows).tolist()
    for row in np.arange(len(tokens))[:, None]:
        whole, own = tokens.take(row).ids, split.windows.take(split.window_indices(row))
        parts = own.ids.reshape(len(own), -1)
        end = parts.shape[1] - closing
        assert (len(parts) == 1) == (len(whole) <= windows.size)
        assert (parts[:, :opening] == whole[:opening]).all()
        assert (parts[:, end:] == whole[len(whole) - closing :]).all()
        assert (np.diff(texts := parts[:, opening:end]) == 1).all()
        assert np.unique(texts).tolist() == whole[opening : len(whole) - closing].tolist()
        assert len(parts) == 1 or (texts[:-1, -1] + 1 - texts[1:, 0] >= windows.overlap).all()


@pytest.mark.parametrize(
    ("task", "pool"),
    [
        ("classification", lambda logits: (softmax(logits, 0) * logits).sum(0)),
        ("multilabel", lambda logits: (softmax(logits, 0) * logits).sum(0)),
        ("regression", lambda values: (values.mean(0) + values.max(0) + values.min(0)) / 3),
    ],
)
def test_a_row_pools_what_transformers_gives_for_its_windows(bert, task, pool):
    expected, network = [pool(window_logits(bert, row)) for row in range(len(TOKENS))], classifier(bert, task=task)
    np.testing.assert_allclose(network.logits(TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(Session(build_graph(network, int8=False)).logits(TOKENS), expected, atol=1e-4)


def test_the_graph_answers_each_row_as_pytorch_does_alone_whichever_side_is_padded(family_folder):
    network, tokens = classifier(family_folder), tiny.random_tokens([200, 3, 18, 19, 30, 31, 77])
    alone = np.concatenate([network.logits(tokens.take(row)) for row in np.arange(len(tokens))[:, None]])
    session = onnxruntime.InferenceSession(build_graph(network, int8=False))
    right = {each.name: tokens.padded()[each.name] for each in session.get_inputs()}
    left = {name: np.stack(list(map(np.roll, rows, 200 - tokens.lengths))) for name, rows in right.items()}
    for inputs in right, left:
        np.testing.assert_allclose(session.run(["logits"], inputs)[0], alone, atol=1e-4)


@pytest.mark.parametrize("lengths", [[PASS_TOKENS * 3, 7, 40], [16] * (PASS_TOKENS // 16 + 1)], ids=["long", "many"])
def test_the_graph_encodes_a_limited_number_of_tokens_at_a_time(bert, tmp_path, lengths):
    network, tokens, settings = classifier(bert), tiny.random_tokens(lengths), onnxruntime.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(build_graph(network, int8=False), settings)
    np.testing.assert_allclose(session.run(["logits"], tokens.padded())[0], network.logits(tokens), atol=1e-4)
    runs = [each.get("args", {}) for each in json.loads(Path(session.end_profiling()).read_bytes())]
    shapes = [each["input_type_shape"][0]["float"] for each in runs if each.get("op_name") == "LayerNormalization"]
    assert PASS_TOKENS - WINDOWS.size < max(shape[0] for shape in shapes) <= PASS_TOKENS


@pytest.mark.parametrize(("int8", "processor"), [(False, "any"), (True, "any"), (True, "vnni")])
def test_short_rows_get_the_same_bits_as_without_windows(bert, int8, processor):
    networks, tokens = [classifier(bert), classifier(bert, None)], tiny.random_tokens([18, 3, 9])
    np.testing.assert_array_equal(*(each.logits(tokens) for each in networks))
    graphs = (build_graph(each, int8=int8, processor=processor) for each in networks)
    np.testing.assert_array_equal(*(Session(each).logits(tokens) for each in graphs))


def test_a_document_of_many_passes_gets_its_gradient_without_keeping_their_activations(bert):
    network, results = classifier(bert).requires_grad_(), []
    split = network.split(tiny.random_tokens([600, 7]))
    for pass_tokens in 10_000, 100:
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            loss = network.read_rows(split, np.arange(2), lambda batch, _: network(batch), pass_tokens).square().sum()
        results.append((torch.autograd.grad(loss, list(network.parameters())), sum(kept)))
    (exact, all_kept), (recomputed, few_kept) = results
    torch.testing.assert_close(recomputed, exact, atol=1e-4, rtol=1e-3)
    assert few_kept < all_kept / 100
