"""No file in a folder that gets shipped holds a path or the name of a data file."""

import json
import shutil

import pytest

import bertsmith
from tests import tiny
from tests.pretraining import corpora

pytestmark = pytest.mark.pages


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "annabel"
    home.mkdir()
    for seed, name in enumerate(("patients", "clinic_one", "clinic_two", "clinic_three")):
        tiny.write_table(home / f"{name}.csv", corpora.rows(60, seed))
    return home


def assert_private(*folders):
    for file in (file for folder in folders for file in folder.iterdir()):
        assert not [word for word in (b"annabel", b"patients", b"clinic_") if word in file.read_bytes()], file.name


@pytest.mark.parametrize("verb", ["build", "pretrain", "profile"])
def test_no_file_names_an_input_and_the_result_still_does(verb, home):
    model = corpora.save_model(home / "start", num_hidden_layers=1)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    paths = {name: str(home / "old") for name in ("special_tokens_map_file", "tokenizer_file", "name_or_path")}
    (model / "tokenizer_config.json").write_text(json.dumps(settings | paths))
    (home / "clinic_options.yaml").write_text("device: cpu")
    evaluations = [str(home / "clinic_one.csv"), str(home / "clinic_two.csv")]
    scored = {"eval": evaluations, "test": home / "clinic_three.csv", "steps": 2}
    options = {
        "model": model,
        "out": home / "out",
        "upload": str(home / "copy"),
        "config": home / "clinic_options.yaml",
    }
    options |= {
        "build": scored | {"method": "prune", "max_drop": 100, "compress_steps": 0, "report_examples": True},
        "pretrain": scored | {"max_length": 16, "text": "text", "store": home / "store"},
        "profile": {"steps": 2, "rounds": 1, "exchanges": "allreduce"},
    }[verb]
    result = getattr(bertsmith, verb)(home / "patients.csv", **options)
    assert_private(home / "out", home / "copy")
    assert getattr(bertsmith, verb)(home / "patients.csv", **options) == result
    if verb == "build":
        assert list(result.after.metrics_by_file) == list(result.finetune.metrics_by_file) == evaluations
        bertsmith.export(home / "out", out=home / "served")
        assert_private(home / "served")


def test_the_paths_that_the_first_release_stored_are_not_uploaded(exported, tuned, home):
    out = shutil.copytree(exported, home / "out")
    record = json.loads((out / "run.json").read_text())
    record["options"] |= {"out": str(out), "model": str(home / "tuned")}
    (out / "run.json").write_text(json.dumps(record))
    bertsmith.export(tuned, out=out, upload=str(home / "copy"))
    assert_private(out, home / "copy")
