"""Writing model.onnx. No graph is kept before it has been compared with PyTorch."""

from pathlib import Path

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.folder import Model
from bertsmith.model.onnx_graph import build_graph
from bertsmith.runtime.files import atomic
from bertsmith.runtime.session import Session

LARGEST_FILE = 2**31  # protobuf's limit
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.3  # rounding gives a few percent; a wrong graph gives about 1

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


def check_size(model: Model, *, int8: bool) -> None:
    size = sum(weight.numel() for weight in model.weights.values()) * (1 if int8 else 4)
    if size >= LARGEST_FILE:
        raise InputError(f"{model.name} needs {size / 1e9:.1f} GB, and an ONNX file holds 2.1. Use export --int8.")


def write_onnx(network: Classifier, path: Path, sample: Tokens, *, int8: bool) -> float:
    """Returns the relative error of the file's logits on `sample`."""
    expected = network.logits(sample)
    with atomic(path) as file:
        file.write_bytes(build_graph(network, int8=int8))
        error = float(np.linalg.norm(Session(file).logits(sample) - expected) / (np.linalg.norm(expected) + 1e-6))
        if not error <= (INT8_TOLERANCE if int8 else FP32_TOLERANCE):
            raise RuntimeError(f"The ONNX graph is not kept: its logits differ from PyTorch's by {error:.2%}.")
    return error
