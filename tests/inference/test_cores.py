"""Threads and memory under OMP_NUM_THREADS, the affinity and cgroups, whose files are laid out in a folder."""

import os
import subprocess
import sys

import onnxruntime
import pytest
import torch

import bertsmith
from bertsmith.inference import cores
from tests import faults

V1, V2 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/\n", "0::/pod/box\n"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """8 cores, of which the affinity allows 6."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP_FILE", tmp_path / "membership")

    def limit(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return limit


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("wanted", "membership", "files", "expected"),
    [
        ("5", V2, {"cpu.max": "100 100"}, 5),
        ("4,2", V2, {}, 4),
        ("", "0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0", V2, {"pod/box/cpu.max": "max 100000"}, 6),
        ("", V2, {"pod/box/cpu.max": "400000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("", V1, v1_quota("cpu/pod/box", 50000) | v1_quota("cpu", -1), 1),
        ("", V1, v1_quota("cpu", 200000), 2),
        ("", V1, v1_quota("cpu", -1), 6),
    ],
)
def test_cores_are_the_users_choice_or_else_the_tightest_limit(
    machine, monkeypatch, wanted, membership, files, expected
):
    monkeypatch.setenv("OMP_NUM_THREADS", wanted)
    machine(membership, files)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"pod/box/memory.max": "max", "pod/memory.max": "5000"}, 5000),
        (V1, {"memory/pod/box/memory.limit_in_bytes": "7000"}, 7000),
        (V1, {"memory/memory.limit_in_bytes": "9223372036854771712"}, cores.psutil.virtual_memory().total),
    ],
)
def test_memory_is_the_tightest_limit(machine, membership, files, expected):
    machine(membership, files)
    assert cores.usable_memory() == expected


def test_compression_trains_and_times_within_a_quota(machine, monkeypatch, tuned, unseen_table, tmp_path, request):
    machine(V1, v1_quota("cpu", 100000))
    seen, session, callers = [], onnxruntime.InferenceSession, torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(callers))
    torch.set_num_threads(2)

    def watched(graph, settings, **keywords):
        seen.append(("onnx", settings.intra_op_num_threads))
        return session(graph, settings, **keywords)

    monkeypatch.setattr(onnxruntime, "InferenceSession", watched)
    with faults.before(faults.STEP, 1, lambda *_: seen.append(("torch", torch.get_num_threads()))):
        bertsmith.compress(tuned, unseen_table, out=tmp_path / "out", student=tuned, steps=2, device="cpu")
    assert set(seen) == {("onnx", 1), ("torch", 1)}
    assert torch.get_num_threads() == 2


def test_the_tokenizer_has_as_many_threads_as_openmp(exported):
    script = "import bertsmith, psutil, sys; bertsmith.load(sys.argv[1]).predict(['cat'] * 9)\n"
    script += "print(psutil.Process().num_threads())"
    environment = {name: value for name, value in os.environ.items() if name != "RAYON_NUM_THREADS"}
    counts = [
        subprocess.check_output(
            [sys.executable, "-c", script, exported], env=environment | {"OMP_NUM_THREADS": "1"} | more
        )
        for more in ({}, {"RAYON_NUM_THREADS": "1"})
    ]
    assert counts[0] == counts[1]
