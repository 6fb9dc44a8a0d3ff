import json
import subprocess
import sys
from pathlib import Path


def test_readers_accept_a_damaged_file_or_refuse_it_and_do_nothing_else():
    command = [sys.executable, "-m", "tests.fuzzing", "60", "0"]  # in a process of its own, for the cap on memory
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert min(outcomes["accepted"], outcomes["refused"]) > 100  # or the damage is too heavy or too light to tell much
