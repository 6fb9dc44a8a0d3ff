"""model.onnx in ONNX Runtime."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from bertsmith.data.batching import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.inference.cores import usable_cores

BATCH_TOKENS = 1024  # fewer leave the cost of each operator's call unshared, and more fall out of the cache


def import_onnxruntime() -> ModuleType:
    """Imports it from whichever distribution has it, such as onnxruntime-gpu."""
    # Official builds report to Microsoft unless this is set before the library starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Session:
    def __init__(self, graph: Path | bytes, *, threads: int = 0, lanes: int = 1) -> None:
        """`lanes` batches run at once, each on `threads` threads. With 0, on all the usable cores."""
        onnxruntime = import_onnxruntime()
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, self._lanes = threads or usable_cores(), lanes
        # A pattern is kept for each shape of the inputs, which does not even fix the number of packed tokens.
        settings.enable_mem_pattern = False
        # Threads that spin after a run take the cores from the tokenizer, or from a session timed beside this one.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base class
            if isinstance(graph, bytes):
                raise
            raise InputError(f"{graph} cannot be loaded ({error}). Export the model again.") from error
        self._inputs = [given.name for given in self._session.get_inputs()]
        self.batch_tokens = int(self._session.get_modelmeta().custom_metadata_map.get("batch_tokens", BATCH_TOKENS))

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return by_length(lengths, most_rows=self.batch_tokens, most_tokens=self.batch_tokens)

    @contextmanager
    def lanes(self) -> Iterator[Executor]:
        """A run releases the interpreter's lock, so the caller can tokenize meanwhile."""
        pool = ThreadPoolExecutor(self._lanes)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def logits(self, tokens: Tokens) -> np.ndarray:
        padded = tokens.padded()
        (logits,) = self._session.run(["logits"], {name: padded[name] for name in self._inputs})
        return logits if tokens.word_starts is None else logits[padded["attention_mask"] == 1][tokens.word_starts]
