import errno
import json
import logging
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith import InputError
from bertsmith.distributed.world import ALONE
from bertsmith.finetuning import pipeline
from bertsmith.flags import flag_name
from bertsmith.training import checkpoints
from bertsmith.training.checkpoint_file import DamagedError, read_checkpoint, write_checkpoint
from tests import faults, tiny
from tests.faults import SAVE, STEP, before, crash, forbid

# Checkpoints fall between the points of the log, and evaluations between the checkpoints.
OPTIONS = {"steps": 24, "save_every": 4, "eval_every": 7, "dropout": 0.2, "lr": 1e-3, "batch_size": 8, "device": "cpu"}
RENAME = "pathlib.Path.replace"


class Run:
    def __init__(self, data, model, out):
        self.data, self.out, self.options = data, out, OPTIONS | {"model": model, "out": out}

    def __call__(self, verb="finetune", **options):
        return getattr(bertsmith, verb)(self.data, **self.options | options)

    def in_a_process(self, *fault, verb="finetune", **when):
        flags = [word for name, value in self.options.items() for word in (flag_name(name), value)]
        return faults.command([verb, self.data, *flags], *fault, **when)

    def crashing(self, step, **options):
        with before(STEP, step, crash), pytest.raises(SystemError):
            self(**options)

    def saved(self):
        return sorted(checkpoints.saved_checkpoints(self.out))

    def checkpoint(self, step):
        return checkpoints.saved_checkpoints(self.out)[step]

    def files(self, plots=False):
        files = {file.name: file.name == "run.json" or file.read_bytes() for file in self.out.iterdir()}
        if "report.html" in files and not plots:
            files["report.html"] = re.sub(b"(?s)<svg.*?</svg>", b"", files["report.html"])
        return files


def untimed(result):
    counts = [round(rate * result.train_seconds) for rate in (result.examples_per_second, result.tokens_per_second)]
    return replace(result, train_seconds=0, examples_per_second=counts[0], tokens_per_second=counts[1])


@pytest.fixture(scope="module")
def inputs(encoder, tmp_path_factory):
    """The start is a folder of ours, so that no process imports transformers, for other labels, so that it probes."""
    folder = tmp_path_factory.mktemp("inputs")
    other = tiny.write_table(folder / "other.csv", [(text, f"old {label}") for text, label in tiny.rows(30)])
    bertsmith.finetune(other, out=folder / "start", model=encoder, steps=0, head_init="random")
    return tiny.write_table(folder / "train.csv", tiny.rows(120)), folder / "start"


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    run = Run(*inputs, tmp_path_factory.mktemp("whole"))
    return untimed(run()), run.files()


@pytest.fixture
def run(inputs, tmp_path, caplog):
    caplog.set_level(logging.INFO, "bertsmith")
    return Run(*inputs, tmp_path / "out")


def job_with(**changes):
    make = pipeline.supervised_job
    return mock.patch.object(pipeline, "supervised_job", lambda *given: replace(make(*given), **changes))


@pytest.fixture
def assert_resumes(run, whole, caplog):
    """With neither probe nor start score, to the result, model and log of a run that was never stopped."""

    def check(step, **options):
        with job_with(prepare=forbid, score_to_match=forbid):
            assert (untimed(run(**options)), run.files()) == whole
        assert f"Resuming from step {step}" in caplog.messages

    return check


@pytest.mark.parametrize(
    ("fault", "when", "saved"),
    [
        ((STEP, 16, faults.kill), {}, [8, 12]),
        ((SAVE, 3, faults.kill_halfway_through_saving), {}, [4, 8]),
        ((RENAME, 1, faults.kill), {"where": "config.json"}, [20, 24]),
    ],
    ids=["in a step", "in a save", "in the model's save"],
)
def test_a_killed_run_resumes_bit_for_bit(run, assert_resumes, fault, when, saved):
    assert run.in_a_process(*fault, **when)[0] == -signal.SIGKILL
    assert run.saved() == saved
    with pytest.raises(InputError):
        bertsmith.load(run.out)
    with (run.out / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 9')
    (run.out / ".model.safetensors.123.partial").touch()
    assert_resumes(saved[-1], save_every=5)


def test_sigterm_finishes_the_step_saves_and_says_how_to_go_on(run, assert_resumes):
    status, errors = run.in_a_process(STEP, 10, faults.terminate)
    assert status == 130
    assert errors.endswith("error: Interrupted. Step 10 is saved. To resume, run the same command again.\n")
    assert_resumes(10)


def test_sigterm_outside_the_loop_ends_the_command_too(run):
    status, errors = run.in_a_process("bertsmith.finetuning.pipeline.train", 1, faults.terminate)
    assert (status, errors.splitlines()[-1]) == (130, "error: Interrupted.")
    assert list(run.files()) == ["run.json"]


@pytest.mark.parametrize(("step", "signals", "saved"), [(10, 1, 10), (10, 2, 8), (24, 1, 24)])
def test_ctrl_c_saves_unless_it_comes_twice(run, assert_resumes, step, signals, saved):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with (
        before(STEP, step, lambda *_: [faults.interrupt() for _ in range(signals)]),
        pytest.raises(KeyboardInterrupt, match="again without --overwrite"),
    ):
        run(overwrite=True)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert_resumes(saved)


@pytest.mark.pages
def test_a_resumed_run_draws_the_same_plots(run, inputs, tmp_path):
    (whole := Run(*inputs, tmp_path / "whole"))()
    run.crashing(10)
    run()
    assert run.files(plots=True) == whole.files(plots=True) != whole.files()


def test_a_thread_can_train(run, whole):
    with ThreadPoolExecutor() as threads:
        assert untimed(threads.submit(run).result()) == whole[0]


def rewrite(path, tensors=slice(None), **header):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | header
    save_file(dict(list(load_file(path).items())[tensors]), path, metadata)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "bit": flip_a_bit,
    "tensor missing": lambda path: rewrite(path, tensors=slice(1, None)),
    "header missing": lambda path: save_file(load_file(path), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(run, assert_resumes, caplog, damage):
    run.crashing(14)
    DAMAGE[damage](path := run.checkpoint(12))
    assert_resumes(8)
    assert f"{path} is damaged" in caplog.text


def test_no_changed_byte_goes_unnoticed(tmp_path):
    path = tmp_path / "checkpoint"
    write_checkpoint(path, {"a": {"x": torch.ones(2, 3), "none": torch.ones(0), "n": 12}, "b": {"y": torch.ones(())}})
    data = path.read_bytes()
    assert read_checkpoint(path)["a"]["n"] == 12
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        with pytest.raises(DamagedError):
            read_checkpoint(path)


def test_with_no_whole_checkpoint_training_starts_again_and_keeps_its_new_ones(run, whole, caplog):
    run.crashing(22)
    for step in run.saved():
        flip_a_bit(run.checkpoint(step))
    run.crashing(10)
    assert "No checkpoint is whole" in caplog.text
    assert run.saved() == [4, 8]
    assert (untimed(run()), run.files()) == whole


def test_a_newer_format_is_refused_and_kept(run):
    run.crashing(10)
    rewrite(run.checkpoint(8), format_version="2")
    with pytest.raises(InputError, match=r"format version 2; this release reads 1\. Upgrade"):
        run()
    assert run.saved() == [4, 8]


def test_checkpoints_are_protected_from_another_run_until_overwrite(run, caplog):
    run.crashing(10)
    with pytest.raises(InputError, match=r"--seed was 0, now 1.*--overwrite"):
        run(seed=1)
    (run.out / "checkpoints/notes.txt").write_text("mine")
    run.crashing(2, seed=1, overwrite=True)
    assert [file.name for file in (run.out / "checkpoints").iterdir()] == ["notes.txt"]
    assert run(seed=2, steps=1).steps == 1
    assert "Resuming" not in caplog.text


def test_a_slow_save_puts_off_the_next(tmp_path, monkeypatch):
    clock = iter([0, 0, 100, 100 + 1999, 100 + 2001])
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    series = checkpoints.Checkpoints(tmp_path, None, ALONE)
    series.save(1, {"weights": torch.nn.Linear(1, 1)}, per_rank=set())
    assert [series.due(2), series.due(3)] == [False, True]


def test_the_clock_decides_when_to_save_by_default(run, monkeypatch):
    run.crashing(4, save_every=None)
    assert run.saved() == []
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpoints, "TRAINING_PER_SAVING", 0)
    run.crashing(4, save_every=None)
    assert run.saved() == [2, 3]


@pytest.mark.parametrize(
    ("target", "call", "name", "saved"),
    [
        (SAVE, 3, "step-00000012.safetensors", 8),
        (STEP, 10, "metrics.jsonl", 8),
        ("bertsmith.model.io.folder.save_file", 1, "model.safetensors", 24),
    ],
)
def test_a_full_disk_is_explained_and_loses_no_checkpoint(run, assert_resumes, target, call, name, saved):
    with (
        pytest.raises(OSError, match=f"no room for {name} in {run.out}.*Free some space") as raised,
        faults.small_disk() as fill,
        before(target, call, fill),
    ):
        run()
    assert raised.value.errno == errno.EFBIG
    assert not list(run.out.rglob(".*"))
    assert_resumes(saved)


def test_a_full_disk_is_one_message_and_status_1(run, capsys):
    flags = [str(word) for name, value in run.options.items() for word in (flag_name(name), value)]
    with faults.small_disk() as fill, before("bertsmith.compression.output.write_onnx", 1, fill):
        status = faults.main(["build", str(run.data), *flags, "--method", "prune", "--max-drop", "100"])
    assert status == 1
    assert capsys.readouterr().err.splitlines()[-1] == (
        f"error: There is no room for model.onnx in {run.out} (File too large). Free some space there, or raise the "
        "quota or limit. The work so far is saved. To resume, run the same command again."
    )


def test_build_never_trains_twice(run, whole):
    run.options |= {"method": "prune", "max_drop": 100, "compress_steps": 0}
    assert (
        run.in_a_process("bertsmith.compression.output.CompressedModel.write", 1, faults.kill, verb="build")[0]
        == -signal.SIGKILL
    )
    assert (run.out / "model.safetensors").read_bytes() == whole[1]["model.safetensors"]
    assert not (run.out / "model.onnx").exists()
    assert bertsmith.load(run.out).labels == tiny.LABELS

    with before(STEP, 1, forbid):
        # The pruned weights have replaced the tuned ones, and a link still stands for their config.json.
        with before(RENAME, 4, crash, where=str(run.out / "config.json")), pytest.raises(SystemError):
            run("build")
        assert (run.out / "model.safetensors").read_bytes() != whole[1]["model.safetensors"]
        assert (run.out / "config.json").is_symlink()
        assert bertsmith.load(run.out, backend="onnx").labels == tiny.LABELS
        assert untimed(run("build").finetune) == whole[0]
    assert run.files().keys() == {*whole[1], "model.onnx", "recipe.yaml", "report.html"}
    assert run.files()["metrics.jsonl"] == whole[1]["metrics.jsonl"]


def test_minutes_are_turned_into_steps_once(run):
    timed = {"steps": None, "minutes": 1, "save_every": None}
    with mock.patch("bertsmith.training.plan.step_seconds", side_effect=[60 / 9, 60 / 5]):
        run.crashing(3, **timed)
        assert run(**timed).steps == 9


def test_a_length_without_end_takes_no_memory(run):
    with before(STEP, 3, faults.interrupt), pytest.raises(KeyboardInterrupt):
        run(steps=10**15)
    assert run.saved() == [3]


def test_patience_counts_evaluations_without_a_better_score_across_a_resume(run, caplog):
    scores = iter([0.5, 0.4, 0.6, 0.6, 0.5, 0.6])
    options = {"patience": 3, "eval_every": 2, "head_init": "random"}
    with job_with(evaluate=lambda: {"score": next(scores)}, score=lambda metrics: metrics["score"]):
        run.crashing(9, **options)
        result = run(**options)
    assert (result.steps, result.best_step) == (12, 12)
    assert "Stopped early at step 12" in caplog.text
    assert json.loads((run.out / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 12


def test_weights_that_are_not_finite_are_never_saved_and_the_advice_works(run):
    def spoil(stepper, _):
        stepper._setup.job.network.encoder.embeddings.norm.bias.register_hook(lambda gradient: gradient * torch.nan)

    with (
        before(STEP, 12, spoil),
        pytest.raises(InputError, match=r"(?s)not finite at step 12\. Lower --lr.*--overwrite"),
    ):
        run()
    assert run.saved() == [4, 8]
    assert not (run.out / "model.safetensors").exists()
    assert run(lr=1e-4, overwrite=True).steps == 24


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_device_may_change(run, caplog, first, second):
    run.crashing(10, device=first)
    assert run(device=second).steps == 24
    assert "Resuming from step 8" in caplog.messages
