"""Measuring speed. Rivals take turns on the same batches, so that a machine's changing load hits them alike."""

import time
from collections.abc import Sequence

import numpy as np

from bertsmith.data.order import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.runtime.predictor import Network

SAMPLE_TOKENS = 4000
LATENCY_ROWS = 32
LEAST_ROUNDS = 3
LEAST_SECONDS = 1.0


def throughputs(networks: Sequence[Network], tokens: Tokens) -> list[float]:
    """Rows per second on length-sorted batches, taken evenly from the shortest to the longest."""
    batches = by_length(tokens.lengths)
    count = max(1, round(len(batches) * min(1, SAMPLE_TOKENS / len(tokens.ids))))
    chosen = [tokens.take(batches[index]) for index in _evenly(count, len(batches))]
    return (sum(map(len, chosen)) / _seconds(networks, chosen).sum(1)).tolist()


def latencies_ms(networks: Sequence[Network], tokens: Tokens) -> list[float]:
    """The median time for one row alone."""
    count = min(LATENCY_ROWS, len(tokens), max(1, round(SAMPLE_TOKENS / tokens.lengths.mean())))
    rows = np.argsort(tokens.lengths)[_evenly(count, len(tokens))]
    return (1000 * np.median(_seconds(networks, [tokens.take(row) for row in rows[:, None]]), axis=1)).tolist()


def _evenly(count: int, total: int) -> np.ndarray:
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def _seconds(networks: Sequence[Network], batches: Sequence[Tokens]) -> np.ndarray:
    """[networks, batches]: the median over rounds, which also discards a first, cold one."""
    rounds: list[np.ndarray] = []
    while len(rounds) < LEAST_ROUNDS or np.sum(rounds) < LEAST_SECONDS:
        rounds.append(np.array([[_time(network, batch) for batch in batches] for network in networks]))
    return np.median(rounds, axis=0)


def _time(network: Network, batch: Tokens) -> float:
    started = time.perf_counter()
    network.logits(batch)
    return time.perf_counter() - started
