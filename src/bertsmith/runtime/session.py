"""model.onnx in ONNX Runtime."""

import os
from pathlib import Path

import numpy as np

from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError


class Session:
    def __init__(self, graph: Path | bytes) -> None:
        # Official builds report to Microsoft unless this is set before the library starts.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        # Threads that spin after a run take the cores from the tokenizer, or from a session timed beside this one.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base class
            if isinstance(graph, bytes):
                raise
            raise InputError(f"{graph} cannot be loaded ({error}). Export the model again.") from error
        self._inputs = [given.name for given in self._session.get_inputs()]

    def logits(self, tokens: Tokens) -> np.ndarray:
        padded = tokens.padded()
        (logits,) = self._session.run(["logits"], {name: padded[name] for name in self._inputs})
        return logits if tokens.marks is None else logits[padded["attention_mask"] == 1][tokens.marks]
