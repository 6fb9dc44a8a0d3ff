"""`serve` on Banking77: beside plain FastAPI endpoints, beside `predict`, one row at a time, and overloaded."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import uvloop

from benchmarks.common import BATCH_SIZE, bertsmith, read, spread, table
from benchmarks.kept import default_models, runs_folder
from bertsmith import load
from bertsmith.inference.cores import usable_cores

TURNS = 3
TURN_SECONDS = 4.0
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment
CONNECTIONS = 64
BATCH_CONNECTIONS = 4
OVERLOAD = 10
OVERLOAD_SECONDS = 60
OVERLOAD_CONNECTIONS = 900  # more than the queue holds, and fewer than the usual limit on open files
LENGTH = re.compile(rb"content-length: (\d+)")


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Connection(asyncio.Protocol):
    """A client that does as little as it can: requests are ready bytes, and only a response's length is parsed."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self._received = transport, b""

    def send(self, request: bytes) -> Awaitable[tuple[int, bytes]]:
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._response

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, found, body = self._received.partition(b"\r\n\r\n")
        if found and len(body) == int(LENGTH.search(head)[1]):
            self._received = b""
            self._response.set_result((int(head[9:12]), body))

    def connection_lost(self, error: Exception | None) -> None:
        if not self._response.done():
            self._response.set_exception(ConnectionError(error))


def run(scratch: Path) -> str:
    teacher, small = default_models("Banking77", runs_folder(scratch) / "Banking77")
    bertsmith("export", teacher, "--int8", "--out", int8 := scratch / "int8")
    texts = np.random.default_rng(0).permutation([row["text"] for row in read("banking77/test.csv")]).tolist()
    with _start("bertsmith", "serve", small, "--port", 0, "--json") as server:
        rows = [_latency(server, texts)]
    with _start("bertsmith", "serve", int8, "--port", 0, "--json") as server:
        capacity, beside_peers = _single_rows(server, int8, teacher, texts)
        rows = [*beside_peers, _batches(server, int8, texts), *rows, _overload(server, int8, texts, capacity)]
    return table(["Load", "`serve`", "Compared with", "Ratio"], rows)


@contextmanager
def _start(module: str, *arguments: object) -> Iterator[Server]:
    environment = os.environ | {"BERTSMITH_API_KEY": "", "ORT_DISABLE_TELEMETRY": "1"}
    environment["OMP_NUM_THREADS"] = str(usable_cores())  # the same for every server
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            port = int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()


def _requests(inputs: Sequence[object], path: str = "/predict") -> list[bytes]:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "
    bodies = (json.dumps({"inputs": each}) for each in inputs)
    return [f"{head}{len(body)}\r\n\r\n{body}".encode() for body in bodies]


def _on_connections(server: Server, count: int, work: Callable[[Connection], Awaitable[None]]) -> float:
    """Run `work` on so many connections at once, and return the seconds that it took."""

    async def main() -> float:
        connect = asyncio.get_running_loop().create_connection
        connections = [(await connect(Connection, "127.0.0.1", server.port))[1] for _ in range(count)]
        started = time.perf_counter()
        await asyncio.gather(*map(work, connections))
        seconds = time.perf_counter() - started
        for connection in connections:
            connection.transport.close()
        return seconds

    time.sleep(PAUSE_SECONDS)
    return uvloop.run(main())


def _turn(server: Server, requests: Sequence[bytes], connections: int) -> tuple[float, list[float]]:
    """Send each connection's next request when its last is answered. Return requests a second, and their times."""
    remaining, times = cycle(requests), []

    async def work(connection: Connection) -> None:
        end = time.perf_counter() + TURN_SECONDS
        while (started := time.perf_counter()) < end:
            status, body = await connection.send(next(remaining))
            assert status == 200, body
            times.append(time.perf_counter() - started)

    seconds = _on_connections(server, connections, work)
    return len(times) / seconds, times


def _single_rows(server: Server, int8: Path, teacher: Path, texts: list[str]) -> tuple[float, list[list[str]]]:
    """Take turns with the peers. Of a peer's `def` and `async def` endpoints, the faster counts."""
    names = {"FastAPI around the same file": ("onnx", int8), "FastAPI around `pipeline`": ("pipeline", teacher)}
    with ExitStack() as stack:
        peers = [stack.enter_context(_start("benchmarks.serve_peers", *each)) for each in names.values()]
        contenders = [(server, "/predict"), *((peer, path) for peer in peers for path in ("/def", "/async"))]
        turns = [
            [_turn(each, _requests(texts, path), CONNECTIONS)[0] for each, path in contenders] for _ in range(TURNS)
        ]
    ours, *others = np.transpose(turns)
    fastest = (max(pair, key=np.median) for pair in (others[:2], others[2:]))
    name = f"{CONNECTIONS} connections of single rows, int8 MiniLM"
    rows = [_ratio_row(name, ours, peer, theirs) for peer, theirs in zip(names, fastest, strict=True)]
    return float(np.median(ours)), rows


def _batches(server: Server, int8: Path, texts: list[str]) -> list[str]:
    """Take turns with `predict`, which gets all rows at once, and so can sort them all by length."""
    starts = range(0, len(texts) - BATCH_SIZE + 1, BATCH_SIZE)
    requests = _requests([[[text] for text in texts[start : start + BATCH_SIZE]] for start in starts])
    model, ours, theirs = load(int8), [], []
    model.predict(texts)
    for _ in range(TURNS):
        ours.append(BATCH_SIZE * _turn(server, requests, BATCH_CONNECTIONS)[0])
        started = time.perf_counter()
        theirs.append(len(model.predict(texts)) / (time.perf_counter() - started))
    name = f"{BATCH_CONNECTIONS} connections of {BATCH_SIZE} rows, int8 MiniLM"
    return _ratio_row(name, ours, "`load().predict` on all rows", theirs)


def _ratio_row(name: str, ours: Sequence[float], peer: str, theirs: Sequence[float]) -> list[str]:
    rates = f"{np.median(ours):,.0f} rows/s", f"{peer}: {np.median(theirs):,.0f}"
    return [name, *rates, spread(np.divide(ours, theirs))]


def _latency(server: Server, texts: list[str]) -> list[str]:
    median, slow = 1000 * np.quantile(_turn(server, _requests(texts), 1)[1], [0.5, 0.99])
    return ["One row at a time, the default build", f"median {median:.2f} ms; 99% within {slow:.1f} ms", "", ""]


def _overload(server: Server, int8: Path, texts: list[str], capacity: float) -> list[str]:
    """Send on a schedule, whatever the server answers. Check each answer against `predict`, and watch the memory."""
    seconds, rate = OVERLOAD_SECONDS, OVERLOAD * capacity
    cases = cycle(zip(_requests(texts), load(int8).predict(texts), strict=True))
    statuses: Counter[int] = Counter()
    memory: list[int] = []
    started = sent = wrong = 0

    async def work(connection: Connection) -> None:
        nonlocal started, sent, wrong
        started = started or time.perf_counter()
        while (due := sent / rate) < seconds and (now := time.perf_counter() - started) < seconds:
            sent += 1
            if now > len(memory) * seconds / 100:
                memory.append(server.process.memory_info().rss)
            await asyncio.sleep(max(0, due - now))
            request, expected = next(cases)
            status, body = await connection.send(request)
            statuses[status] += 1
            if status == 200:
                best = json.loads(body[1 : body.index(b"}") + 1])
                wrong += best["label"] != expected.label or abs(best["score"] - expected.score) > 1e-4

    taken = _on_connections(server, OVERLOAD_CONNECTIONS, work)
    counts = ", ".join(f"{count:,} of {status}" for status, count in sorted(statuses.items()))
    early, late = (max(part) / 1e6 for part in (memory[: len(memory) // 5], memory))
    outcome = (
        f"{counts}; {wrong:,} answers unlike `predict`'s; {early:.0f} MB in the first fifth, {late:.0f} MB at most"
    )
    offered = f"{sent / seconds / capacity:.1f} times what it can serve, for {seconds:.0f} s"
    return [offered, f"{statuses[200] / taken:,.0f} rows/s; {outcome}", "", ""]
