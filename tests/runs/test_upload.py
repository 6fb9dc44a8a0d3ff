import logging
import os
import shutil
import socket
import sys
import time
import traceback
import uuid

import boto3
import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from moto.server import ThreadedMotoServer

import bertsmith
from bertsmith.cli import main
from bertsmith.errors import InputError
from bertsmith.redaction import without_secrets
from bertsmith.runs.upload import check_destination, upload
from tests import faults

FILES = {"model.safetensors": bytes(range(256)), "a[1]*?.json": b"{}", "metrics.jsonl": b"[]", "run.json": b"{ }"}
NAMES = list(FILES)


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(fsspec.config.conf, "s3", {})


@pytest.fixture
def s3(no_real_account, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    yield boto3.Session().client("s3", region_name="us-east-1")
    server.stop()


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "run[0]"
    folder.mkdir()
    for name, content in (FILES | {"a1-x.json": b"a glob would match this", "notes.txt": b"private"}).items():
        (folder / name).write_bytes(content)
    return folder


def test_a_missing_bucket_fails_and_a_retry_sends_just_the_files(s3, run):
    url = "s3://models/v[1]*?/"
    check_destination(url, run)
    with pytest.raises(OSError, match=r"bucket does not exist\. The result in .* is whole\. .* only the upload"):
        upload(run, NAMES, url)
    assert "models" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]  # moto's servers share buckets
    assert {name: (run / name).read_bytes() for name in NAMES} == FILES

    s3.create_bucket(Bucket="models")
    upload(run, NAMES, url)
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="models")["Contents"]]
    stored = {key: s3.get_object(Bucket="models", Key=key)["Body"].read() for key in keys}
    assert stored == {f"v[1]*?/{name}": content for name, content in FILES.items()}


def test_a_command_keeps_its_result_when_s3_fails_and_then_retries_only_the_upload(s3, bert, table, tmp_path, capsys):
    arguments = ["finetune", table, "--model", bert, "--steps", 1, "--out", tmp_path, "--upload", "s3://runs/a"]
    command = list(map(str, arguments))
    assert main(command) == 1
    assert "error: The upload to s3://runs/a failed" in capsys.readouterr().err
    kept = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert kept.keys() >= {"model.safetensors", "config.json", "run.json"}

    s3.create_bucket(Bucket="runs")
    with faults.before(faults.STEP, 1, faults.forbid):
        assert main(command) == 0
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="runs")["Contents"]]
    assert {key.removeprefix("a/"): s3.get_object(Bucket="runs", Key=key)["Body"].read() for key in keys} == kept


def test_an_unreachable_endpoint_fails_soon(run, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*closed.getsockname()))
        started = time.monotonic()
        with pytest.raises(OSError, match="Could not connect"):
            upload(run, NAMES, "s3://models/a")
    assert time.monotonic() - started < 20


@pytest.mark.parametrize("form", ["file://{}", "{}", "memory://{}"])
def test_other_file_systems_get_just_the_files(form, run, tmp_path, caplog):
    url = form.format(tmp_path / "new" / "v[1]*?")
    check_destination(url, run)
    with caplog.at_level(logging.INFO, "bertsmith"):
        upload(run, NAMES, url)
    remote, root = fsspec.url_to_fs(url)
    assert {path.removeprefix(f"{root}/"): remote.cat_file(path) for path in remote.find(root)} == FILES
    assert caplog.messages == [f"Uploaded 4 files to {url}"]


def test_only_our_own_card_is_replaced_there(run, tuned, tmp_path, caplog):
    there = tmp_path / "there/README.md"
    upload(tuned, ["README.md"], str(there.parent))
    for text in ("first", "second"):
        (run / "README.md").write_text(text)
        upload(run, ["README.md"], str(there.parent))
    assert there.read_text() == "first"
    assert caplog.text.count("README.md is not uploaded") == 1


def test_nothing_follows_a_file_that_failed(run):
    url = f"memory://{uuid.uuid4()}"
    with pytest.raises(OSError, match=r"gone\.json"):
        upload(run, ["model.safetensors", "gone.json", "run.json"], url)
    remote, root = fsspec.url_to_fs(url)
    assert remote.find(root) == [f"{root}/model.safetensors"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://ann:pass@host:22/runs", "sftp://host:22/runs"),
        ("sftp://ann:p@ss@host/runs", "sftp://host/runs"),
        ("s3://KEY:se/cr+et@bucket/runs", "s3://bucket/runs"),
        ("https://token@host/runs?sig=abc&sv=1", "https://host/runs"),
        ("simplecache::ftp://ann:pass@host/runs", "simplecache::ftp://host/runs"),
        ("s3://bucket/run@2/why?", "s3://bucket/run@2/why?"),
        ("sftp://host:22/run@2", "sftp://host:22/run@2"),
    ],
)
def test_without_secrets(url, shown):
    assert without_secrets(url) == shown


def test_no_secret_reaches_a_message_or_the_log(run, monkeypatch, caplog):
    url = "memory://annabel:hunter%212@host/runs?sig=t0ken"
    with caplog.at_level(logging.INFO, "bertsmith"):
        upload(run, NAMES, url)
    assert caplog.messages == ["Uploaded 4 files to memory://host/runs"]

    def refuse(self, local, remote):
        raise RuntimeError(f"No access to {remote}\nwith hunter!2")

    monkeypatch.setattr(MemoryFileSystem, "put_file", refuse)
    with pytest.raises(OSError, match="No access") as caught:
        upload(run, NAMES, url)
    shown = "".join(traceback.format_exception(caught.value))
    assert [secret for secret in ("annabel", "hunter", "t0ken") if secret in shown] == []


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://ann:hunter@bucket/a", "s4://bucket/a has an unknown protocol"),
        ("nocache::s3://bucket/a", "unknown protocol"),
        ("s3://ann:hunter@bucket/a", "AWS_ACCESS_KEY_ID"),
        ("s3://", "names no bucket"),
        ("s3:/bucket/a", "is not a URL"),
        ("", "is not a URL"),
        ("{out}", "inside --out"),
        ("file://{out}/copy", "inside --out"),
        ("link/copy", "inside --out"),
    ],
)
def test_wrong_destinations(url, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(run)
    with pytest.raises(InputError, match=message) as caught:
        check_destination(url.format(out=run), run)
    assert "hunter" not in str(caught.value)


def test_the_missing_package_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(_registry, "s3", raising=False)
    with pytest.raises(InputError, match="pip install s3fs"):
        check_destination("s3://bucket/a", run)


@pytest.fixture(params=["local", "memory", "s3"])
def destination(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3").create_bucket(Bucket=(bucket := uuid.uuid4().hex))
        return f"s3://{bucket}/v[1]"
    return str(tmp_path / "there") if request.param == "local" else f"memory://{uuid.uuid4()}"


def files_at(url):
    remote, root = fsspec.url_to_fs(url, skip_instance_cache=True)
    return {path.rpartition("/")[2]: remote.open(path).read() for path in remote.ls(root, detail=False)}


def test_a_used_destination_keeps_its_model_until_it_holds_just_the_new_one(destination, tuned, bert, tmp_path):
    def send_new():
        bertsmith.export(bert, out=tmp_path / "new", format="transformers", upload=destination)

    bertsmith.export(tuned, out=tmp_path / "old", upload=destination)
    remote, root = fsspec.url_to_fs(destination, skip_instance_cache=True)
    remote.pipe_file(f"{root}/notes.txt", b"mine")
    before = files_at(destination)
    sending = "bertsmith.runs.upload._Destination.put" if "://" in destination else "shutil.copyfile"
    with faults.before(sending, 4, faults.crash), pytest.raises(OSError, match="retries only the upload"):
        send_new()
    assert files_at(destination).items() >= before.items()
    send_new()
    assert files_at(destination) == files_at(str(tmp_path / "new")) | {"notes.txt": b"mine"}


def test_someone_elses_model_at_the_destination_is_not_replaced(bert, tuned, tmp_path):
    there = str(shutil.copytree(bert, tmp_path / "there"))
    with pytest.raises(OSError, match=r"holds config\.json, .* of no run that bertsmith uploaded"):
        bertsmith.export(tuned, out=tmp_path / "out", upload=there)
    assert files_at(there) == files_at(str(bert))


@pytest.mark.parametrize("sent", [1, 4, 6])
def test_a_first_upload_that_was_cut_short_is_completed(tuned, tmp_path, sent):
    url = f"memory://{uuid.uuid4()}"
    with faults.before("bertsmith.runs.upload._Destination.put", sent + 1, faults.crash), pytest.raises(OSError):
        bertsmith.export(tuned, out=tmp_path, upload=url)
    assert "config.json" not in files_at(url)
    bertsmith.export(tuned, out=tmp_path, upload=url)
    assert files_at(url) == files_at(str(tmp_path))
