"""Writing model.onnx. No graph is kept before it has been compared with PyTorch."""

from functools import singledispatch
from pathlib import Path

import numpy as np

from bertsmith.choices import Processor
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.session import Session
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.model.network import Network
from bertsmith.model.rounding import linears
from bertsmith.model.student import Cascade, TwoSided
from bertsmith.onnx_export.embedder import add_embedder
from bertsmith.onnx_export.encoder import add_classifier
from bertsmith.onnx_export.graph import Graph, Inputs
from bertsmith.onnx_export.int8 import fake_quantize_network
from bertsmith.onnx_export.student import add_cascade, add_student, add_two_sided
from bertsmith.registry import gives_vectors
from bertsmith.tasks.head import head_class

LARGEST_FILE = 2**31  # protobuf's limit
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.1
STUDENT_TOLERANCE = 0.02  # PyTorch rounds as its graph does, but for a few ties
ROUNDING_ERRORS_ALLOWED = 3
LEAST_VECTOR_SIZE = 1e-6

# Where the user gives no text, the comparison runs on these, which are of mixed length.
SAMPLE_TEXTS = (
    "Thanks!",
    "Where is my order?",
    "I was charged twice this month, and nobody has answered my e-mails.",
    "A warm, funny film with a weak ending.",
    "The central bank left its rate at 4.25% on Thursday, as most economists had expected, and said that prices "
    "were still rising too fast for a cut before the summer.",
    "What is the longest river in South America?",
    "This is the worst update so far: the app crashes whenever I open the settings.",
    "She scored twice in the second half, and the team reached the final for the first time.",
)


@singledispatch
def add_network(network: Network, graph: Graph, inputs: Inputs) -> str:
    """Write a network into the graph, and return the name of its logits [rows or packed tokens, outputs]."""
    raise NotImplementedError(type(network))


for writer in (add_classifier, add_embedder, add_student, add_cascade, add_two_sided):
    add_network.register(writer)


def build_graph(network: Network, *, int8: bool, processor: Processor = "any") -> bytes:
    graph = Graph(int8=int8, processor=processor)
    ids, mask = graph.input("input_ids"), graph.input("attention_mask")
    inputs = Inputs(ids, mask, graph.input("token_type_ids") if network.takes_token_types else None)
    head_class(network.task).write_output(graph, add_network(network, graph, inputs), mask, network.outputs)
    return graph.serialize()


def check_size(model: Model, *, int8: bool) -> None:
    size = sum(weight.numel() for weight in model.weights.values()) * (1 if int8 else 4)
    if size >= LARGEST_FILE:
        raise InputError(f"{model.name} needs {size / 1e9:.1f} GB, and an ONNX file holds 2.1. Use export --int8.")


def write_onnx(network: Network, path: Path, sample: Tokens, *, int8: bool, processor: Processor = "any") -> float:
    """Write the graph if it answers `sample` as PyTorch does. Return its relative error beside `network`."""
    exact = network.logits(sample)
    if not np.isfinite(exact).all():
        raise InputError("The model's logits are not finite, so it cannot be exported. Train it again.")
    # A model that is unsure of everything has logits near 0. A vector's numbers are small because they are many.
    size = max(LEAST_VECTOR_SIZE if gives_vectors(network.task) else 1.0, _rms(exact))
    expected, allowed = exact, STUDENT_TOLERANCE * size
    if isinstance(network, Classifier):
        expected, allowed = _expected_logits(network, sample, size, int8=int8, processor=processor)
    elif isinstance(network, TwoSided):
        expected, allowed = _expected_logits(network.encoder, sample, size, int8=int8, processor=processor)
    elif isinstance(network, Cascade):
        of_encoder, more = _expected_logits(network.encoder, sample, size, int8=int8, processor=processor)
        deferred = np.repeat(network.student.doubts(sample) > network.threshold, sample.answers)
        expected, allowed = np.where(deferred[:, None], of_encoder, exact), allowed + more
    with atomic(path) as file:
        file.write_bytes(build_graph(network, int8=int8, processor=processor))
        session = Session(file)
        _check(actual := session.logits(sample), expected, allowed)
        if isinstance(network, TwoSided):
            _check(session.for_queries().logits(sample), network.student.logits(sample), STUDENT_TOLERANCE * size)
    return _rms(actual - exact) / size


def _check(actual: np.ndarray, expected: np.ndarray, allowed: float) -> None:
    if not (error := _rms(actual - expected)) <= allowed:
        raise RuntimeError(f"The ONNX graph is not kept: its logits are {error:.2g} from PyTorch's, not {allowed:.2g}.")


def _expected_logits(
    network: Classifier, sample: Tokens, size: float, *, int8: bool, processor: Processor
) -> tuple[np.ndarray, float]:
    """Return the logits that an encoder's graph should give, and how far from them it may be."""
    expected = exact = network.logits(sample)
    allowed = FP32_TOLERANCE * size
    if int8:
        # Compare with the fake-quantized model, not with fp32: quantization error is not an export bug. A few ties
        # still round the other way, and that can grow to the size of this error on the way up.
        expected = fake_quantize_network(network, processor).logits(sample)
        allowed = INT8_TOLERANCE * size + ROUNDING_ERRORS_ALLOWED * _rms(expected - exact)
    if any(linear.fake_quantizers for linear in linears(network).values()):  # the model's own rounding has ties too
        unrounded = network.with_spec(network.spec).assign(network.state_dict())
        allowed += ROUNDING_ERRORS_ALLOWED * _rms(unrounded.logits(sample) - exact)
    return expected, allowed


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean()))
