from dataclasses import replace
from functools import cache
from statistics import median

import pytest
import transformers

import bertsmith
from bertsmith.inference.manifest import read_manifest, write_manifest
from bertsmith.results import Abstention
from tests import tiny
from tests.serving.servers import serve

TAGS = ["O", "B-animal", "I-animal", "B-<b>fruit</b>"]
HEADS = {
    "classification": {},
    "abstaining": {},
    "multilabel": {"problem_type": "multi_label_classification"},
    "low threshold": {"problem_type": "multi_label_classification"},
    "regression": {"problem_type": "regression", "id2label": {0: "value"}},
    "tagging": {"kind": transformers.AutoModelForTokenClassification, "id2label": dict(enumerate(TAGS))},
    "embedding": {"kind": transformers.AutoModel},
    "many labels": {"id2label": {n: f'<img src=x onerror="document.title={n}">%b 5%, \n\\' for n in range(12)}},
}


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("BERTSMITH_API_KEY", raising=False)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Give the folder of an exported model with random weights. transformers' own is beside it, in `stock`."""

    @cache
    def model(name):
        folder = tmp_path_factory.mktemp("served")
        task = name if name == "embedding" else None
        bertsmith.export(tiny.save(folder / "stock", **HEADS[name]), out=folder / "model", task=task)
        if name == "abstaining":
            answers = bertsmith.load(folder / "model").predict([text for text, _ in tiny.rows(30, seed=3, longest=20)])
            abstention = Abstention(min_score=median(each.score for each in answers))
            write_manifest(folder / "model", replace(read_manifest(folder / "model"), abstention=abstention))
        if name == "low threshold":
            write_manifest(folder / "model", replace(read_manifest(folder / "model"), label_threshold=0.2))
        return folder / "model"

    return model


@pytest.fixture
def client(models):
    with serve(models("classification")) as client:
        yield client
