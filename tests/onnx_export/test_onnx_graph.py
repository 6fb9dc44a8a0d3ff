import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from bertsmith.compression.prune.pruning import slice_units
from bertsmith.inference.session import Session
from bertsmith.model.io.folder import open_model
from bertsmith.onnx_export import export
from bertsmith.onnx_export.export import build_graph
from bertsmith.onnx_export.int8 import fake_quantize_network
from tests import tiny

TOKENS = tiny.random_tokens([7, 60, 1, 2, 31, 7])
SHAPES = {
    "whole": (4, 64, 4, 64, 4, 64),
    "pruned": (3, 17, 1, 48, 2, 5),
    "a layer with no heads": (2, 16, 0, 16, 2, 16),
    "empty layers": (0, 0, 1, 0, 2, 0),
    "a last layer with no heads": (2, 16, 2, 16, 0, 16),
    "nothing left": (0, 0, 0, 0, 0, 0),
}


def slice_to_shape(folder, shape):
    return slice_units(open_model(folder).classifier(), [torch.arange(count) for count in SHAPES[shape]])


@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_equals_pytorch(family_folder, shape):
    network = slice_to_shape(family_folder, shape)
    graph = build_graph(network, int8=False)
    onnx.checker.check_model(graph)
    np.testing.assert_allclose(Session(graph).logits(TOKENS), network.logits(TOKENS), atol=1e-4)


def optimized(graph, folder):
    """What ONNX Runtime makes of the graph as it loads."""
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(graph, settings)
    return onnx.load(folder / "optimized.onnx").graph


@pytest.mark.parametrize("int8", [False, True])
def test_onnxruntime_does_not_put_its_slow_norm_back(bert, tmp_path, int8):
    nodes = optimized(build_graph(slice_to_shape(bert, "whole"), int8=int8), tmp_path).node
    assert [node.op_type for node in nodes if "Norm" in node.op_type] == ["LayerNormalization"] * 7


@pytest.mark.parametrize("activation", ["relu", "gelu_new"])
def test_other_activations(tmp_path, activation):
    network = open_model(tiny.save(tmp_path, hidden_act=activation)).classifier()
    np.testing.assert_allclose(
        Session(build_graph(network, int8=False)).logits(TOKENS), network.logits(TOKENS), atol=1e-5
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_int8_equals_its_twin_and_is_close_to_fp32(family_folder, shape):
    network = slice_to_shape(family_folder, shape)
    found, expected = Session(build_graph(network, int8=True)).logits(TOKENS), network.logits(TOKENS)
    assert 0 < np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)
    # In a few rows, a value halfway between two integers is rounded the other way.
    assert np.abs(found - fake_quantize_network(network).logits(TOKENS)).max(1).min() < 1e-5
    np.testing.assert_allclose(found, fake_quantize_network(network).logits(TOKENS), atol=0.03)


def test_int8_matrices_cannot_saturate_without_vnni(bert):
    graph = onnx.load_from_string(build_graph(slice_to_shape(bert, "whole"), int8=True)).graph
    assert largest_weights(graph) == {("int8", 64)}


def largest_weights(graph):
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = [constants[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(matrices) == 18
    return {(matrix.dtype.name, int(np.abs(matrix.astype(int)).max())) for matrix in matrices}


@pytest.mark.parametrize("shape", ["whole", "pruned"])
def test_a_graph_for_vnni_equals_its_twin(family_folder, shape):
    network = slice_to_shape(family_folder, shape)
    graph = build_graph(network, int8=True, processor="vnni")
    onnx.checker.check_model(graph)
    differences = np.abs(Session(graph).logits(TOKENS) - fake_quantize_network(network, "vnni").logits(TOKENS)).max(1)
    assert differences.min() < 1e-5 and differences.max() < 0.03


def deciding(graph, *, exact):
    """With the outcome of the graph's test of the processor fixed."""
    model = onnx.load_from_string(graph)
    (test,) = (node for node in model.graph.node if node.op_type == "Equal")
    test.op_type = "LessOrEqual" if exact else "Greater"
    return model.SerializeToString()


@pytest.mark.skipif(not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86")
def test_a_graph_for_vnni_is_right_on_a_processor_without_it(bert, tmp_path):
    """valgrind emulates one with AVX2 alone."""
    network, tokens = slice_to_shape(bert, "whole"), tiny.random_tokens([3] * 6)
    graph = build_graph(network, int8=True, processor="vnni")
    (tmp_path / "given.onnx").write_bytes(graph)
    (tmp_path / "trusting.onnx").write_bytes(deciding(graph, exact=True))
    feed = {name: array.tolist() for name, array in tokens.padded().items()}
    code = f"""
import onnxruntime
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
sessions = [onnxruntime.InferenceSession(name, settings) for name in ("given.onnx", "trusting.onnx")]
print([session.run(None, {feed})[0].tolist() for session in sessions])
"""
    command = ["valgrind", "--tool=none", "-q", sys.executable, "-c", code]
    found = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    given, trusting = np.median(np.abs(found - fake_quantize_network(network, "vnni").logits(tokens)).max(2), axis=1)
    assert given < 1e-5 and trusting > 1e-2


def test_a_graph_for_vnni_answers_alike_with_signed_and_unsigned_weights(bert, tmp_path):
    given = build_graph(slice_to_shape(bert, "whole"), int8=True, processor="vnni")
    failing = deciding(given, exact=False)
    assert largest_weights(optimized(failing, tmp_path)) == {("uint8", 255)}
    np.testing.assert_array_equal(Session(failing).logits(TOKENS), Session(given).logits(TOKENS))


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_does_not_depend_on_its_batch(bert, int8):
    session = Session(build_graph(slice_to_shape(bert, "pruned"), int8=int8))
    alone = np.concatenate([session.logits(TOKENS.take(np.array([row]))) for row in range(len(TOKENS))])
    np.testing.assert_allclose(session.logits(TOKENS), alone, atol=1e-5)


@pytest.mark.parametrize("int8", [False, True])
def test_padding_changes_nothing_on_either_side(bert, int8):
    session = onnxruntime.InferenceSession(build_graph(slice_to_shape(bert, "pruned"), int8=int8))
    tight = TOKENS.padded()
    wide = {name: np.pad(array, ((0, 0), (0, 40))) for name, array in tight.items()}
    left = {
        name: np.stack([np.roll(row, -length) for row, length in zip(array, TOKENS.lengths, strict=True)])
        for name, array in wide.items()
    }
    for inputs in (wide, left):
        np.testing.assert_array_equal(session.run(None, inputs), session.run(None, tight))


def test_inputs_and_output(family_folder):
    model = open_model(family_folder)
    session = onnxruntime.InferenceSession(build_graph(model.classifier(), int8=False))
    segments = ["token_type_ids"] * (model.config.stock["model_type"] in ("bert", "electra"))
    expected = [(name, "tensor(int64)") for name in ["input_ids", "attention_mask", *segments]]
    assert [(given.name, given.type) for given in session.get_inputs()] == expected
    assert [(result.name, result.shape) for result in session.get_outputs()] == [("logits", ["batch", 3])]


@pytest.mark.parametrize("int8", [False, True])
def test_a_wrong_graph_is_not_kept(bert, tmp_path, monkeypatch, int8):
    monkeypatch.setattr(export, "build_graph", lambda _, **how: build_graph(slice_to_shape(bert, "pruned"), **how))
    with pytest.raises(RuntimeError, match="not kept"):
        export.write_onnx(slice_to_shape(bert, "whole"), tmp_path / "model.onnx", TOKENS, int8=int8)
    assert not list(tmp_path.iterdir())
