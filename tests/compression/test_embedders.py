"""Compressing an embedder, through the public verbs and the files that they write."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import pytrec_eval
import yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bertsmith
from bertsmith import InputError
from bertsmith.compression.embedding import search, student, texts
from bertsmith.compression.embedding.inputs import EmbedderInputs
from bertsmith.data.repeats import TrainedTexts, text_hashes
from bertsmith.model.io.embedder import open_for_task
from bertsmith.options import CompressOptions, DataOptions
from tests import faults, tiny
from tests.api.test_embed_modules import PROMPTS, save
from tests.serving.servers import serve

DOCUMENTS = list(dict.fromkeys(text for text, _ in tiny.rows(150, longest=14)))
QUERIES = list(dict.fromkeys(" ".join(text.split()[::-1][:4]) for text in DOCUMENTS))[:90]
STUDENT = {"steps": 40, "edited_tokens": 10_000, "dropout": 0}
ROUNDS = [{"heads": [3, 3, 3], "widths": [48, 48, 48], "steps": 4, "simulate_int8": True}]


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(student, "EXCERPT_TOKENS", (1, 1))
        patch.setattr(student, "STEPS", (1, 4))
        patch.setattr(student, "STEP_ROWS", 32)
        yield


@pytest.fixture(scope="module")
def teacher(encoder, tmp_path_factory):
    layers = modules.Dense(32, 16), modules.Normalize()
    return save(tmp_path_factory.mktemp("teacher"), encoder, *layers, prompts=PROMPTS, include_prompt=False)


@pytest.fixture(scope="module")
def oracle(teacher):
    return SentenceTransformer(str(teacher), device="cpu")


@pytest.fixture(scope="module")
def beir(tmp_path_factory, oracle):
    """The first 60 queries are the train split. The second nearest document is the relevant one."""
    folder = tmp_path_factory.mktemp("beir")
    for name, prefix, rows in (("corpus", "d", DOCUMENTS), ("queries", "q", QUERIES)):
        lines = (json.dumps({"_id": f"{prefix}{at}", "text": text}) + "\n" for at, text in enumerate(rows))
        (folder / f"{name}.jsonl").write_text("".join(lines))
    relevant = (oracle.encode_query(QUERIES) @ oracle.encode_document(DOCUMENTS).T).argsort(1)[:, -2]
    rows = [(f"q{query}", f"d{document}", 1) for query, document in enumerate(relevant)]
    (folder / "qrels").mkdir()
    for split, own in (("train", rows[:60]), ("test", rows[60:])):
        tiny.write_table(folder / "qrels" / f"{split}.tsv", own, ("query-id", "corpus-id", "score"))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plain") / "texts.txt").write_text("\n".join(DOCUMENTS))
    return path


def write_recipe(folder, **recipe):
    (path := folder / "given.yaml").write_text(yaml.safe_dump(recipe))
    return path


@pytest.fixture(scope="module")
def two_sided(teacher, beir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-sided")
    recipe = write_recipe(folder, student=STUDENT | {"queries_only": True}, rounds=ROUNDS, int8=True)
    return folder / "out", bertsmith.compress(teacher, beir, out=folder / "out", test=beir, recipe=recipe)


def ndcg_on_test(beir, queries, documents):
    rows = [line.split() for line in (beir / "qrels/test.tsv").read_text().splitlines()[1:]]
    judgments, scores = {query: {document: 1} for query, document, _ in rows}, (queries @ documents.T).tolist()
    run = {query: {f"d{at}": score for at, score in enumerate(scores[int(query[1:])])} for query in judgments}
    found = pytrec_eval.RelevanceEvaluator(judgments, {"ndcg_cut.10"}).evaluate(run)
    return pytest.approx(np.mean([each["ndcg_cut_10"] for each in found.values()]), abs=1e-6)


def test_every_test_score_is_that_of_the_folder_as_loaded(two_sided, beir, oracle):
    folder, result = two_sided
    model, index, side = bertsmith.load(folder), oracle.encode_document(DOCUMENTS), result.search.query_side
    own, fast = model.embed(DOCUMENTS), model.embed(QUERIES, query=True)
    slow = bertsmith.embed(folder, [{"text": text} for text in QUERIES], prompt=PROMPTS["query"]).vectors
    assert (result.drop_metric, result.search.queries, result.heads) == ("ndcg@10", 30, (3, 3, 3))
    assert result.before.test_metrics["ndcg@10"] == ndcg_on_test(beir, oracle.encode_query(QUERIES), index)
    assert result.after.test_metrics["index_ndcg@10"] == ndcg_on_test(beir, slow, index)
    assert side.test_metrics["ndcg@10"] == ndcg_on_test(beir, fast, own)
    assert side.test_metrics["index_ndcg@10"] == ndcg_on_test(beir, fast, index)
    assert result.before.metrics["agreement"] == pytest.approx(1) and result.after.metrics["agreement"] < 1
    assert (own * index).sum(1).mean() > 0.9 and (fast * oracle.encode_query(QUERIES)).sum(1).mean() > 0.8
    for page in ("README.md", "report.html"):
        assert "Queries go through a student" in (folder / page).read_text()


def test_queries_reach_the_student_by_every_way_in(two_sided):
    folder, some = two_sided[0], QUERIES[:5]
    model = bertsmith.load(folder)
    fast, slow = model.embed(some, query=True), model.embed([PROMPTS["query"] + text for text in some])
    assert np.abs(fast - slow).max() > 0.05 and np.linalg.norm(fast, axis=1) == pytest.approx(1, abs=1e-5)
    assert bertsmith.load(folder, backend="torch").embed(some, query=True) == pytest.approx(fast, abs=1e-3)
    assert bertsmith.embed(folder, [{"text": t} for t in some], prompt_name="query").vectors == pytest.approx(fast)
    with serve(folder) as client:
        for name, expected in (("query", fast), ("document", model.embed(some))):
            answer = client.send("/embed", json.dumps({"inputs": some, "prompt_name": name})).body
            assert np.array(answer) == pytest.approx(expected, abs=1e-5)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = tiny.oracle_inputs(folder, [(PROMPTS["query"] + text,) for text in some])
    inputs = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    assert session.run(["sentence_embedding"], inputs | {"query": np.array([1])})[0] == pytest.approx(fast, abs=1e-5)
    assert np.abs(session.run(["sentence_embedding"], inputs)[0] - fast).max() > 0.05


def test_its_own_recipe_gives_the_same_graph_even_across_a_stop(two_sided, teacher, beir, tmp_path):
    settings = {"out": tmp_path, "test": beir, "recipe": two_sided[0] / "recipe.yaml"}
    stop = faults.before("bertsmith.training.stepper.StepRunner.step", 43, faults.interrupt)  # in the encoder
    with stop, pytest.raises(KeyboardInterrupt):
        bertsmith.compress(teacher, beir, **settings)
    bertsmith.compress(teacher, beir, **settings)
    assert (tmp_path / "model.onnx").read_bytes() == (two_sided[0] / "model.onnx").read_bytes()


def test_a_student_alone_is_judged_against_the_index(encoder, plain, beir, tmp_path):
    """This teacher has no prompts, and its vectors are not of length 1."""
    result = bertsmith.compress(encoder, plain, out=tmp_path, task="embedding", method="student", steps=40, test=beir)
    original, model = bertsmith.load(encoder, task="embedding"), bertsmith.load(tmp_path)
    vectors, expected = (each.embed(QUERIES, query=True) for each in (model, original))
    assert (result.method, result.drop_metric, result.search.query_side) == ("student", "index_agreement", None)
    assert np.linalg.norm(vectors - expected) < 0.5 * np.linalg.norm(expected)
    index = original.embed(DOCUMENTS)
    index /= np.linalg.norm(index, axis=1, keepdims=True)
    assert result.after.test_metrics["index_ndcg@10"] == ndcg_on_test(beir, vectors, index)
    assert bertsmith.embed(tmp_path, [{"text": QUERIES[0]}], prompt_name="query").vectors == pytest.approx(
        vectors[:1], abs=1e-5
    )
    assert "test ndcg@10 in the original's index" in (tmp_path / "README.md").read_text()


def test_by_default_text_is_enough_and_a_poor_student_is_left_out(teacher, plain, tmp_path, monkeypatch):
    monkeypatch.setattr("bertsmith.compression.search.TRAINED_DROP_TRIALS", 1)
    monkeypatch.setattr(search, "QUERY_SHARE", 0.5)
    result = bertsmith.compress(teacher, plain, out=tmp_path)
    assert result.drop_metric == result.search.measure == "agreement" and not result.search.query_side.shipped
    assert min(result.after.metrics.values()) >= 0.99 and not (tmp_path / "student.safetensors").exists()
    assert [each.name for each in result.candidates[:3]] == ["int8 encoder", "student", "round 1"]
    assert result.search.query_side.kept > search.QUERY_SHARE  # which is enough only under --speedup
    assert "may lose more than --max-drop allows" in (tmp_path / "README.md").read_text()


def test_a_larger_max_drop_lets_the_student_answer_queries(teacher, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(search.EmbedderSearch, "_pruning_can_pay", lambda _: False)
    monkeypatch.setattr(search, "serving_throughputs", lambda _, new, __: (1, next(speeds)))
    speeds = iter([3, 2])  # the int8 encoder's and the student's
    side = bertsmith.compress(teacher, plain, out=tmp_path, max_drop=20).search.query_side
    assert side.shipped and 0.8 < side.kept < 0.99


def test_unlabelled_texts_are_trained_on_and_never_searched(teacher, beir, tmp_path):
    (path := tmp_path / "more.txt").write_text("\n".join([*QUERIES, *DOCUMENTS, "my new cat"]))
    model, options = open_for_task(teacher), CompressOptions(teacher, beir, out="", test=beir, unlabelled=path)
    setup = EmbedderInputs.read(options).prepare(model, options)
    datasets = setup.student.datasets
    documents, queries = datasets.training_texts
    assert sorted(datasets.validation.documents) == sorted(f"d{at}" for at in range(len(DOCUMENTS)))
    assert "my new cat" in documents and {*datasets.query_texts, *QUERIES[60:]}.isdisjoint([*documents, *queries])
    assert (
        len(queries) == 30
        and setup.student.model.manifest.trained_texts.contains(text_hashes(list(zip(queries)))).all()
    )


def test_a_compressed_model_knows_the_queries_that_it_was_trained_on(two_sided, beir, caplog):
    options = CompressOptions(two_sided[0], beir, out="", eval=beir / "qrels/train.tsv")
    EmbedderInputs.read(options).prepare(open_for_task(two_sided[0]), options)
    assert "of 60 queries. Scores on them will be too high" in caplog.text


def test_a_recipes_rules_act_on_the_encoder_alone(teacher, plain, tmp_path):
    recipe = write_recipe(tmp_path, layers=[0, 2], weight_quantization=[{"modules": "dense", "bits": 4}])
    result = bertsmith.compress(teacher, plain, out=tmp_path / "out", recipe=recipe, steps=2)
    assert result.layers == (0, 2) and max(result.compressed.bits) < 32
    assert result.metrics_after_cleaning == pytest.approx(result.metrics_before_cleaning, abs=0.01)


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"method": "cascade"}, None, "has no cascade"),
        ({"vocab_size": 20}, None, "--vocab-size does not work"),
        ({}, {"rounds": [{"hidden_size": 16}]}, "keeps its vocabulary and its width"),
    ],
)
def test_what_cannot_apply_is_refused(teacher, plain, tmp_path, options, recipe, message):
    options = options | ({"recipe": write_recipe(tmp_path, **recipe)} if recipe else {})
    with pytest.raises(InputError, match=message):
        bertsmith.compress(teacher, plain, out=tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("header", "row", "has_queries", "is_judged"),
    [
        (("text", "label"), lambda at: (DOCUMENTS[at], "a"), False, False),
        (("query", "passage"), lambda at: (f"my {at}", DOCUMENTS[at]), True, True),
        (("anchor", "positive", "negative"), lambda at: (f"my {at}", *DOCUMENTS[at : at + 2]), True, True),
        (("sentence1", "sentence2", "score"), lambda at: (*DOCUMENTS[at : at + 2], at / 7), False, False),
    ],
)
def test_each_kind_of_table_is_divided_without_a_leak(tmp_path, header, row, has_queries, is_judged):
    data = texts.read_texts(tiny.write_table(tmp_path / "data.csv", map(row, range(60)), header), DataOptions())
    training, validation = texts.hold_out(data, None, 0)
    assert (bool(training.queries), bool(validation.judgments)) == (has_queries, is_judged)
    assert validation.queries and set(DOCUMENTS[:40]) <= set(data.documents.values())
    assert set(validation.queries.values()).isdisjoint([*training.queries.values(), *training.documents.values()])


def test_no_query_of_the_test_split_or_of_tuning_judges(beir, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(texts, "LEAST_JUDGED", 10)
    data = texts.read_texts(beir, DataOptions())
    assert set(data.queries.values()) == set(QUERIES[:60])
    tuned = [TrainedTexts().add(text_hashes(list(zip(QUERIES[:count])))) for count in (45, 55)]
    some, none = (texts.hold_out(data, each, 0)[1] for each in tuned)
    assert some.judgments and set(some.queries.values()) <= set(QUERIES[45:60])
    assert none.judgments is None and len(none.queries) == 30 and "a drop takes 10 to measure" in caplog.text
    (tmp_path / "qrels").mkdir()
    for name in ("corpus.jsonl", "queries.jsonl", "qrels/test.tsv"):
        (tmp_path / name).write_bytes((beir / name).read_bytes())
    assert replace(texts.read_texts(tmp_path, DataOptions()), source="") == texts.SearchTexts(
        "", dict(zip(DOCUMENTS, DOCUMENTS, strict=True))
    )


def test_a_large_corpus_is_sampled_but_keeps_what_is_judged(beir, monkeypatch):
    monkeypatch.setattr(texts, "MOST_DOCUMENTS", 5)
    monkeypatch.setattr(texts, "MOST_TEST_DOCUMENTS", 100)
    data = texts.read_texts(beir, DataOptions())
    judged = {name for grades in data.judgments.values() for name in grades}
    assert judged < set(data.documents) and len(data.documents) == len(judged) + 5
    with pytest.raises(InputError, match="more than 100 documents"):
        texts.read_texts(beir, DataOptions(), is_test=True)


@pytest.mark.parametrize("seed", range(5))
def test_excerpts_are_short_and_cut_no_word(seed):
    rng = np.random.default_rng(seed)
    spaced = [text for text, _ in tiny.rows(20, seed, longest=10 ** (seed % 3 + 1))]
    made = texts.excerpts(spaced, [], 3000, rng)
    assert all(each and set(each.split()) <= set(tiny.WORDS) for each in made)
    made += texts.excerpts(["字" * 1000, "x"], [], 3000, rng)
    assert all(made) and max(map(len, made)) <= 2 * texts.LONGEST_QUERY
