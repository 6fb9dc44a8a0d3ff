"""What each release wrote must open in all later ones. If a test here fails, change the code and not the samples."""

import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith.cli import main
from bertsmith.flags import flag_name
from bertsmith.inference.manifest import FORMAT_VERSION as MODEL_VERSION
from bertsmith.model.io.folder import open_model
from bertsmith.pretraining.corpus.store import FORMAT_VERSION as STORE_VERSION
from bertsmith.training.checkpoint_file import FORMAT_VERSION as CHECKPOINT_VERSION
from tests import faults
from tests.stored import make

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/recorded.json"))
# Where numbers are rounded, a last bit can put one on the other side of a level.
TOLERANCES = {"encoder": 1e-4, "model": 1e-4, "packed": 2e-2, "cascade": 2e-2}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def recorded(request, tmp_path, monkeypatch, caplog):
    """With a copy of that release's files as the working directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "samples"))
    caplog.set_level(logging.INFO, "bertsmith")
    return json.loads(Path("recorded.json").read_text())


def assert_answers(found, expected, tolerance):
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in expected], abs=tolerance)


def flags(options):
    return [word for name, value in options.items() for word in (flag_name(name), str(value))]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def set_version(path, version):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": version}))


def the_store_in_the_cache():
    """Under the name that this release would give it, which holds a hash of the tokenizer as its library writes it."""
    result = bertsmith.pretrain("corpus.txt", model="encoder", out="first", store="cache", **make.PRETRAINING)
    (folder,) = Path("cache").glob("[!.]*")
    shutil.rmtree(folder)
    return result, Path("store").rename(folder)


def test_every_model_gives_its_recorded_vectors_and_answers(recorded):
    for model, expected in recorded["vectors"].items():
        np.testing.assert_allclose(make.vectors(model), expected, atol=TOLERANCES[model])
    for model, by_backend in recorded["answers"].items():
        for backend, expected in by_backend.items():
            assert_answers(make.answers(model, backend), expected, TOLERANCES[model])


@pytest.mark.parametrize("name", ["encoder", "model", "packed"])
def test_a_model_loses_nothing_when_it_is_opened_and_saved(recorded, tmp_path, name):
    open_model(name).save(tmp_path)
    for file in Path(name).glob("*.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / file.name), load_file(file), rtol=0, atol=0)
    for file in ("config.json", "bertsmith.json"):
        stored = json.loads(Path(name, file).read_text())
        stored.pop("onnx_crc32", None)  # the graph is not saved with the weights
        assert json.loads((tmp_path / file).read_text()).items() >= stored.items()


def test_a_finished_run_gives_its_result_again(recorded):
    with faults.before(faults.STEP, 1, faults.forbid):
        assert asdict(bertsmith.finetune("train.csv", out="model", **make.TUNING)).items() >= recorded["result"].items()


def uncalibrated_answers(name):
    """A run that ends today is calibrated, whether or not the stored one was."""
    Path("uncalibrated").mkdir(exist_ok=True)
    open_model(name).with_logit_scale(1).save(Path("uncalibrated"))
    return make.answers("uncalibrated", "torch")


def test_unfinished_fine_tuning_resumes_to_the_model_of_a_run_that_was_never_stopped(recorded, caplog):
    bertsmith.finetune("train.csv", out="unfinished-tuning", **make.TUNING)
    assert "Resuming from step 8" in caplog.messages
    assert_answers(uncalibrated_answers("unfinished-tuning"), uncalibrated_answers("model"), 1e-3)


def test_so_does_an_unfinished_compression(recorded, caplog):
    bertsmith.compress("model", "train.csv", out="unfinished-compression", **make.COMPRESSION)
    assert "Resuming from step 3" in caplog.messages
    assert_answers(uncalibrated_answers("unfinished-compression"), uncalibrated_answers("packed"), TOLERANCES["packed"])


def test_a_store_has_its_recorded_arrays_and_trains_as_a_new_one(recorded):
    assert make.arrays(Path("store")) == recorded["store"]
    first, folder = the_store_in_the_cache()
    before = contents(folder)
    with faults.before("bertsmith.pretraining.corpus.store_writer.write_store", 1, faults.forbid):
        again = bertsmith.pretrain("corpus.txt", model="encoder", out="again", store="cache", **make.PRETRAINING)
    assert (again.metrics, contents(folder)) == (first.metrics, before)


def assert_refused(capsys, arguments, folder, newest):
    before = contents(folder)
    capsys.readouterr()
    assert main(arguments) == 2
    assert f"has format version {newest + 1}; this release reads {newest}. Upgrade bertsmith" in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize("model", ["model", "packed"])
def test_every_verb_refuses_a_newer_model(recorded, capsys, model):
    set_version(Path(model, "bertsmith.json"), MODEL_VERSION + 1)
    Path(model, "config.json").write_text('{"model_type": "of a later release"}')
    for command in (
        *(f"{verb} train.csv --model {model} --out new" for verb in ("build", "finetune", "profile")),
        *(f"{verb} {model} train.csv" for verb in ("evaluate", "predict")),
        f"check train.csv --model {model}",
        f"pretrain corpus.txt --model {model} --out new",
        f"compress {model} train.csv --out new",
        f"export {model} --out new",
        f"embed {model} train.csv --out new.npy",
    ):
        assert_refused(capsys, command.split(), model, MODEL_VERSION)


def test_a_newer_checkpoint_is_refused(recorded, capsys):
    (path,) = Path("unfinished-tuning/checkpoints").iterdir()
    with safe_open(path, "pt") as file:
        header, tensors = file.metadata(), {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    save_file(tensors, path, header | {"format_version": str(CHECKPOINT_VERSION + 1)})
    command = ["finetune", "train.csv", "--out", "unfinished-tuning", *flags(make.TUNING)]
    assert_refused(capsys, command, path.parent, CHECKPOINT_VERSION)


def test_a_newer_store_is_refused(recorded, capsys):
    _, folder = the_store_in_the_cache()
    set_version(folder / "store.json", STORE_VERSION + 1)
    command = ["pretrain", "corpus.txt", "--model", "encoder", "--out", "new", "--store", "cache"]
    assert_refused(capsys, [*command, *flags(make.PRETRAINING)], folder, STORE_VERSION)
