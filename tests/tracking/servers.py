"""Enough of MLflow's and Comet's servers, on loopback, for their real clients."""

import gzip
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

EXPERIMENT = {"experiment": {"experiment_id": "7", "name": "bertsmith", "lifecycle_stage": "active"}}
RUN = {"run_id": "a" * 32, "experiment_id": "7", "lifecycle_stage": "active"}
ANSWERS = {
    "experiments/get-by-name": EXPERIMENT,
    "runs/create": {"run": {"info": RUN}},
    "runs/get": {"run": {"info": RUN}},
    "runs/update": {"run_info": RUN},
    "logger/add/run": {"runId": "a" * 32, "project_id": "7", "focusUrl": "http://127.0.0.1/"},
    "isAlive/ver": {"version": "4.9.0"},
    "status-report/update": dict.fromkeys(
        ["is_alive_beat_duration_millis", "gpu_monitor_interval_millis", "cpu_monitor_interval_millis"], 10_000
    ),
}


@contextmanager
def server(refuses=lambda path: None):
    """Yields its `address`, and its `requests` as (path, headers, body). `refuses` gives a path's error, if any."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body, path = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body, self.path.partition("?")[0]
            requests.append((path, dict(self.headers), body.decode(errors="replace")))
            error = refuses(path)
            reply = json.dumps(error or next((each for end, each in ANSWERS.items() if path.endswith(end)), {}))
            self.send_response(400 if error else 200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply.encode())

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        Thread(target=http.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield SimpleNamespace(address=f"127.0.0.1:{http.server_port}", requests=requests)
        finally:
            http.shutdown()
