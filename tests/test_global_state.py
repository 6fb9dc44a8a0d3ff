import csv
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from bertsmith.global_state import VARIABLES, preserve_global_state


def test_calls_leave_a_fresh_process_as_they_found_it(encoder, exported, unseen_table, tmp_path):
    command = [sys.executable, "-P", Path(__file__).with_name("caller.py"), encoder, exported, unseen_table, tmp_path]
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.stdout.split() == ["[]"] * 4, ended.stderr
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU OpenMP")
def test_waiting_threads_soon_sleep():
    unset = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    command = [sys.executable, "-c", "import bertsmith; bertsmith.GradientExchange"]
    ended = subprocess.run(command, env=environment | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '1000'" in ended.stderr


def test_the_users_wait_policy_stands(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    with preserve_global_state():
        assert "GOMP_SPINCOUNT" not in os.environ


def test_of_overlapping_calls_the_last_puts_back():
    limit, first, second = csv.field_size_limit(), preserve_global_state(), preserve_global_state()
    first.__enter__()
    csv.field_size_limit(limit + 1)
    second.__enter__()
    first.__exit__(None, None, None)
    assert csv.field_size_limit() == limit + 1
    second.__exit__(None, None, None)
    assert csv.field_size_limit() == limit


def test_numbers_that_another_thread_drew_are_not_drawn_again():
    with preserve_global_state():
        drawn = random.random()
    assert random.random() != drawn
