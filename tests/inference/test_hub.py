"""The real client against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith.cli import main
from tests import faults, tiny

NAME, OLD, NEW = "owner/name", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.split("/")[1:]
        if NAME not in self.path:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if parts[0] == "api" and "tree" not in parts:
            return self.answer(200, json.dumps({"id": NAME, "sha": hub.latest}).encode())
        if not (files := hub.commits.get(commit := parts[5 if parts[0] == "api" else 3])):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        digests = {name: hashlib.sha1(body).hexdigest() for name, body in files.items()}
        if parts[0] == "api":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return self.answer(200, json.dumps(tree).encode())
        if hub.gated:
            return self.answer(401, X_Error_Code="GatedRepo")
        name = parts[-1]
        return self.answer(200, files[name], cut=name == hub.cut, ETag=digests[name], X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.answer(403)

    def answer(self, status, body=b"", cut=False, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: 100 if cut else None])

    def log_message(self, *_):
        pass


def point_at(monkeypatch, address):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tuned, tmp_path, monkeypatch):
    """NEW has other weights and other token ids than OLD, which is the latest at first."""
    old = {file.name: file.read_bytes() for file in tuned.iterdir() if file.is_file()}
    weights = {name: weight.flip(0) for name, weight in load_file(tuned / "model.safetensors").items()}
    save_file(weights, tmp_path / "new.safetensors")
    tokenizer = json.loads(old["tokenizer.json"])
    ids = tokenizer["model"]["vocab"]
    ids["cat"], ids["red"] = ids["red"], ids["cat"]
    new = {
        "model.safetensors": (tmp_path / "new.safetensors").read_bytes(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits, server.latest, server.gated, server.cut = {OLD: old, NEW: old | new}, OLD, False, None
        point_at(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def commits(out):
    return json.loads(Path(out, "run.json").read_text())["resolved"]["hub_commits"]


def interrupt(verb, *inputs, **options):
    with faults.before(faults.STEP, 2, faults.interrupt), pytest.raises(KeyboardInterrupt):
        verb(*inputs, **options)


@pytest.mark.parametrize("role", ["model", "teacher", "tokenizer"])
def test_a_resumed_run_keeps_to_the_commit_that_it_began_with(hub, tuned, unseen_table, role):
    Path("corpus.txt").write_text("\n\n".join(text for text, _ in tiny.rows(200)))
    verb, inputs, options = {
        "model": (bertsmith.finetune, [unseen_table], {"freeze": 1}),
        "teacher": (bertsmith.compress, [tuned, unseen_table], {"student": tuned}),
        "tokenizer": (bertsmith.pretrain, ["corpus.txt"], {"size": "tiny", "max_length": 16, "batch_size": 4}),
    }[role]
    if role == "tokenizer":
        for files in hub.commits.values():
            settings = json.loads(files["tokenizer_config.json"])
            special = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]", "mask_token": "unused0"}
            files["tokenizer_config.json"] = json.dumps(settings | special).encode()
    options |= {role: NAME, "steps": 4, "device": "cpu"}
    verb(*inputs, out="whole", **options)
    interrupt(verb, *inputs, out="resumed", **options)
    hub.latest = NEW
    verb(*inputs, out="resumed", **options)
    assert Path("resumed/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert commits("resumed") == {NAME: OLD}


def test_a_run_that_replaces_a_model_takes_the_latest_commit_and_keeps_to_it(hub, unseen_table):
    options = {"out": "out", "model": NAME, "steps": 4, "device": "cpu"}
    bertsmith.finetune(unseen_table, **options)
    hub.latest = NEW
    interrupt(bertsmith.finetune, unseen_table, **options, overwrite=True)
    hub.latest = OLD
    bertsmith.finetune(unseen_table, **options)
    assert commits("out") == {NAME: NEW}


def test_a_commit_that_is_gone_is_not_replaced_unasked(hub, unseen_table):
    options = {"out": "out", "model": NAME, "steps": 4, "device": "cpu"}
    interrupt(bertsmith.finetune, unseen_table, **options)
    shutil.rmtree("cache")
    hub.latest = NEW
    del hub.commits[OLD]
    with pytest.raises(bertsmith.InputError, match=f"began with commit {OLD}.*--overwrite"):
        bertsmith.finetune(unseen_table, **options)
    bertsmith.finetune(unseen_table, **options, overwrite=True)
    assert commits("out") == {NAME: NEW}


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [("cut", "the same command again"), ("proxy", "ProxyError"), ("gated", "hf auth login"), ("absent", "private")],
)
def test_a_failed_download_is_one_message(hub, monkeypatch, capsys, caplog, fault, remedy):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    hub.gated, hub.cut = fault == "gated", fault == "cut" and "model.safetensors"
    if fault == "proxy":
        point_at(monkeypatch, f"https://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("https_proxy", f"http://me:secret@127.0.0.1:{hub.server_port}")
    assert main(["export", "owner/other" if fault == "absent" else NAME, "--out", "out"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert remedy in line and "secret" not in line
    assert len(caplog.records) == 1


def test_a_download_that_was_cut_after_the_weights_is_completed(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.commits[OLD]["heads.safetensors"] = b"\x00\x01" + bytes(6) + b"{}".ljust(256)
    hub.cut = "heads.safetensors"
    with pytest.raises(bertsmith.InputError, match="did not give it"):
        bertsmith.export(NAME, out="out")
    hub.cut = None
    bertsmith.export(NAME, out="out")
    assert list(Path("cache").glob(f"*/snapshots/{OLD}/heads.safetensors"))
    assert commits("out") == {NAME: OLD}
