"""Exports candidates as ONNX graphs, and times them beside the original's fp32 export."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bertsmith.choices import Processor
from bertsmith.data.batching import by_length, take_within
from bertsmith.data.examples import Text, Words
from bertsmith.data.tokens import Tokens
from bertsmith.inference.embedding.vectors import embed_texts
from bertsmith.inference.hub import ONNX_FILE
from bertsmith.inference.predictor import Runnable, assemble_model, make_predictor, run
from bertsmith.inference.session import BATCH_TOKENS, Session
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.model.network import Network
from bertsmith.model.student import Cascade
from bertsmith.onnx_export.export import build_graph, write_onnx
from bertsmith.report.terminal import only_errors

SAMPLE_TOKENS = 4000
SERVING_TOKENS = 60_000
LATENCY_ROWS = 32
SAMPLE_ROWS, VERIFIED_TOKENS = 16, 16_384
NEAR_THRESHOLD = 0.05  # standard deviations
LEAST_ROUNDS = 3
LEAST_SECONDS = 1.0


def throughputs(networks: Sequence[Runnable], texts: Sequence[Tokens]) -> list[float]:
    """Measure rows per second on length-sorted batches of the same texts, each as its own tokenizer reads them."""
    count = _batches_within(texts[0], SAMPLE_TOKENS)
    samples = [_sample(tokens, count) for tokens in texts]
    rows = np.array([sum(map(len, batches)) for batches in samples])
    return (rows / _seconds(networks, samples).sum(1)).tolist()


def serving_throughputs(original: Session, candidate: Session, tokens: Tokens) -> list[float]:
    """Measure rows per second in the batches that `predict` makes.

    A cascade's time depends on which rows it gets, so these must be new to it, and many.
    """
    samples, order = [], np.random.default_rng(0).permutation(len(tokens))
    for session in (original, candidate):
        if session.batch_tokens > BATCH_TOKENS:
            chosen = tokens.take(take_within(order, tokens.lengths, SERVING_TOKENS, min_rows=1))
        else:  # as many rows as an encoder has time for, with the same spread of lengths
            count = min(len(tokens), max(2, round(SAMPLE_TOKENS / tokens.lengths.mean())))
            chosen = tokens.take(np.argsort(tokens.lengths)[_evenly(count, len(tokens))])
        samples.append([chosen.take(rows) for rows in session.batches(chosen.lengths)])
    seconds: list[list[float]] = []
    while len(seconds) < LEAST_ROUNDS or np.sum(seconds) < LEAST_SECONDS / 2:
        turns = zip((original, candidate), samples, strict=True)
        seconds.append([sum(_time(session, batch) for batch in batches) for session, batches in turns])
    sizes = np.array([sum(len(batch.ids) for batch in batches) for batches in samples]) / tokens.lengths.mean()
    return (sizes / np.median(seconds, axis=0)).tolist()


def texts_per_second(
    export: "OnnxModel", model: Model, texts: Sequence[Text], expected: float, *, query: bool = False
) -> float:
    """Time `load(folder).predict`, or `embed`, on as many new texts as take about a second at the `expected` rate."""
    order = np.random.default_rng(0).permutation(len(texts))[: max(2, round(expected))].tolist()
    given = [text if isinstance(text, Words) or len(text) > 1 else text[0] for text in map(texts.__getitem__, order)]
    seconds: list[float] = []
    while len(seconds) < LEAST_ROUNDS and sum(seconds) < LEAST_SECONDS / 2:
        answer = _load_anew(export.graph, model, query=query)  # since it caches words
        with only_errors():  # rows that are cut have been reported
            answer(given[:2])
            started = time.perf_counter()
            answer(given)
            seconds.append(time.perf_counter() - started)
    return len(given) / float(np.median(seconds))


def _load_anew(graph: bytes, model: Model, *, query: bool) -> Callable[[list[Any]], object]:
    if model.manifest.embedding:
        return partial(embed_texts, assemble_model(graph, deepcopy(model.tokenizer), model.manifest), query=query)
    return make_predictor(graph, model.tokenizer, model.manifest).predict


def pass_seconds(networks: Sequence[Runnable], tokens: Tokens) -> list[float]:
    """Time each network on the same small sample of length-sorted batches."""
    sample = _sample(tokens, _batches_within(tokens, SAMPLE_TOKENS // 2))
    return _seconds(networks, [sample] * len(networks), patience=3).sum(1).tolist()  # differences need more care


def latencies_ms(networks: Sequence[Runnable], texts: Sequence[Tokens]) -> list[float]:
    """Measure the median time for one row alone."""
    count = min(LATENCY_ROWS, len(texts[0]), max(1, round(SAMPLE_TOKENS / texts[0].lengths.mean())))
    rows = [np.argsort(tokens.lengths)[_evenly(count, len(tokens))] for tokens in texts]
    samples = [list(map(tokens.take, chosen[:, None])) for tokens, chosen in zip(texts, rows, strict=True)]
    return (1000 * np.median(_seconds(networks, samples), axis=1)).tolist()


def _batches_within(tokens: Tokens, budget: int) -> int:
    return max(1, round(len(by_length(tokens.lengths)) * min(1, budget / len(tokens.ids))))


def _sample(tokens: Tokens, count: int) -> list[Tokens]:
    """Take batches evenly from the longest to the shortest."""
    batches = by_length(tokens.lengths)
    return [tokens.take(batches[index]) for index in _evenly(count, len(batches))]


def _evenly(count: int, total: int) -> np.ndarray:
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def _seconds(networks: Sequence[Runnable], samples: Sequence[Sequence[Tokens]], patience: int = 1) -> np.ndarray:
    """Return the seconds [networks, batches]. Each is a median over rounds, which discards a first, cold one."""
    rounds: list[np.ndarray] = []
    while len(rounds) < patience * LEAST_ROUNDS or np.sum(rounds) < LEAST_SECONDS:
        turns = zip(networks, samples, strict=True)
        rounds.append(np.array([[_time(network, batch) for batch in batches] for network, batches in turns]))
    return np.median(rounds, axis=0)


def _time(network: Runnable, batch: Tokens) -> float:
    started = time.perf_counter()
    network.logits(batch)
    return time.perf_counter() - started


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX file, as reloaded."""

    session: Session
    graph: bytes
    logits: np.ndarray  # on the evaluation rows


@dataclass(frozen=True)
class BenchmarkData:
    """The training and evaluation rows, as one model's tokenizer reads them."""

    training: Tokens
    evaluation: Tokens

    def export(self, network: Network, *, int8: bool, processor: Processor = "any") -> OnnxModel:
        """Write a candidate to a temporary file, and load it."""
        with TemporaryDirectory() as scratch:
            path = Path(scratch, ONNX_FILE)
            write_onnx(network, path, self.verification_sample(network), int8=int8, processor=processor)
            return self.load(path)

    def load(self, path: Path) -> OnnxModel:
        session = Session(graph := path.read_bytes())
        return OnnxModel(session, graph, run(session, self.evaluation))

    def verification_sample(self, network: Network) -> Tokens:
        """Choose the rows on which a graph is compared with PyTorch."""
        if isinstance(network, Cascade):  # rows for both of its branches, and none whose branch rounding could decide
            doubts = network.student.all_doubts(self.evaluation)
            clear = np.flatnonzero(np.abs(doubts - network.threshold) > NEAR_THRESHOLD * doubts.std())
            if len(order := clear[np.argsort(doubts[clear])]):
                ends = (_within(self.evaluation, rows[: SAMPLE_ROWS // 2]) for rows in (order, order[::-1]))
                return self.evaluation.take(np.union1d(*ends))
        order = np.random.default_rng(0).permutation(len(self.training))
        return self.training.take(_within(self.training, order[:SAMPLE_ROWS]))


def _within(tokens: Tokens, rows: np.ndarray) -> np.ndarray:
    return take_within(rows, tokens.lengths, VERIFIED_TOKENS, min_rows=1)


@dataclass(frozen=True)
class Benchmark:
    before: OnnxModel
    originals: BenchmarkData
    students: BenchmarkData
    processor: Processor

    def export(self, network: Classifier, *, int8: bool) -> OnnxModel:
        return self.students.export(network, int8=int8, processor=self.processor)

    def throughputs(self, session: Session) -> list[float]:
        return throughputs([self.before.session, session], [self.originals.training, self.students.training])

    def speedup(self, network: Classifier) -> float:
        """Measure a shape's speedup in int8, without verifying its graph."""
        before, after = self.throughputs(Session(build_graph(network, int8=True, processor=self.processor)))
        return after / before
