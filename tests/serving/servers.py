"""A server on a free port of loopback, and a plain client."""

import http.client
import json
import time
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from bertsmith.api.serve import start
from bertsmith.options import ServeOptions


class Response(NamedTuple):
    status: int
    body: Any  # parsed, if it is JSON
    headers: Any

    @property
    def error(self):
        return self.status, self.body["error_type"]


class Client:
    def __init__(self, url):
        self.url = url

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)

    def send(self, path, body=None, **headers):
        with closing(self.connect()) as connection:
            headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): headers[key] for key in headers}
            connection.request("GET" if body is None else "POST", path, body, headers)
            return receive(connection)

    def predict(self, inputs, **fields):
        return self.send("/predict", json.dumps({"inputs": inputs, **fields}))

    def metrics(self):
        """Key each sample by its name, without the prefix, and its labels' values."""
        samples = (
            each for family in text_string_to_metric_families(self.send("/metrics").body) for each in family.samples
        )
        return {" ".join([each.name.removeprefix("bertsmith_"), *each.labels.values()]): each.value for each in samples}

    def wait_for_queue(self, size):
        until(lambda: self.metrics()["queue_size"] == size)


def receive(connection):
    response = connection.getresponse()
    text, is_json = response.read().decode(), response.headers["Content-Type"] == "application/json"
    return Response(response.status, json.loads(text) if is_json else text, response.headers)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve(model, **options):
    with start(ServeOptions(model, port=0, **options)) as (url, _):
        yield Client(url)
