import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.runs.lock import locked
from tests import faults, tiny


def contents(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(encoder, table, out):
    return lambda data=table, **more: bertsmith.finetune(data, **{"out": out, "model": encoder, "steps": 2} | more)


def test_a_finished_run_is_reprinted(run, out, table, tmp_path):
    first, before = run(), contents(out)
    assert run() == first
    assert run(shutil.copy(table, tmp_path / "moved.csv"), accumulate=2) == first
    assert contents(out) == before


def test_another_run_is_refused_with_what_differs(run, out, unseen_table, encoder, table):
    run()
    before = contents(out)
    with pytest.raises(InputError, match=r"--steps was 2, now 3; the data input differs.*--overwrite"):
        run(unseen_table, steps=3)
    with pytest.raises(InputError, match="it was finetune, not build"):
        bertsmith.build(table, out=out, model=encoder)
    assert contents(out) == before


def test_a_model_trained_anew_under_the_same_name_is_another_input(run, out, tmp_path):
    run()
    bertsmith.export(out, out=tmp_path / "onnx")
    run(seed=1, overwrite=True)
    with pytest.raises(InputError, match="the model input differs"):
        bertsmith.export(out, out=tmp_path / "onnx")


def test_an_interrupted_run_starts_again(run, out):
    with faults.before(faults.STEP, 1, faults.crash), pytest.raises(SystemError):
        run()
    with pytest.raises(InputError, match="has not finished"):
        bertsmith.load(out)
    assert run().steps == 2


def test_overwrite_removes_only_our_files(run, out, tuned, tmp_path):
    bertsmith.export(tuned, out=out)
    (out / "notes.txt").write_text("mine")
    (tmp_path / "outside.txt").write_text("mine")
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(record | {"files": [*record["files"], "notes.txt", "../outside.txt"]}))
    run(overwrite=True)
    assert not (out / "model.onnx").exists()
    assert (out / "notes.txt").read_text() == (tmp_path / "outside.txt").read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "config.json", "run.json"])
def test_someone_elses_folder_is_refused(run, out, name, overwrite):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"did not write \\({name}"):
        run(overwrite=overwrite)
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


def test_someone_elses_file_with_one_of_our_names_is_refused(run, out, tuned):
    run()
    (out / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match=r"did not write \(model.onnx"):
        bertsmith.export(tuned, out=out, overwrite=True)
    with pytest.raises(InputError, match=r"did not write \(model.onnx"):
        run(overwrite=True)  # it would be served with the new labels


def test_bad_input_leaves_the_earlier_run_whole(run, out, tmp_path):
    run()
    before = contents(out)
    one_class = tiny.write_table(tmp_path / "one.csv", [(text, "a") for text, _ in tiny.rows(20)])
    for wrong in (
        {"data": one_class},
        {"model": tmp_path / "none"},
        {"freeze": 9},
        {"precision": "fp16", "device": "cpu"},
    ):
        with pytest.raises(InputError):
            run(overwrite=True, **wrong)
    assert contents(out) == before


def test_out_never_holds_an_input(run, out, table):
    run()
    with pytest.raises(InputError, match="holds the input"):
        run(model=out, overwrite=True)
    with pytest.raises(InputError, match="holds the input"):
        run(shutil.copy(table, out), overwrite=True)


def test_bad_input_leaves_no_folder(run, tmp_path):
    with pytest.raises(InputError, match="--freeze 9"):
        run(out=tmp_path / "new/deep/out", freeze=9)
    assert not list(tmp_path.iterdir())


def test_an_option_that_an_older_record_lacks_had_its_default(run, out):
    first = run()
    record = json.loads((out / "run.json").read_text())
    for name in ("patience", "no_bias_correction", "text"):
        del record["options"][name]
    (out / "run.json").write_text(json.dumps(record))
    assert run() == first
    with pytest.raises(InputError, match="--patience was None, now 2"):
        run(patience=2)


def test_a_finished_run_is_reprinted_from_a_folder_that_cannot_be_written(run, out, monkeypatch):
    first, changed = run(), out.stat().st_mtime_ns
    monkeypatch.setattr("os.access", lambda *_, **__: False)  # no mode would stop root
    assert run() == first
    with pytest.raises(InputError, match="cannot be written"):
        run(overwrite=True)
    assert out.stat().st_mtime_ns == changed


def test_a_run_killed_just_after_its_result_is_tidied_up(run, out):
    with faults.before("bertsmith.runs.folder.remove_checkpoints", 2, faults.crash), pytest.raises(SystemError):
        run()
    assert (out / "checkpoints").exists()
    with faults.before(faults.STEP, 1, faults.forbid):
        assert run().steps == 2
    assert set(contents(out)) == {"run.json", *json.loads((out / "run.json").read_text())["files"]}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_second_process_is_refused_while_the_first_runs(run, out, table, encoder, flags):
    seen = []

    def second(*_):
        arguments = ["finetune", table, "--out", out, "--model", encoder, "--steps", 2, *flags]
        seen.extend(faults.command(arguments, faults.STEP, 1, faults.kill))

    with faults.before(faults.STEP, 2, second):
        assert run(save_every=1).steps == 2
    assert seen[0] == 2
    assert seen[1].splitlines()[-1].startswith(f"error: --out {out} is in use by another run.")


def test_of_runs_that_start_together_one_gets_the_folder(out):
    together = threading.Barrier(4, timeout=30)

    def start(_):
        together.wait()
        try:
            with locked(out):
                together.wait()
                return "won"
        except InputError as error:
            together.wait()
            return "in use" if "in use" in str(error) else str(error)

    with ThreadPoolExecutor(4) as threads:
        for _ in range(20):
            assert sorted(threads.map(start, range(4))) == ["in use"] * 3 + ["won"]
