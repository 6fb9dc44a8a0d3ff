"""A folder's model is replaced only by a whole one, and never mixed with another."""

import errno
import json
import logging
import os
import shutil
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.cli import main
from tests import faults, tiny
from tests.distributed.processes import Processes
from tests.pretraining import corpora
from tests.runs.test_parallel import on_host

TEXTS = ["cat dog", "red blue", "apple pear"]
QUICK_BUILD = {"method": "prune", "steps": 2, "max_drop": 100, "compress_steps": 0}


def answers(folder):
    return [(each.label, round(each.score, 4)) for each in bertsmith.load(folder).predict(TEXTS)]


def contents(folder):
    """As any program finds them."""
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()}


@pytest.fixture
def out(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "out")


@pytest.fixture(scope="module")
def other(encoder, tmp_path_factory):
    """A model with other labels."""
    folder = tmp_path_factory.mktemp("other")
    table = tiny.write_table(folder / "other.csv", [(text, f"not {label}") for text, label in tiny.rows(60)])
    bertsmith.finetune(table, out=folder / "model", model=encoder, steps=0)
    return folder / "model"


@contextmanager
def copies_at_every_change(folder, place):
    """Yields a list that gets a copy of each state of the folder, as a kill would leave it."""
    copies, seen, busy = [], [], []

    def copying(change):
        def call(*arguments, **keywords):
            if not busy:
                busy.append(True)
                state = sorted((path, path.lstat().st_ino) for path in folder.rglob("*") if ".partial" not in str(path))
                if state not in seen:
                    seen.append(state)
                    copies.append(shutil.copytree(folder, place / str(len(copies)), symlinks=True))
                busy.clear()
            return change(*arguments, **keywords)

        return call

    with ExitStack() as stack:
        for name in ("replace", "unlink", "rmdir"):
            stack.enter_context(mock.patch(f"os.{name}", copying(getattr(os, name))))
        yield copies


def refuse_links(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("links", [True, False])
def test_every_moment_of_an_overwrite_has_one_whole_model(out, other, tmp_path, monkeypatch, links):
    (out / "notes.txt").write_text("mine")
    old = contents(out), answers(out)
    with monkeypatch.context() as patch, copies_at_every_change(out, tmp_path / "copies") as copies:
        if not links:
            patch.setattr("os.symlink", refuse_links)
        bertsmith.export(other, out=out, format="transformers", overwrite=True)
    new = contents(out), answers(out)
    assert "model.onnx" not in new[0] and new[1] != old[1]

    found = [(contents(each), answers(each)) for each in copies if links or (each / "config.json").exists()]
    assert old in found and new in found
    assert all(each[1] in (old[1], new[1]) for each in found)
    assert not links or all(each in (old, new) for each in found)
    for copy in copies:
        begun = any((copy / name).exists() for name in (".new-run/run.json", ".bertsmith.swap/new"))
        bertsmith.export(other, out=copy, format="transformers", overwrite=not begun)
        assert answers(copy) == new[1]
        assert {file.name for file in copy.iterdir() if not file.is_symlink()} == new[0].keys()


@pytest.mark.parametrize("verb", ["finetune", "build", "compress", "pretrain"])
def test_the_old_model_answers_until_an_interrupted_run_has_resumed(verb, out, other, table, tuned, tmp_path, caplog):
    caplog.set_level(logging.INFO, "bertsmith")
    (tmp_path / "recipe.yaml").write_text("rounds: [{heads: [2, 2, 2], steps: 3}]")
    start = corpora.save_model(tmp_path / "start", num_hidden_layers=1) if verb == "pretrain" else other
    corpus = corpora.write(tmp_path / "corpus.txt", corpora.random_documents(0, count=40))
    arguments, options = {
        "finetune": ([table], {"model": start, "steps": 3}),
        "build": ([table], QUICK_BUILD | {"model": start, "steps": 3}),
        "compress": ([tuned, table], {"recipe": tmp_path / "recipe.yaml"}),
        "pretrain": ([corpus], {"model": start, "steps": 3, "max_length": 16, "sentences": "lines"}),
    }[verb]
    run, before = getattr(bertsmith, verb), contents(out)
    with faults.before(faults.STEP, 2, faults.interrupt), pytest.raises(KeyboardInterrupt, match="without --overwrite"):
        run(*arguments, out=out, overwrite=True, **options)
    assert contents(out) == before
    with pytest.raises(InputError, match="also holds an unfinished one: --seed was 0"):
        run(*arguments, out=out, seed=1, **options)

    result = run(*arguments, out=out, **options)
    assert "Resuming from step 2" in caplog.messages
    files = json.loads((out / "run.json").read_text())["files"]
    assert {file.name for file in out.iterdir()} == {"run.json", *files}
    assert contents(out)["model.safetensors"] != before["model.safetensors"]
    assert run(*arguments, out=out, **options) == result


def test_a_build_keeps_the_old_graph_while_it_compresses(out, other, table):
    before = contents(out)
    with faults.before("bertsmith.api.build.compress", 1, faults.crash), pytest.raises(SystemError):
        bertsmith.build(table, out=out, model=other, overwrite=True, **QUICK_BUILD)
    assert contents(out) == before


def test_divergence_and_a_full_disk_lose_nothing(out, other, table):
    before = contents(out)
    with pytest.raises(InputError, match="Lower --lr"):
        bertsmith.finetune(table, out=out, model=other, steps=12, lr=1e30, overwrite=True)
    with faults.small_disk() as fill, faults.before(faults.STEP, 1, fill), pytest.raises(OSError, match="no room"):
        bertsmith.finetune(table, out=out, model=other, steps=2, overwrite=True)
    assert contents(out) == before
    assert {file.name for file in out.iterdir()} == before.keys()


def test_a_model_that_is_replaced_while_it_loads_is_read_again(out, other):
    def replace(*_):
        bertsmith.export(other, out=out, overwrite=True)

    with faults.before("bertsmith.api.load.read_tokenizer", 1, replace):
        assert answers(out) == answers(other)


def test_a_folder_that_keeps_only_what_a_server_needs_is_protected(out, other, table):
    (out / "model.safetensors").unlink()
    before = contents(out)
    with pytest.raises(InputError, match="holds another run"):
        bertsmith.finetune(table, out=out, model=other, steps=0)
    assert contents(out) == before


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors", "tokenizer.json"])
def test_a_run_with_a_truncated_file_is_not_finished(out, tuned, name, kept):
    whole = (out / name).read_bytes()
    os.truncate(out / name, int(kept * len(whole)))
    bertsmith.export(tuned, out=out)
    assert (out / name).read_bytes() == whole


def test_labels_that_were_renamed_by_hand_stay(out, tuned):
    (out / "config.json").write_text((out / "config.json").read_text().replace("animal", "beast"))
    bertsmith.export(tuned, out=out)
    assert answers(out)[0][0] == "beast"


@pytest.mark.parametrize("by_first_release", [False, True])
def test_a_graph_that_a_copy_left_beside_another_model_is_not_run(out, other, by_first_release):
    shutil.copytree(other, out, dirs_exist_ok=True)
    if by_first_release:
        manifest = json.loads((out / "bertsmith.json").read_text())
        manifest.pop("onnx_crc32", None)
        (out / "bertsmith.json").write_text(json.dumps(manifest))
    assert answers(out) == answers(other)


def test_another_models_graph_is_refused(out, other, tmp_path):
    bertsmith.export(other, out=tmp_path / "theirs")
    shutil.copy(tmp_path / "theirs/model.onnx", out)
    with pytest.raises(InputError, match="belongs to another model"):
        bertsmith.load(out)


def test_a_checkpoint_that_cannot_be_read_just_now_is_kept(other, table, tmp_path):
    def run():
        return bertsmith.finetune(table, out=tmp_path, model=other, steps=4, save_every=1)

    with faults.before(faults.STEP, 4, faults.crash), pytest.raises(SystemError):
        run()
    before = contents(tmp_path / "checkpoints")
    failing = mock.patch("bertsmith.training.checkpoint_file.safe_open", side_effect=OSError(errno.EIO, "I/O error"))
    with failing, pytest.raises(OSError, match="I/O error"):
        run()
    assert contents(tmp_path / "checkpoints") == before


@pytest.mark.parametrize(("verb", "name", "given"), [("predict", "e.csv", "e.csv"), ("embed", "e.rows.csv", "e.npy")])
def test_the_file_on_standard_input_is_never_replaced(verb, name, given, exported, tmp_path, monkeypatch, capsys):
    before = tiny.write_table(tmp_path / name, tiny.rows(5)).read_bytes()
    with (tmp_path / name).open() as file:
        monkeypatch.setattr("sys.stdin", file)
        assert main([verb, str(exported), "-", "--text", "text", "--out", str(tmp_path / given), "--overwrite"]) == 2
    assert "is the input" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_two_processes_keep_the_old_model_and_resume(out, other, table, tmp_path):
    options, before = {"data": table, "model": other, "out": out, "steps": 4, "device": "cpu"}, contents(out)
    with Processes(2) as two:
        errors = two.run(on_host, "finetune", tmp_path, options | {"overwrite": True}, (1, 2, faults.interrupt))
        assert all(isinstance(error, KeyboardInterrupt) for error in errors)
        assert contents(out) == before
        first, second = two.run(on_host, "finetune", tmp_path, options, (0, 3, faults.forbid))
    assert first == second and first.steps == 4
    assert contents(out).keys() == {"run.json", *json.loads((out / "run.json").read_text())["files"]}
    assert not (out / "model.onnx").exists()
