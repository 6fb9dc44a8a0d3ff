"""Other systems and installations than the one that the tests run on, and the ports that a run opens."""

import io
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import onnxruntime
import psutil
import pytest

import bertsmith
from bertsmith.cli import main
from bertsmith.training.checkpoints import saved_checkpoints
from tests import faults, tiny
from tests.serving.servers import until

ROOT = Path(__file__).parent.parent
# Libraries know that they are on Linux, so the names are hidden from bertsmith's own modules alone.
AS_ON_WINDOWS = """
import builtins, types

ABSENT = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
HIDDEN = {
    "os": "fork getuid getpgid killpg setsid mkfifo pread pwrite uname sysconf sched_getaffinity O_DIRECTORY",
    "select": "poll epoll POLLHUP POLLIN",
    "signal": "SIGKILL SIGHUP SIGALRM SIGPIPE SIGUSR1 alarm setitimer pthread_kill pthread_sigmask",
    "socket": "AF_UNIX",
    "torch._C._distributed_c10d": "HashStore",
}

class Without(types.ModuleType):
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name in HIDDEN[self._module.__name__].split():
            raise AttributeError(name)
        return getattr(self._module, name)

def importing(name, scope=None, *rest, real=builtins.__import__, **keywords):
    ours = (scope or {}).get("__package__") and scope["__package__"].startswith("bertsmith")
    if ours and name in ABSENT:
        raise ModuleNotFoundError(name)
    module = real(name, scope, *rest, **keywords)
    return Without(module) if ours and module.__name__ in HIDDEN else module

builtins.__import__ = importing
"""


@pytest.fixture
def as_on_windows(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(AS_ON_WINDOWS)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}


def test_every_module_imports_and_one_process_exchanges_without_posix(as_on_windows, encoder, unseen_table, tmp_path):
    script = (
        "import bertsmith, importlib, pkgutil, sys\n"
        "for each in pkgutil.walk_packages(bertsmith.__path__, 'bertsmith.'):\n"
        "    each.name.endswith('__main__') or importlib.import_module(each.name)\n"
        "(data, model, out), options = sys.argv[1:], {'head_init': 'random', 'device': 'cpu'}\n"
        "print(bertsmith.finetune(data, model=model, out=out, steps=2, exchange='fp16', **options).steps)"
    )
    command = [sys.executable, "-c", script, unseen_table, encoder, tmp_path / "out"]
    assert subprocess.check_output(command, env=as_on_windows, text=True).strip() == "2"


def listening(process):
    connections = [each for member in (process, *process.children(True)) for each in member.net_connections()]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


def test_workers_need_no_posix_listen_on_loopback_and_name_a_kill(as_on_windows, encoder, unseen_table, tmp_path):
    command = [
        sys.executable,
        "-m",
        "bertsmith",
        "finetune",
        unseen_table,
        "--model",
        encoder,
        "--out",
        tmp_path / "out",
    ]
    command += ["--workers", "2", "--steps", "100000", "--save-every", "2", "--head-init", "random", "--device", "cpu"]
    with psutil.Popen(command, env=as_on_windows, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: saved_checkpoints(tmp_path / "out") or process.poll() is not None, seconds=180)
            assert process.poll() is None, process.stderr.read()
            assert listening(process) == {"127.0.0.1"}
            next(each for each in process.children() if each.environ()["RANK"] == "1").kill()
            errors = process.communicate(timeout=60)[1]
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode == 1
    assert "killed by signal 9" in errors and "is saved" in errors and "Traceback" not in errors


def test_one_process_that_exchanges_listens_on_loopback(encoder, unseen_table, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    before, seen = listening(psutil.Process()), set()
    with faults.before(faults.STEP, 1, lambda *_: seen.update(listening(psutil.Process()))):
        bertsmith.finetune(unseen_table, model=encoder, out=tmp_path, steps=1, exchange="fp16", device="cpu")
    assert seen == before | {"127.0.0.1"}
    assert os.environ["GLOO_SOCKET_IFNAME"] == "absent0"


def test_a_pipe_gets_utf_8_whatever_the_code_page(unseen_table, tmp_path, monkeypatch):
    model = tiny.save(tmp_path, id2label={0: "猫", 1: "猫犬", 2: "猫狐"})
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["predict", str(model), str(unseen_table)]) == 0
    assert pipe.buffer.getvalue().decode().count("猫") == 150


def test_onnxruntime_may_come_from_another_distribution(tuned, tmp_path, monkeypatch):
    find = metadata.Distribution.from_name
    monkeypatch.setattr(metadata.Distribution, "from_name", lambda name: find(name.replace("onnxruntime", "absent")))
    bertsmith.export(tuned, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["versions"]["onnxruntime"] == onnxruntime.__version__


def test_nothing_says_to_install_this_name_from_an_index():
    """The project is not on PyPI, where anyone could take its name. `bertsmith @ URL` asks no index."""
    by_name = re.compile(
        r"""(\b(pip[3x]?|conda|uv tool) install|\b(uv|poetry) add|\buvx)\s[^`\n]*?"""
        r"""(?<![\w/.-])bertsmith(?![\w/.-]|(\[[^]]*\])? ?@)"""
    )
    assert by_name.search("pip install -U 'bertsmith[s3]'") and not by_name.search(
        "pip install 'bertsmith[s3] @ git+URL'"
    )
    files = [*ROOT.glob("*.md"), ROOT / "Makefile"]
    files += [file for folder in ("src", "docs", "examples", "benchmarks") for file in (ROOT / folder).rglob("*")]
    texts = {
        file: file.read_text("utf-8")
        for file in files
        if file.suffix in (".py", ".md", ".jinja", ".sh", "") and file.is_file()
    }
    texts.pop(ROOT / "CHANGELOG.md", None)  # it quotes what was wrong
    assert len(texts) > 100
    assert [(file.name, found[0]) for file, text in texts.items() for found in by_name.finditer(text)] == []
