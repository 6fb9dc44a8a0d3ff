"""Kills `build --overwrite` at random moments: python tests/kills.py --kills 300

After each SIGKILL the folder must hold the old model or the new one, whole, and the command must then finish.
A third of the kills come at a random time, a third at a random change of any file, and a third within the last swap.
"""

import argparse
import json
import logging
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

# One thread, so that a forked process inherits no pool whose threads are gone.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1"}
sys.path.insert(0, str(Path(__file__).parents[1]))

import bertsmith
from bertsmith.runs.swap import SWAP
from tests import quick, tiny  # noqa: F401

CHANGES = ("os.rename", "os.symlink", "os.link", "os.remove", "os.rmdir", "os.mkdir")  # Python's audit events
SERVED = ("config.json", "bertsmith.json", "tokenizer.json", "model.onnx", "model.safetensors", "recipe.yaml")
TEXTS = [text for text, _ in tiny.rows(9, seed=5)]


def state(folder):
    """What any server would read, and what bertsmith answers."""
    answers = [(each.label, round(each.score, 4)) for each in bertsmith.load(folder, backend="onnx").predict(TEXTS)]
    return answers, {name: (folder / name).read_bytes() for name in SERVED}


def in_a_fork(work, on_change=lambda path: None, seconds=None):
    """Returns whether it was killed."""
    if not (process := os.fork()):
        try:
            sys.addaudithook(lambda event, values: event in CHANGES and on_change(str(values[0])))
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if seconds is not None:
        time.sleep(seconds)
        os.kill(process, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    assert status in (0, -signal.SIGKILL), f"The build failed with status {status}."
    return status != 0


def killer(change):
    changes = iter(range(sys.maxsize))
    return lambda _: next(changes) == change and signal.raise_signal(signal.SIGKILL)


def main(root, kills, rng):
    out, rows = root / "out", tiny.rows(120)
    (root / "recipe.yaml").write_text("rounds: [{heads: [2, 2, 2], widths: [32, 32, 32], steps: 4}]")
    tables = {
        age: tiny.write_table(root / f"{age}.csv", [(text, f"{age} {label}") for text, label in rows])
        for age in ("start", "old", "new")
    }
    bertsmith.finetune(tables["start"], out=root / "start", model=tiny.save(root / "bert"), steps=0)
    options = {"model": root / "start", "recipe": root / "recipe.yaml", "steps": 8, "save_every": 3, "device": "cpu"}
    expected = {}
    for seed, age in enumerate(("old", "new")):
        bertsmith.build(tables[age], out=root / age, seed=seed, **options)
        expected[age] = state(root / age)

    def build(overwrite=True):
        bertsmith.build(tables["new"], out=out, seed=1, overwrite=overwrite, **options)

    def resume():
        try:
            build(overwrite=False)
        except bertsmith.InputError as error:  # killed before it had written anything
            assert "add --overwrite" in str(error) and not (out / ".new-run/run.json").exists()
            build()

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(root / "old", out)
        (out / "notes.txt").write_text("mine")

    reset()
    started = time.monotonic()
    with (root / "changes").open("w", buffering=1) as file:
        in_a_fork(build, lambda path: print(path, file=file))
    seconds, changes = time.monotonic() - started, (root / "changes").read_text().splitlines()
    last_swap = next(at for at, path in enumerate(changes) if path.startswith(str(out / SWAP)))

    found = Counter()
    while found.total() < kills:
        reset()
        kind = ("time", "change", "swap")[found.total() % 3]
        moment = (
            rng.uniform(0, seconds) if kind == "time" else rng.randrange(last_swap * (kind == "swap"), len(changes))
        )
        if not (in_a_fork(build, seconds=moment) if kind == "time" else in_a_fork(build, killer(moment))):
            continue
        now = state(out)
        age = next((age for age in expected if now == expected[age]), None)
        assert age, f"After a kill at {kind} {moment}, the folder holds neither model."
        in_a_fork(resume)
        assert state(out) == expected["new"], f"After a kill at {kind} {moment}, the run ended with another model."
        files = json.loads((out / "run.json").read_text())["files"]
        assert {file.name for file in out.iterdir()} == {*files, "run.json", "notes.txt"}
        assert not any(file.is_symlink() for file in out.iterdir())
        found[f"{kind}, {age}"] += 1
        print(f"{found.total()}: killed at {kind} {moment:.4g}; the {age} model answered; resumed", flush=True)
    print(f"All {kills} kills left a whole model: {dict(sorted(found.items()))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("bertsmith").setLevel(logging.ERROR)
    with TemporaryDirectory() as folder:
        main(Path(folder), arguments.kills, random.Random(arguments.seed))
