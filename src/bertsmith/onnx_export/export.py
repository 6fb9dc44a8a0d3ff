"""Writing model.onnx. No graph is kept before it has been compared with PyTorch."""

from functools import singledispatch
from pathlib import Path

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.inference.files import atomic
from bertsmith.inference.session import Session
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.model.network import Network
from bertsmith.model.rounding import linears
from bertsmith.onnx_export.encoder import add_classifier
from bertsmith.onnx_export.graph import Graph, Inputs
from bertsmith.onnx_export.int8 import simulated
from bertsmith.options import Processor
from bertsmith.tasks.head import head_class

LARGEST_FILE = 2**31  # protobuf's limit
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.1
ROUNDING_ERRORS_ALLOWED = 3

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


add_network.register(add_classifier)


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


def write_onnx(network: Classifier, path: Path, sample: Tokens, *, int8: bool, processor: Processor = "any") -> float:
    """Returns the relative error of the file's logits on `sample`, beside those of `network` in fp32."""
    exact = network.logits(sample)
    if not np.isfinite(exact).all():
        raise InputError("The model's logits are not finite, so it cannot be exported. Train it again.")
    size = max(1.0, _rms(exact))  # a model that is unsure of everything has logits near 0
    if int8:
        # What rounding does is the model's affair, and can be much. Beside the twin, only a few ties fall otherwise,
        # though they can grow to the size of that error on the way up.
        expected = simulated(network, processor).logits(sample)
        allowed = INT8_TOLERANCE * size + ROUNDING_ERRORS_ALLOWED * _rms(expected - exact)
    else:
        expected, allowed = exact, FP32_TOLERANCE * size
    if any(linear.fake_quantizers for linear in linears(network).values()):  # the model's own rounding has ties too
        unrounded = Classifier(network.spec, network.head.out_features).assign(network.state_dict())
        allowed += ROUNDING_ERRORS_ALLOWED * _rms(unrounded.logits(sample) - exact)
    with atomic(path) as file:
        file.write_bytes(build_graph(network, int8=int8, processor=processor))
        found = Session(file).logits(sample)
        if not (error := _rms(found - expected)) <= allowed:
            raise RuntimeError(
                f"The ONNX graph is not kept: its logits are {error:.2g} from PyTorch's, not {allowed:.2g}."
            )
    return _rms(found - exact) / size


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.square(x).mean()))
