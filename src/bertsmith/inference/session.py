"""Runs model.onnx in ONNX Runtime, on all cores."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from bertsmith.data.batching import by_length
from bertsmith.data.tokens import PROMPT_LENGTHS, Tokens
from bertsmith.errors import InputError
from bertsmith.inference.cores import usable_cores

BATCH_TOKENS = 1024  # fewer leave the cost of each operator's call unshared, and more fall out of the cache
BATCH_TOKENS_KEY = "batch_tokens"  # in the metadata of a graph whose tokens are cheap, however long the row
DEFERRED = "deferred"  # a value inside a cascade's graph [rows]: true where the encoder answers
QUERY = "query"  # an optional input of an embedder with a query side: [1] has the student answer the batch
QUERY_BATCH_TOKENS_KEY = "query_batch_tokens"
SMALL_GRAPH_BYTES = 50_000_000  # up to here, a second copy of the weights is worth its memory

Goal = Literal["latency", "throughput", "both"]
BatchMap = Callable[[Callable[[Any], np.ndarray], Sequence[Any]], Iterable[np.ndarray]]  # as `map`

_thread = threading.local()


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime with its telemetry off, from whichever distribution has it, such as onnxruntime-gpu."""
    # Official builds report to Microsoft unless this is set before the library starts.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def keep_to_one_core(keep: bool = True) -> None:
    """Say whether this thread is one of several that run batches, and so must leave the other cores to the others."""
    _thread.is_worker = keep


def _is_worker() -> bool:
    return getattr(_thread, "is_worker", False)


class Session:
    """A loaded graph.

    One batch is answered soonest when all cores share it, and many when each core runs batches of its own. ONNX Runtime
    fixes a session's threads, so having both takes two sessions, each with its own copy of the weights.
    """

    def __init__(self, graph: Path | bytes, *, goal: Goal = "latency", max_length: int = 0) -> None:
        """`max_length` is the most that attention spans. With the goal "both", a large graph gets what suits it."""
        cores = usable_cores()
        # Attention over a long row takes so much memory that only one may run at a time.
        short_rows = max_length <= BATCH_TOKENS
        threads = 1 if goal == "throughput" and short_rows else cores
        self._session = self._worker_session = _open(graph, threads)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._optional_inputs = [each.name for each in self._session.get_overridable_initializers()]
        self._fixed_inputs: dict[str, np.ndarray] = {}
        stated = self._session.get_modelmeta().custom_metadata_map.get(BATCH_TOKENS_KEY)
        self.batch_tokens = int(stated or BATCH_TOKENS)
        if threads > 1 and goal != "latency":
            size = len(graph) if isinstance(graph, bytes) else graph.stat().st_size
            if goal == "both" and size <= SMALL_GRAPH_BYTES and (stated or short_rows):
                self._worker_session, threads = _open(graph, 1), 1
            elif stated:  # its operators are too small to share between cores
                del self._session, self._worker_session
                self._session = self._worker_session = _open(graph, threads := 1)
        self.workers = cores // threads
        self.is_int8 = "processor" in self._session.get_modelmeta().custom_metadata_map
        self._outputs = [each.name for each in self._session.get_outputs()]  # the logits or vectors, and DEFERRED
        # Of a cascade: the rows that it has run, and how many of them it deferred.
        self.deferrals, self._counting = (0, 0) if DEFERRED in self._outputs else None, threading.Lock()

    def for_queries(self) -> "Session":
        """Return a view of an embedder's graph in which its query side answers."""
        view = copy(self)
        view._fixed_inputs = {QUERY: np.ones(1, np.int64)}
        view.batch_tokens = int(self._session.get_modelmeta().custom_metadata_map[QUERY_BATCH_TOKENS_KEY])
        return view

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Group rows of like length. Large batches are made smaller where there would be under two for each worker."""
        # Few rows differ more in length, and padding them to one would take a fifth more time.
        size = min(self.batch_tokens, max(self.batch_tokens // 4, int(lengths.sum()) // (2 * self.workers)))
        return by_length(lengths, max_rows=size, max_tokens=size)

    @contextmanager
    def parallel_map(self) -> Iterator[BatchMap]:
        """Yield a `map` that starts batches on worker threads, unless they are too few to keep the cores busy.

        A run releases the interpreter's lock, so the caller can tokenize meanwhile.
        """
        few = 1 if self._worker_session is self._session else max(2, self.workers // 2)
        pool: ThreadPoolExecutor | None = None

        def batch_map(function: Callable[[Any], np.ndarray], batches: Sequence[Any]) -> Iterable[np.ndarray]:
            nonlocal pool
            if len(batches) <= few or _is_worker():
                return map(function, batches)
            pool = pool or ThreadPoolExecutor(self.workers, initializer=keep_to_one_core)
            return pool.map(function, batches)

        try:
            yield batch_map
        finally:
            if pool:
                pool.shutdown(cancel_futures=True)

    def logits(self, tokens: Tokens) -> np.ndarray:
        """Return the logits [answers, classes] of one batch."""
        return self.prepare(tokens)()

    def prepare(self, tokens: Tokens) -> Callable[[], np.ndarray]:
        """Pad a batch, and return a function that computes its logits and hardly needs the interpreter's lock."""
        padded = tokens.padded()
        inputs = {name: padded[name] for name in self._inputs} | self._fixed_inputs
        if tokens.prompt_lengths is not None and PROMPT_LENGTHS in self._optional_inputs:  # a student has none
            inputs[PROMPT_LENGTHS] = tokens.prompt_lengths
        words = None if tokens.word_starts is None else np.flatnonzero(padded["attention_mask"])[tokens.word_starts]

        def run() -> np.ndarray:
            session = self._worker_session if _is_worker() else self._session
            logits, *deferred = session.run(self._outputs, inputs)  # in tagging, [rows, longest, classes]
            if self.deferrals:
                with self._counting:
                    self.deferrals = self.deferrals[0] + len(tokens), self.deferrals[1] + int(deferred[0].sum())
            return logits if words is None else logits.reshape(-1, logits.shape[-1]).take(words, axis=0)

        return run


def with_deferred_output(graph: Path) -> bytes:
    """Return a cascade's graph with a second output, from which a session counts the deferred rows.

    The file has `logits` alone, as servers expect. Protocol Buffers merges messages that are joined end to end.
    """
    addition = DEFERRED.encode()
    for field in (1, 12, 7):  # ValueInfoProto.name, in GraphProto.output, in ModelProto.graph
        addition = bytes([field << 3 | 2, len(addition)]) + addition
    return graph.read_bytes() + addition


def _open(graph: Path | bytes, threads: int) -> Any:
    onnxruntime = import_onnxruntime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3  # errors only: it warns of every optional input
    # A pattern is kept for each shape of the inputs, which does not even fix the number of packed tokens.
    settings.enable_mem_pattern = False
    # Threads that spin after a run take the cores from the tokenizer, or from a session timed beside this one.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base class
        if isinstance(graph, bytes):
            raise
        raise InputError(f"{graph} cannot be loaded ({error}). Export the model again.") from error
