"""Embedders and rerankers through `export`, `load` and `evaluate`, beside sentence-transformers."""

import json

import fsspec
import numpy as np
import onnxruntime
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bertsmith
from bertsmith import InputError
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.model.io.folder import open_model
from tests import tiny
from tests.api.test_embed_modules import PROMPTS, TEXTS, save


@pytest.fixture(scope="module")
def source(encoder, tmp_path_factory):
    layers = modules.Dense(32, 8, activation_function=torch.nn.SiLU()), modules.Normalize()
    return save(tmp_path_factory.mktemp("source"), encoder, *layers, prompts=PROMPTS, include_prompt=False)


@pytest.fixture(scope="module")
def oracle(source):
    return SentenceTransformer(str(source), device="cpu")


@pytest.fixture(scope="module")
def embedder(source, tmp_path_factory):
    bertsmith.export(source, out=(out := tmp_path_factory.mktemp("embedder")))
    return out


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def test_queries_and_documents_get_their_prompts_on_each_backend(source, embedder, oracle):
    for model in (bertsmith.load(source), bertsmith.load(embedder), bertsmith.load(embedder, backend="torch")):
        assert model.task == "embedding"
        assert model.embed(TEXTS) == pytest.approx(oracle.encode_document(TEXTS), abs=1e-5)
        assert model.embed(TEXTS, query=True) == pytest.approx(oracle.encode_query(TEXTS), abs=1e-5)
        assert model.embed([]).shape == (0, 8) and model.embed("cat").shape == (1, 8)


def test_the_graph_needs_only_the_usual_inputs(embedder, oracle):
    inputs = {name: each.numpy() for name, each in tiny.oracle_inputs(embedder, list(zip(TEXTS))).items()}
    (vectors,) = onnxruntime.InferenceSession(embedder / "model.onnx").run(["sentence_embedding"], inputs)
    assert vectors == pytest.approx(oracle.encode(TEXTS), abs=1e-5)


def test_an_int8_vector_is_close_and_does_not_depend_on_its_batch(source, oracle, tmp_path):
    assert 0 < bertsmith.export(source, out=tmp_path, int8=True).relative_error < 0.1
    model, many = bertsmith.load(tmp_path), TEXTS * 30  # more than one chunk
    vectors = model.embed(many)
    assert vectors == pytest.approx(np.tile(np.concatenate([model.embed(text) for text in TEXTS]), (30, 1)), abs=1e-5)
    assert (vectors[: len(TEXTS)] * oracle.encode_document(TEXTS)).sum(1).min() > 0.99


def test_a_pruned_embedder_is_saved_exported_and_filled_up(embedder, tmp_path):
    model = open_model(embedder)
    pruned = model.holding(slice_units(model.classifier(), [torch.arange(2), torch.arange(20)] * 3))
    (tmp_path / "pruned").mkdir()
    pruned.save(tmp_path / "pruned")
    bertsmith.export(tmp_path / "pruned", out=tmp_path / "graph")
    bertsmith.export(tmp_path / "pruned", out=tmp_path / "stock", format="transformers")
    expected = SentenceTransformer(str(tmp_path / "stock"), device="cpu").encode_document(TEXTS)
    assert bertsmith.load(tmp_path / "graph").embed(TEXTS) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("remote", [False, True])
def test_the_modules_are_uploaded_and_go_with_their_model(source, bert, tmp_path, remote):
    out, url = tmp_path / "out", f"memory://{tmp_path.name}" if remote else str(tmp_path / "copy")
    system, root = fsspec.url_to_fs(url)
    for overwrite in (False, True):
        bertsmith.export(source, out=out, upload=url, overwrite=overwrite)
        assert system.cat(f"{root}/2_Dense/model.safetensors") == (out / "2_Dense/model.safetensors").read_bytes()
    bertsmith.export(bert, out=out, upload=url, overwrite=True)
    bertsmith.export(bert, out=tmp_path / "fresh")
    assert files(out) == files(tmp_path / "fresh") and not system.exists(f"{root}/modules.json")


def test_evaluate_correlates_the_cosines_of_scored_pairs(embedder, oracle, tmp_path):
    rows = [(*pair, n * 7 % 5 + 0.5) for n, pair in enumerate(tiny.pairs())]
    firsts, seconds, scores = map(list, zip(*rows, strict=True))
    result = bertsmith.evaluate(
        embedder, tiny.write_table(tmp_path / "a.csv", rows, ("sentence1", "sentence2", "score"))
    )
    cosines = (oracle.encode_document(firsts) * oracle.encode_document(seconds)).sum(1)
    expected = {"pearson": np.corrcoef(cosines, scores)[0, 1], "spearman": spearmanr(cosines, scores).statistic}
    assert result.metrics == pytest.approx(expected, abs=1e-4)


def test_class_labels_still_train_a_classifier(source, embedder, tmp_path):
    data = tiny.write_table(tmp_path / "a.csv", tiny.rows(30))
    for start in (source, embedder):
        bertsmith.finetune(data, model=start, out=tmp_path / start.name, steps=0, device="cpu")
        assert bertsmith.load(tmp_path / start.name).labels == tiny.LABELS
        assert "modules.json" not in files(tmp_path / start.name)


def test_the_wrong_kind_of_model_says_what_to_do(embedder, bert, encoder, table, tmp_path):
    classifier = bertsmith.load(bert)
    for call, message in [
        (lambda: bertsmith.predict(embedder, table), "use embed"),
        (lambda: classifier.embed(["cat"]), "--task embedding"),
        (lambda: classifier.rerank("cat", ["dog"]), "cannot rerank"),
        (lambda: bertsmith.export(encoder, out=tmp_path / "out"), "add --task embedding"),
        (lambda: bertsmith.load(embedder).embed({"text": ["cat"]}), "a list of texts"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("named_in", [None, "config.json", "modules"])
def test_rerank_scores_as_a_cross_encoder_does(tmp_path, named_in):
    folder = tiny.save(tmp_path / "model", id2label={0: "LABEL_0"})
    if named_in == "config.json":
        older = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
        (folder / named_in).write_text(json.dumps(json.loads((folder / named_in).read_text()) | older))
    elif named_in:
        CrossEncoder(str(folder), activation_fn=torch.nn.Tanh()).save(str(folder), create_model_card=False)
    bertsmith.export(folder, out=tmp_path / "out")
    texts = TEXTS[:8]
    expected = [(each["corpus_id"], each["score"]) for each in CrossEncoder(str(folder)).rank("my cat", texts)]
    for model in map(bertsmith.load, (folder, tmp_path / "out")):
        found = [(each.index, each.score) for each in model.rerank("my cat", texts)]
        assert np.array(found) == pytest.approx(np.array(expected), abs=1e-5) and model.rerank("cat", []) == []
