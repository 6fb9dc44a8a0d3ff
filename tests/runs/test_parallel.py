"""The verbs on several real processes. Each works in a folder of its own, as on a host with its own disk."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import bertsmith
from bertsmith import InputError
from bertsmith.choices import EXCHANGE_NAMES
from bertsmith.cli import main
from bertsmith.distributed import launch
from bertsmith.distributed.exchanges import sign_vote
from bertsmith.distributed.joining import _explaining_lost_peers, _fresh_prefix
from bertsmith.training import forecast, optimizer
from bertsmith.training.checkpoint_file import read_checkpoint
from bertsmith.training.checkpoints import Checkpoints, saved_checkpoints
from bertsmith.training.updates import LOCAL_UPDATES
from tests import faults, tiny
from tests.distributed.processes import LOOPBACK, Processes
from tests.serving.servers import until

EXCHANGES = [name + ":4" * (name in LOCAL_UPDATES) for name in EXCHANGE_NAMES.split(", ")]


def on_host(verb, folder, options, fault=None, own=None):
    """The result or the error. `fault` is (rank, step, function), and `own` more options for process 1."""
    rank = dist.get_rank()
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(dist.get_world_size()), "MASTER_ADDR": "127.0.0.1"}
    (folder / str(rank)).mkdir(parents=True, exist_ok=True)
    os.chdir(folder / str(rank))
    with faults.before(faults.STEP, *fault[1:]) if fault and fault[0] == rank else nullcontext():
        try:
            return getattr(bertsmith, verb)(**{"out": "out"} | options | (own if own and rank == 1 else {}))
        except (InputError, OSError, KeyboardInterrupt) as error:
            return error


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As the other processes have. With more, sums round differently, and the probe's line search amplifies that."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def two():
    with Processes(2) as processes:
        yield processes


@pytest.fixture(scope="module")
def three():
    with Processes(3) as processes:
        yield processes


@pytest.fixture(scope="module")
def options(tuned, unseen_table, tmp_path_factory):
    """The last batch of an epoch has one row, which leaves the other processes none."""
    data = tiny.write_table(tmp_path_factory.mktemp("data") / "train.csv", tiny.rows(33, longest=30))
    start = {"model": tuned, "new_head": True, "head_init": "random", "device": "cpu", "bucket_mb": 0.02}
    return {"data": data, "eval": unseen_table, "batch_size": 8, "steps": 11, "lr": 1e-3, "eval_every": 6} | start


def weights(folder):
    """A key's bias cancels in the softmax. Its gradient is rounding noise, which Adam scales up."""
    return {name: each for name, each in load_file(folder / "model.safetensors").items() if "key.bias" not in name}


def with_unit_head(found):
    """Calibration scales the head."""
    return found | {name: found[name] / found[name].norm() for name in ("classifier.weight", "classifier.bias")}


@pytest.mark.parametrize("more", [{}, {"accumulate": 2, "overlap": False}, {"head_init": "probe", "exchange": "ps"}])
def test_one_two_and_three_processes_end_alike(options, two, three, tmp_path, more):
    options = options | {"dropout": 0} | more
    alone = bertsmith.finetune(**options | {"out": tmp_path / "alone", "exchange": "allreduce"})
    for group in (two, three):
        folder = tmp_path / str(group.size)
        results = group.run(on_host, "finetune", folder, options)
        assert results == [results[0]] * group.size
        assert (results[0].metrics, results[0].processes) == (alone.metrics, group.size)
        assert results[0].examples_per_second * results[0].train_seconds == pytest.approx(33 + 33 + 8)
        torch.testing.assert_close(weights(folder / "0/out"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)
        assert list((folder / "1").iterdir()) == []
        ours, theirs = (
            (each / "metrics.jsonl").read_text().splitlines() for each in (folder / "0/out", tmp_path / "alone")
        )
        assert list(map(json.loads, ours)) == [pytest.approx(json.loads(line), rel=1e-3) for line in theirs]


@pytest.mark.parametrize("exchange", ["powersgd:1", "topk", "topk-global", "randomk"])
def test_a_lossy_exchange_moves_the_head_and_the_biases_as_allreduce_does(options, two, tmp_path, exchange):
    options = options | {"steps": 1, "warmup": 0, "clip": 0}
    for name in exchange, "allreduce":
        two.run(on_host, "finetune", tmp_path / name, options | {"exchange": name})
    lossy, exact = (with_unit_head(weights(tmp_path / name / "0/out")) for name in (exchange, "allreduce"))
    same = {name for name in exact if torch.allclose(lossy[name], exact[name], atol=1e-6)}
    vectors = (name for name in exact if exact[name].ndim == 1)
    assert {"classifier.weight", "bert.embeddings.token_type_embeddings.weight", *vectors} <= same < set(exact)


@pytest.mark.parametrize(("exchange", "factor"), [("topk", 1.5), ("powersgd", 1.5), ("topk:1", 1), ("fp16", 1)])
def test_the_default_learning_rate_is_raised_where_gradients_wait(options, two, tmp_path, exchange, factor):
    options = options | {"steps": 1, "lr": None, "exchange": exchange}
    bertsmith.finetune(**options, out=tmp_path / "alone")
    two.run(on_host, "finetune", tmp_path, options)
    alone, shared = (json.loads((tmp_path / each / "run.json").read_text())["resolved"] for each in ("alone", "0/out"))
    assert shared["lr"] == factor * alone["lr"]


def adamw_on_host(folder, options, setting):
    """The values that one of AdamW's settings takes, in order."""
    with mock.patch.object(optimizer, "adamw", wraps=optimizer.adamw) as adamw:
        on_host("finetune", folder, options)
    return sorted({call.kwargs[setting] for call in adamw.call_args_list})


@pytest.mark.parametrize(
    ("exchange", "beta1"),
    [("topk", 0.6), ("randomk", 0), ("randomk:1", 0.9), ("local", 0.6), ("sparseloco", 0.6), ("fp16", 0.9)],
)
def test_momentum_is_lowered_where_gradients_wait(options, two, tmp_path, exchange, beta1):
    assert two.run(adamw_on_host, tmp_path, options | {"steps": 1, "exchange": exchange}, "beta1") == [[beta1]] * 2


@pytest.mark.parametrize(
    ("given", "factors"),
    [
        ({"exchange": "sparseloco"}, [1, 3, 20]),
        ({"exchange": "local"}, [1, 20]),
        ({"exchange": "sparseloco", "lr": 1e-3}, [1]),
    ],
)
def test_under_sparseloco_words_learn_faster_by_the_number_of_processes(options, three, tmp_path, given, factors):
    rates, *_ = three.run(adamw_on_host, tmp_path, options | {"steps": 1, "warmup": 0, "lr": None} | given, "lr")
    assert [rate / rates[0] for rate in rates] == pytest.approx(factors)


def sign_momentum_on_host(folder, options):
    with mock.patch.object(sign_vote, "blend_and_pack", wraps=sign_vote.blend_and_pack) as blend:
        on_host("finetune", folder, options)
    return {call.args[-1] for call in blend.call_args_list}


def test_signsgd_votes_on_a_lower_momentum_at_a_rate_of_its_own(options, two, tmp_path):
    options = options | {"steps": 1, "lr": None}
    bertsmith.finetune(**options, out=tmp_path / "adamw")
    assert two.run(sign_momentum_on_host, tmp_path, options | {"exchange": "signsgd"}) == [{0.6}] * 2
    adamw, signs = (json.loads((tmp_path / each / "run.json").read_text())["resolved"] for each in ("adamw", "0/out"))
    assert signs["lr"] == pytest.approx(0.6 * adamw["lr"])


def test_tagging_weighs_every_word_alike_over_processes(options, three, tmp_path):
    rows = (
        "".join(f"{word} {'O' if word in tiny.FILLERS else 'B-X'}\n" for word in row[0].split())
        for row in tiny.rows(33, longest=30)
    )
    (tmp_path / "a.bio").write_text("\n".join(rows))
    options = options | {"data": tmp_path / "a.bio", "eval": tmp_path / "a.bio", "dropout": 0, "max_length": 16}
    alone = bertsmith.finetune(**options, out=tmp_path / "alone")
    assert three.run(on_host, "finetune", tmp_path, options)[0].metrics == alone.metrics
    torch.testing.assert_close(weights(tmp_path / "0/out"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("exchange", ["allreduce", "powersgd", "topk", "randomk", "signsgd", "local:4", "sparseloco:4"])
def test_a_killed_run_resumes_bit_for_bit(options, two, tmp_path, exchange):
    options = options | {"exchange": exchange, "save_every": 5}
    two.run(on_host, "finetune", tmp_path / "whole", options)
    with Processes(2) as doomed:
        error, _ = doomed.run(on_host, "finetune", tmp_path, options, (1, 8, faults.kill), dying=[1])
    assert isinstance(error, ConnectionError)
    assert "Another process has ended" in str(error)
    assert list(saved_checkpoints(tmp_path / "0/out")) == [5]
    assert two.run(on_host, "finetune", tmp_path, options, (0, 7, faults.forbid))[0].steps == 11
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (tmp_path / "0/out" / name).read_bytes() == (tmp_path / "whole/0/out" / name).read_bytes()


@pytest.mark.parametrize("exchange", ["allreduce", "powersgd", "topk", "signsgd", "local:4", "sparseloco:4"])
def test_a_signal_to_one_stops_all_and_the_run_goes_on_with_other_counts(options, two, three, tmp_path, exchange):
    # Processes that train alone meet every ten steps.
    interval = 10 if ":4" in exchange else 3
    options = options | {"exchange": exchange, "steps": 2 * interval + 2}
    for group, saved in ((two, interval), (three, 2 * interval)):
        ends = group.run(on_host, "finetune", tmp_path, options, (1, 3, faults.terminate))
        assert [type(end) for end in ends] == [KeyboardInterrupt] * group.size
        assert max(saved_checkpoints(tmp_path / "0/out")) == saved
    assert bertsmith.finetune(**options, out=tmp_path / "0/out").steps == options["steps"]


def residuals_on_resuming(out):
    world = bertsmith.distributed.world.World(dist.get_rank(), dist.get_world_size(), control=dist.group.WORLD)
    return Checkpoints(out, None, world).latest()["exchange"]["network.encoder.embeddings.words.weight:residual"]


def test_another_count_keeps_the_mean_residual(options, two, three, tmp_path):
    two.run(on_host, "finetune", tmp_path, options | {"exchange": "topk"}, (0, 3, faults.interrupt))
    stored = read_checkpoint(saved_checkpoints(tmp_path / "0/out")[3])
    first, second = (
        stored[part]["network.encoder.embeddings.words.weight:residual"] for part in ("exchange", "exchange@1")
    )
    assert not torch.equal(first, second)
    torch.testing.assert_close(two.run(residuals_on_resuming, tmp_path / "0/out"), [first, second])
    torch.testing.assert_close(three.run(residuals_on_resuming, tmp_path / "0/out"), [(first + second) / 2] * 3)


def test_only_the_embedding_rows_in_use_have_a_residual(options, two, tmp_path):
    two.run(on_host, "finetune", tmp_path, options | {"exchange": "topk"}, (0, 1, faults.interrupt))
    state = read_checkpoint(saved_checkpoints(tmp_path / "0/out")[1])["exchange"]
    assert len(state["network.encoder.embeddings.words.weight:residual"]) == len(tiny.WORDS) - len(tiny.UNUSED) - 2


def test_a_signal_to_one_process_in_the_last_step_stops_all(options, two, tmp_path):
    errors = two.run(on_host, "finetune", tmp_path, options | {"steps": 2}, (0, 2, faults.interrupt))
    assert list(map(type, errors)) == [KeyboardInterrupt] * 2


def test_what_a_clock_decides_is_decided_once(options, two, tmp_path):
    options = options | {"exchange": "auto", "steps": None, "minutes": 0.005}
    two.run(on_host, "finetune", tmp_path, options, (0, 19, faults.interrupt))  # 18 steps are only timed
    path = saved_checkpoints(tmp_path / "0/out")[0]
    plan = read_checkpoint(path)["stepper"]["outcome"]
    first, second = two.run(on_host, "finetune", tmp_path, options)
    assert first == second
    assert (first.steps, first.exchange) == (plan["planned_steps"], plan["exchange"])
    assert first.exchange != "auto"


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"lr": 0.5}, "--lr was 0.001, now 0.5"),
        ({"bucket_mb": 3}, "--bucket-mb"),
        ({"save_every": 3}, "--save-every"),
        ({"precision": "bf16"}, "on cpu in torch.bfloat16"),
        ({"eval": "other.csv"}, "the eval input differs"),
        ({"eval": "missing.csv"}, "Cannot read missing.csv"),
    ],
)
def test_processes_that_differ_all_stop_before_any_writes(options, two, tmp_path, own, message):
    (tmp_path / "1").mkdir()
    tiny.write_table(tmp_path / "1/other.csv", tiny.rows(9))
    errors = two.run(on_host, "finetune", tmp_path, options, own=own)
    assert [isinstance(error, InputError) and message in str(error) for error in errors] == [True, True]
    assert str(errors[0]).startswith("Process 1: ")
    assert list((tmp_path / "0").iterdir()) == []


def hang(*_):
    time.sleep(8)


def test_a_silent_process_ends_the_others_within_the_timeout(options, tmp_path):
    with Processes(2) as group:
        error, _ = group.run(on_host, "finetune", tmp_path, options | {"timeout": 4}, (1, 2, hang))
    assert isinstance(error, ConnectionError)
    assert "does not answer" in str(error)


def test_build_compresses_once_and_all_get_its_result(options, two, tmp_path):
    given = options | {"exchange": "powersgd:2", "method": "prune", "max_drop": 50, "compress_steps": 4}
    first, second = two.run(on_host, "build", tmp_path, given)
    assert first == second
    assert first.after.bytes == (tmp_path / "0/out/model.onnx").stat().st_size
    assert two.run(on_host, "build", tmp_path, given)[1] == first
    pruned = options | {"model": tmp_path / "0/out", "exchange": "topk"}
    assert two.run(on_host, "finetune", tmp_path / "again", pruned)[0].steps == 11


def test_profile_times_every_exchange_in_both_modes(options, two, tmp_path):
    given = {"data": options["data"], "model": options["model"], "steps": 2, "rounds": 1, "device": "cpu"}
    result, other = two.run(on_host, "profile", tmp_path, given)
    assert result == other
    found = {(each.name.partition(":")[0], each.overlap): each for each in result.exchanges}
    serial = {"none", "topk-global", "signsgd", "local"}
    assert set(found) == {
        (name, on) for name in ["none", *EXCHANGE_NAMES.split(", ")] for on in {False, name not in serial}
    }
    sent = {name: each.bytes_per_step for (name, _), each in found.items()}
    assert (sent["none"], sent["allreduce"], sent["fp16"]) == (0, 4 * result.parameters, 2 * result.parameters)
    assert sent["local"] == round(4 * result.parameters / 16)
    assert sent["sparseloco"] < sent["local"] / 25
    assert sent["signsgd"] < sent["allreduce"] / 15
    assert sent["topk"] < sent["allreduce"] / 8  # much of a tiny model is biases and norms, which are sent whole
    assert (result.recommended, result.recommended_overlap) in {(each.name, each.overlap) for each in result.exchanges}
    stored = json.loads((tmp_path / "0/out/timings.json").read_text())["exchanges"]
    assert [[len(steps) for steps in each["processes"]] for each in stored] == [[2, 2]] * len(result.exchanges)
    assert "<svg" in (tmp_path / "0/out/report.html").read_text(encoding="utf-8")


def test_only_exchanges_under_ddp_are_forecast_with_its_cost(options, tmp_path, monkeypatch):
    fit = forecast.Forecaster.fit

    def fit_with_slow_ddp(setup):
        fitted = fit(setup)
        return replace(fitted, work=replace(fitted.work, step=1000))

    monkeypatch.setattr(forecast.Forecaster, "fit", fit_with_slow_ddp)
    given = {"model": options["model"], "exchanges": "local,signsgd,sparseloco", "steps": 1, "rounds": 1}
    fastest = bertsmith.profile(options["data"], **given, out=tmp_path).forecasts[-1].step_ms
    assert {name for name, ms in fastest.items() if 0 < ms < 5e5} == {"none", "local:16", "signsgd", "sparseloco:8"}


def test_profile_alone_on_made_up_rows(tuned, tmp_path, capsys):
    command = [
        "profile",
        "--length",
        "20",
        "--model",
        str(tuned),
        "--out",
        str(tmp_path),
        "--exchanges",
        "powersgd:2,3,fp16",
    ]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {each["name"] for each in result["exchanges"]} == {"none", "allreduce", "powersgd:2", "fp16"}
    assert (result["tokens_per_step"], result["bandwidth_mbit"], result["recommended"]) == (32 * 20, None, "allreduce")
    assert main(command) == 0
    assert "Recommended" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"exchange": "zip"}, "no exchange 'zip'"),
        ({"exchange": "local:0"}, "number of steps"),
        ({"exchange": "topk:2"}, "at most 1"),
        ({"exchange": "signsgd", "overlap": True}, "cannot overlap"),
    ],
)
def test_a_wrong_exchange_is_refused(options, tmp_path, wrong, message):
    with pytest.raises(InputError, match=message):
        bertsmith.finetune(**options | wrong, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_input_that_the_workers_refuse_is_one_error_and_leaves_no_folder(options, tmp_path, capfd):
    with pytest.raises(InputError, match="more than this model can read"):
        bertsmith.finetune(**options, max_length=999_999, out=tmp_path / "out", workers=2)
    assert not (tmp_path / "out").exists() and "Traceback" not in capfd.readouterr().err


def flags(options, out):
    words = [str(options["data"]), "--out", str(out), "--json"]
    for name, value in options.items():
        words += [] if name == "data" else [f"--{name.replace('_', '-')}", *[str(value)] * (value is not True)]
    return words


def wait_for_checkpoint(out, process):
    until(lambda: saved_checkpoints(out) or process.poll() is not None, seconds=180)
    assert process.poll() is None, process.communicate()


def test_workers_stop_on_ctrl_c_and_resume_from_python_with_rows_and_a_tracker(options, tmp_path, caplog):
    options = options | {"workers": 2, "steps": 120, "save_every": 5, "eval_every": 100}
    command = [sys.executable, "-m", "bertsmith", "finetune", *flags(options, tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for_checkpoint(tmp_path, process)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130
    assert errors.count("is saved. To resume") == 1
    assert "Traceback" not in errors
    with options["data"].open() as file, caplog.at_level("INFO", "bertsmith"), ThreadPoolExecutor() as thread:
        options |= {"data": list(csv.DictReader(file)), "track": "tensorboard"}
        assert thread.submit(bertsmith.finetune, **options, out=tmp_path).result().processes == 2
    assert caplog.text.count("Resuming from step") == caplog.text.count("data (in memory): text from") == 1
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1


def test_a_worker_that_waits_for_one_that_has_ended_goes_with_the_launcher(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time, bertsmith.distributed.launch as launch\n"
        "launch.follow_launcher()\n"
        "time.sleep(600) if os.environ['RANK'] == '1' else None"
    )
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    assert launch.launch([str(script)], 2) == (0, False)


def test_workers_do_not_pass_on_ddps_advice_to_programmers(tmp_path, monkeypatch, capfd):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), find_unused_parameters=True)\n"
        "model(torch.ones(1)).backward()\n"
        "torch.distributed.destroy_process_group()"
    )
    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", raising=False)
    assert launch.launch([str(script)], 1) == (0, False)
    assert "find_unused_parameters" not in capfd.readouterr().err


def test_a_meeting_pays_no_heed_to_an_earlier_one_and_ends_if_nobody_comes():
    store, limit = dist.HashStore(), timedelta(seconds=20)
    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(lambda rank: _fresh_prefix(store, rank, 3, limit), range(3))) for _ in range(2))
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)
    with pytest.raises(ConnectionError, match="did not all meet"), _explaining_lost_peers():
        _fresh_prefix(store, 0, 3, timedelta(seconds=0.1))


def test_under_a_vote_unused_embedding_rows_keep_their_bits(options, tmp_path):
    bertsmith.finetune(**options, out=tmp_path, exchange="signsgd")
    before, after = (weights(each)["bert.embeddings.word_embeddings.weight"] for each in (options["model"], tmp_path))
    assert (before == after).all(1).sum() == len(tiny.UNUSED) + 2


KILLS_ONCE = """
import os, sys
from bertsmith.cli import main
from tests import faults
first = (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", "1")
with faults.before(faults.STEP, 8 if first else 0, faults.kill):
    sys.exit(main(sys.argv[1:]))
"""


def test_torchrun_restarts_and_the_run_resumes_even_under_overwrite(options, two, tmp_path):
    options = options | {"exchange": "powersgd", "save_every": 5, "overwrite": True}
    (tmp_path / "script.py").write_text(KILLS_ONCE)
    torchrun = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    root = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, tmp_path / "script.py", "finetune", *flags(options, tmp_path / "out")],
        env=os.environ | {"PYTHONPATH": root, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Resuming from step 5" in done.stderr
    assert json.loads(done.stdout)["steps"] == 11
    two.run(on_host, "finetune", tmp_path, options)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "0/out"), atol=0, rtol=0)


def test_a_failed_upload_keeps_the_result_and_the_same_command_retries_it(options, tmp_path):
    options = options | {"out": tmp_path / "out", "upload": str(tmp_path / "remote/run")}
    in_the_way = faults.before(faults.STEP, 1, lambda *_: (tmp_path / "remote").touch())
    with in_the_way, pytest.raises(OSError, match="retries only the upload"):
        bertsmith.finetune(**options)
    (tmp_path / "remote").unlink()
    with faults.before(faults.STEP, 1, faults.forbid):
        bertsmith.finetune(**options)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("out", "remote/run")
    )
    assert ours == theirs


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_each_exchange_trains_on_a_gpu(encoder, table, tmp_path, exchange, precision):
    result = bertsmith.finetune(
        table, out=tmp_path, model=encoder, steps=120, lr=1e-3, exchange=exchange, precision=precision, device="cuda"
    )
    assert result.metrics["accuracy"] > 0.8
