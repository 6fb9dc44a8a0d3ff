"""The real clients, against folders and servers on loopback."""

import base64
import getpass
import json
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bertsmith
from bertsmith.cli import main
from bertsmith.tracking import relay
from bertsmith.tracking.clients import CLIENTS
from bertsmith.tracking.tracked import Tracked
from tests import faults
from tests.tracking.servers import server

KEY, PASSWORD = "dummy-comet-key", "dummy-password"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Whatever trackers the developer has set up are not used."""
    for name in [name for name in os.environ if name.startswith(("COMET_", "MLFLOW_", "DATABRICKS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def point_at(monkeypatch, mock):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://someone:{PASSWORD}@{mock.address}")
    monkeypatch.setenv("COMET_URL_OVERRIDE", f"http://{mock.address}/clientlib/")
    monkeypatch.setenv("COMET_API_KEY", KEY)


def logged(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {(name, line["step"]): value for line in lines for name, value in line.items() if name != "step"}


def events(out):
    found = EventAccumulator(str(out / "tensorboard")).Reload()
    return [((name, each.step), each.value) for name in found.Tags()["scalars"] for each in found.Scalars(name)]


def bodies(mock, end):
    return [json.loads(body) for path, _, body in mock.requests if path.endswith(end)]


def check_curves(points, out):
    curves = [(place, value) for place, value in points if not place[0].startswith(("result/", "process "))]
    assert len(curves) == len(logged(out))
    assert dict(curves) == pytest.approx(logged(out))


def test_a_resumed_run_sends_its_whole_log_to_each_tracker_and_nothing_private(
    encoder, table, tmp_path, monkeypatch, capfd
):
    out = tmp_path / "tickets"
    command = f"finetune {table} --out {out} --model {encoder} --steps 30 --lr 2e-3 --test {table} --json".split()
    with faults.before(faults.STEP, 15, faults.interrupt):
        assert main([*command, "--track", "tensorboard"]) == 130
    check_curves(events(out), out)
    capfd.readouterr()
    for name in ("mlflow", "comet_ml"):  # an oracle of another test may have imported them
        monkeypatch.delitem(sys.modules, name, raising=False)
    with server() as mock:
        point_at(monkeypatch, mock)
        assert main([*command, *(word for name in CLIENTS for word in ("--track", name))]) == 0
    shown = capfd.readouterr()
    assert "Resuming" in shown.err and "failed" not in shown.err

    batches, comets = bodies(mock, "runs/log-batch"), bodies(mock, "experiment/metric")
    for points in (
        events(out),
        [((each["key"], each["step"]), each["value"]) for batch in batches for each in batch.get("metrics", ())],
        [((each["metricName"], each["step"]), each["metricValue"]) for batch in comets for each in batch["values"]],
    ):
        check_curves(points, out)
        accuracy = json.loads(shown.out)["test_metrics"]["accuracy"]
        assert dict(points)["result/test_metrics/accuracy", 30] == pytest.approx(accuracy)
    assert {"key": "lr", "value": "0.002"} in batches[0]["params"]
    assert bodies(mock, "runs/update")[0]["status"] == "FINISHED"

    login = base64.b64encode(f"someone:{PASSWORD}".encode()).decode()
    assert any(headers.get("Authorization") == f"Basic {login}" for _, headers, _ in mock.requests)
    assert bodies(mock, "add/run")[0]["apiKey"] == KEY
    kept = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()) + shown.err.encode()
    assert KEY.encode() not in kept and PASSWORD.encode() not in kept

    assert {path.rpartition("/")[2] for path, _, _ in mock.requests} <= {
        *("get-by-name", "create", "log-batch", "get", "update"),
        *("ver", "run", "3d-limits", "ping", "log-other", "parameter", "metric", "experiment", "metadata"),
    }
    sent = "".join(body for _, _, body in mock.requests)
    assert f'"{getpass.getuser()} - ' not in sent and f'"{socket.gethostname()}"' not in sent
    assert not {"mlflow", "comet_ml"} & sys.modules.keys()


def test_build_is_one_curve_and_overwrite_removes_it(encoder, table, tmp_path):
    out, options = tmp_path / "out", {"model": encoder, "steps": 12, "lr": 2e-3}
    bertsmith.build(table, out=out, **options, method="prune", max_drop=100, compress_steps=6, track="tensorboard")
    assert any(name == "round" for name, _ in logged(out))
    check_curves(events(out), out)
    (out / "tensorboard/notes.txt").touch()
    bertsmith.finetune(table, out=out, **options | {"steps": 0}, overwrite=True)
    assert [file.name for file in (out / "tensorboard").iterdir()] == ["notes.txt"]


def test_a_tracker_that_fails_at_the_start_does_not_stop_pretraining(encoder, table, tmp_path, caplog):
    result = bertsmith.pretrain(table, out=tmp_path / "out", size="tiny", max_length=16, steps=2, track="mlflow")
    assert result.steps == 2
    assert caplog.text.count("--track mlflow failed: Set MLFLOW_TRACKING_URI") == 1


def track(trackers):
    tracked = Tracked(trackers, Path("out"), {"overwrite": False})
    for step in (1, 2, 3):
        tracked.follow([{"step": step, "loss": 1 / step, "f1/../<b>": float("nan")}])
    tracked.conclude({"steps": 3})


@pytest.mark.parametrize(
    "refused",
    [
        {"mlflow": "get-by-name", "comet": "experiment/metric"},
        {"mlflow": "runs/update", "comet": "add/run"},
    ],
)
def test_a_failure_at_the_start_midway_or_at_the_end_is_one_warning_without_keys(refused, monkeypatch, caplog):
    refusal = {"message": f"{PASSWORD} is refused", "error_code": "BAD_REQUEST", "sdk_error_code": 90212, "msg": KEY}
    with server(lambda path: path.endswith(tuple(refused.values())) and refusal) as mock:
        point_at(monkeypatch, mock)
        monkeypatch.delenv("COMET_API_KEY")
        Path(".comet.config").write_text(f"[comet]\napi_key = {KEY}\n")
        track(["mlflow", "comet"])
    assert all(any(path.endswith(end) for path, _, _ in mock.requests) for end in refused.values())
    assert sorted(message.split()[1] for message in caplog.messages) == sorted(refused)
    assert PASSWORD not in caplog.text and KEY not in caplog.text


def test_a_client_that_dies_midway_is_reported_at_the_next_line(caplog):
    tracked, others = Tracked(["tensorboard"], Path("out"), {"overwrite": False}), set(psutil.Process().children())
    tracked.follow([{"step": 1, "loss": 1.0}])
    (client,) = set(psutil.Process().children()) - others
    client.kill()
    os.waitid(os.P_PID, client.pid, os.WEXITED | os.WNOWAIT)
    tracked.follow([{"step": 2, "loss": 1.0}])
    assert "--track tensorboard failed" in caplog.text
    tracked.conclude({})
    assert len(caplog.messages) == 1


def test_a_silent_server_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(relay, "PATIENCE", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        track(["mlflow"])
    assert len(caplog.messages) == 1 and "No answer" in caplog.text


def test_mlflow_and_comet_need_no_server(tmp_path, monkeypatch, caplog):
    with server() as mock:
        point_at(monkeypatch, mock)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", str(tmp_path / "mlruns"))
        monkeypatch.setenv("COMET_START_ONLINE", "0")
        track(["mlflow", "comet"])
    assert not caplog.messages and not mock.requests
    assert len(next(tmp_path.glob("mlruns/*/*/metrics/loss")).read_text().splitlines()) == 3
    assert len(list(tmp_path.glob(".cometml-runs/*.zip"))) == 1


def test_a_missing_extra_is_named_before_anything_is_written(table, tmp_path, monkeypatch):
    (tmp_path / "absent").mkdir()  # a folder of that name is no package
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(CLIENTS["comet"], "module", "absent")
    with pytest.raises(bertsmith.InputError, match=r"pip install comet-ml"):
        bertsmith.finetune(table, out=tmp_path / "out", track=["comet"])
    assert not (tmp_path / "out").exists()
