"""Many requests at once: batching, failures within a batch, the queue's limits, and shutdown."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import bertsmith
from bertsmith.inference.session import Session
from bertsmith.serving import guards
from tests import tiny
from tests.serving.servers import Client, receive, serve, until

TEXTS = [text for text, _ in tiny.rows(200, seed=4, longest=30)]


class Gate:
    """Holds the model's runs until it is opened. The word unused0 makes a run raise, and unused1 gives its row NaN."""

    def __init__(self, monkeypatch):
        self.opened, self.entered, self.is_broken = threading.Event(), threading.Event(), False
        self.holds, logits = lambda tokens: True, Session.logits

        def held(session, tokens):
            if self.holds(tokens):
                self.entered.set()
                if not self.opened.wait(60):
                    self.opened.set()  # or each half of a failed batch would wait as long again
                    raise TimeoutError
            if self.is_broken or tiny.WORDS.index("unused0") in tokens.ids:
                raise RuntimeError("cannot read unused0")
            has_nan = (tokens.padded()["input_ids"] == tiny.WORDS.index("unused1")).any(1)
            return np.where(has_nan[:, None], np.nan, logits(session, tokens))

        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setattr(Session, "logits", held)

    def queue(self, client, pool, inputs):
        """Keep the worker busy, and let requests pile up behind it."""
        pool.submit(client.predict, "cat")
        assert self.entered.wait(60)
        futures = [pool.submit(client.predict, each) for each in inputs]
        client.wait_for_queue(len(inputs) + 1)
        return futures


@pytest.fixture
def gate(models, monkeypatch):
    models("classification")  # an export runs the graph too
    gate = Gate(monkeypatch)
    yield gate
    gate.opened.set()


def tops(folder, texts):
    predictions = bertsmith.load(folder).predict(texts)
    return [{"score": pytest.approx(each.score, abs=1e-5), "label": each.label} for each in predictions]


def begin(client, length, sent=b""):
    """Send a request's headers, and only a part of its body."""
    connection = client.connect()
    connection.request("POST", "/predict", sent, {"Content-Type": "application/json", "Content-Length": length})
    return closing(connection)


@pytest.mark.parametrize("cores", ["1", "3"])
def test_every_answer_belongs_to_its_request(models, monkeypatch, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", cores)
    expected, rng = tops(models("classification"), TEXTS), np.random.default_rng(0)
    requests = [rng.integers(len(TEXTS), size=rng.choice([1, 1, 2, 32])).tolist() for _ in range(150)]
    with serve(models("classification")) as client, ThreadPoolExecutor(24) as pool:
        assert client.send("/info").body["tokenization_workers"] == int(cores)
        responses = list(pool.map(lambda rows: client.predict([[TEXTS[row]] for row in rows]), requests))
    for rows, response in zip(requests, responses, strict=True):
        assert [scores[0] for scores in response.body] == [expected[row] for row in rows]


def test_a_lone_request_runs_at_once_and_those_that_come_meanwhile_share_a_batch(gate, models):
    with serve(models("classification")) as client, ThreadPoolExecutor(21) as pool:
        futures = gate.queue(client, pool, TEXTS[:20])
        gate.opened.set()
        assert [each.result().body[0] for each in futures] == tops(models("classification"), TEXTS[:20])
        metrics = client.metrics()
    assert (metrics["batch_rows_count"], metrics["batch_rows_bucket 1.0"], metrics["batch_rows_sum"]) == (2, 1, 21)


def test_a_short_text_does_not_wait_for_long_ones(gate, models):
    with serve(models("classification")) as client, ThreadPoolExecutor(3) as pool:
        gate.holds = lambda tokens: len(tokens.ids) > 10
        futures = [pool.submit(client.predict, "cat " * 5000) for _ in range(3)]
        client.wait_for_queue(3)
        assert gate.entered.wait(60)
        assert client.predict("owl").body[:1] == tops(models("classification"), ["owl"])
        assert not any(each.done() for each in futures)
        gate.opened.set()
        assert [each.result().body[:1] for each in futures] == [tops(models("classification"), ["cat " * 5000])] * 3


def test_one_bad_request_does_not_fail_its_batch_and_no_text_is_logged(gate, models, caplog):
    caplog.set_level("DEBUG")
    bad = ["unused0 cat", [["cat"], ["unused1"]]]
    with serve(models("classification")) as client, ThreadPoolExecutor(11) as pool:
        futures = gate.queue(client, pool, [*bad, *TEXTS[:8]])
        gate.opened.set()
        assert [each.result().error for each in futures[:2]] == [(424, "Backend")] * 2
        assert [each.result().body[0] for each in futures[2:]] == tops(models("classification"), TEXTS[:8])
        assert client.send("/health?text=unused2").status == 200
        assert client.metrics()["batch_rows_bucket 16.0"] > client.metrics()["batch_rows_bucket 8.0"]  # all 11 at first
    assert "RuntimeError" in caplog.text and "unused" not in caplog.text


def test_a_word_that_the_tokenizer_refuses_is_named_to_its_request_alone(gate, models, tmp_path):
    path = shutil.copytree(models("classification"), tmp_path / "model") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["unk_token"] = "none"  # as in a tokenizer of codes, which has no such token
    path.write_text(json.dumps(tokenizer))
    with serve(tmp_path / "model") as client, ThreadPoolExecutor(4) as pool:
        futures = gate.queue(client, pool, ["cat", [["dog"], ["a zebra"]], "fig"])
        gate.opened.set()
        assert [each.result().status for each in futures] == [200, 422, 200]
    assert futures[1].result().error == (422, "Tokenizer") and "Text 2: 'zebra'" in futures[1].result().body["error"]


def test_health_is_503_while_the_model_fails_on_any_text(gate, models):
    with serve(models("classification")) as client:
        gate.opened.set()
        gate.is_broken = True
        assert client.predict("cat").status == 424 and client.send("/health").error == (503, "Unhealthy")
        gate.is_broken = False
        assert client.send("/health").status == 200


def test_a_full_queue_refuses_at_once_and_recovers(gate, models):
    with serve(models("classification"), max_concurrent_requests=4) as client, ThreadPoolExecutor(4) as pool:
        futures = gate.queue(client, pool, TEXTS[:3])
        refused = client.predict("cat")
        assert refused.error == (429, "Overloaded") and refused.headers["Retry-After"] == "1"
        assert client.send("/health").status == 200
        gate.opened.set()
        assert [each.result().status for each in futures] == [200] * 3 and client.predict("cat").status == 200


def test_the_queue_is_bounded_in_bytes_too(gate, models):
    text = "cat " * 245
    with serve(models("classification"), payload_limit=1000) as client, ThreadPoolExecutor(18) as pool:
        gate.queue(client, pool, [])
        # A request is in the queue before its bytes are, so any of them may be the one too many.
        futures = [pool.submit(client.predict, text) for _ in range(17)]
        until(lambda: any(each.done() for each in futures))
        gate.opened.set()
        assert sorted(each.result().status for each in futures) == [200] * 16 + [429]
        assert client.predict(text).status == 200


def test_a_large_body_is_refused_before_it_is_read(client):
    with begin(client, 2_000_001) as connection:
        assert receive(connection).error == (413, "Validation")
    body = b'{"inputs": "cat"}'.ljust(2_000_000)
    assert client.send("/predict", body).status == 200
    assert client.send("/predict", iter([body, b" "])).status == 413  # in chunks, which state no length
    assert client.send("/predict", body * 3).status == 413


def test_headers_that_do_not_end_are_refused(client):
    with closing(client.connect()) as connection:
        for _ in range(3):  # the limit is for each request
            connection.request("GET", "/health", headers={"Cookie": "a" * 60_000})
            assert receive(connection).status == 200
        connection.send(b"GET /health HTTP/1.1\r\nCookie: ".ljust(guards.HEADER_BYTES + 1, b"a"))
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 400")


def test_a_client_that_stalls_or_leaves_gives_its_place_back(models, monkeypatch):
    with serve(models("classification"), max_concurrent_requests=1) as client:
        with begin(client, 100, b"{"):
            client.wait_for_queue(1)
        client.wait_for_queue(0)
        with monkeypatch.context() as patch:
            patch.setattr(guards, "BODY_SECONDS", 0.01)
            with begin(client, 100, b"{") as connection:
                assert receive(connection).status == 408
        assert client.predict("cat").status == 200


def test_stopping_answers_the_requests_in_the_queue(gate, models):
    with ThreadPoolExecutor(7) as pool:
        with serve(models("classification")) as client:
            futures = gate.queue(client, pool, TEXTS[:5])
            pool.submit(lambda: (until(lambda: not is_listening(client)), gate.opened.set()))
        assert [each.result().body[0] for each in futures] == tops(models("classification"), TEXTS[:5])


def is_listening(client):
    with closing(client.connect()) as connection:
        try:
            connection.connect()
        except ConnectionError:
            return False
    return True


WITHOUT_TORCH = "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'onnx', 'scipy', 'jinja2'])\n"
STARTS = {
    "command": "from bertsmith.cli import main; sys.exit(main(['serve', sys.argv[1], '--port', '0', '--json']))",
    "notebook": "import asyncio, bertsmith, logging; logging.basicConfig(level='INFO')\n"
    "async def cell(): bertsmith.serve(sys.argv[1], port=0)\n"
    "asyncio.run(cell())",
}


@pytest.mark.parametrize("start", STARTS)
def test_sigterm_finishes_what_was_accepted_without_torch(models, start):
    paths = [os.environ.get("BERTSMITH_TOKENIZERS_1"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-c", WITHOUT_TORCH + STARTS[start], models("classification")]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stderr if "Serving" in line).partition(" at ")[2].partition(". ")[0]
            assert start != "command" or json.loads(server.stdout.readline()) == {"url": url}
            client, body = Client(url), json.dumps({"inputs": "my old owl"}).encode()
            assert url.startswith("http://127.0.0.1:")
            with begin(client, len(body), body[:5]) as connection:
                client.wait_for_queue(1)
                server.send_signal(signal.SIGTERM)
                until(lambda: not is_listening(client))
                server.send_signal(signal.SIGTERM)
                connection.send(body[5:])
                assert receive(connection).body[:1] == tops(models("classification"), ["my old owl"])
            assert server.wait(60) == 0 and "owl" not in server.stdout.read() + server.stderr.read()
        finally:
            server.kill()
