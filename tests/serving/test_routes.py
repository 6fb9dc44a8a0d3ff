"""Each route's answers, beside transformers and `load().predict`, and through other people's clients."""

import json
from collections import Counter
from dataclasses import asdict

import hypothesis
import numpy as np
import onnxruntime
import pytest
import schemathesis
import torch
import yaml
from huggingface_hub import InferenceClient, constants
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

import bertsmith
from bertsmith.serving import predictions as service
from tests import tiny
from tests.serving.servers import serve

TEXTS = [text for text, _ in tiny.rows(30, seed=3, longest=20)]
BATCH = [[text] for text in TEXTS]
LONG = "cat dog " * 100


def ranked(labels, scores):
    best_first = sorted(zip(scores.tolist(), labels, strict=True), reverse=True)
    return [{"score": pytest.approx(score, abs=1e-4), "label": label} for score, label in best_first]


def entities(prediction):
    return [asdict(each) | {"score": pytest.approx(each.score, abs=1e-5)} for each in prediction.entities]


@pytest.mark.parametrize(
    ("task", "function", "backend"),
    [
        ("classification", lambda logits: logits.softmax(1), "onnx"),
        ("classification", lambda logits: logits.softmax(1), "torch"),
        ("multilabel", torch.sigmoid, "onnx"),
        ("low threshold", lambda logits: torch.sigmoid(logits - np.log(4)), "onnx"),
        ("regression", lambda logits: logits, "onnx"),
    ],
)
def test_texts_pairs_and_batches_get_transformers_scores_best_first(models, task, function, backend):
    stock, labels = models(task).with_name("stock"), ["value"] if task == "regression" else tiny.LABELS
    logits = torch.tensor(tiny.oracle_logits(stock, [(text,) for text in TEXTS]))
    expected = [ranked(labels, row) for row in function(logits)]
    of_pair = ranked(labels, function(torch.tensor(tiny.oracle_logits(stock, [tuple(TEXTS[:2])])))[0])
    with serve(models(task), backend=backend) as client:
        assert client.predict(TEXTS[0]).body == client.predict(TEXTS[:1]).body == expected[0]
        assert client.send("/", json.dumps({"inputs": TEXTS[0], "unknown": 1})).body == expected[0]
        assert client.predict(BATCH).body == expected
        assert client.predict(BATCH[:1]).body == expected[:1]
        assert client.predict(TEXTS[:2]).body == of_pair
        assert client.predict([TEXTS[:2], BATCH[5]]).body == [of_pair, expected[5]]
        assert client.predict(BATCH, raw_scores=True).body == [ranked(labels, row) for row in logits]


def test_any_label_survives(models):
    with serve(models("many labels")) as client:
        labels = [each["label"] for each in client.predict("cat").body]
        assert sorted(labels) == sorted(bertsmith.load(models("many labels")).labels)
        assert client.metrics()[f"labels_total {labels[0]}"] == 1


def test_a_tagger_answers_as_predict_does_however_long_the_text(models):
    texts = [*TEXTS, "  😀 cat\n\nplum ", " ", LONG]
    expected = [{"entities": entities(each)} for each in bertsmith.load(models("tagging")).predict(texts)]
    assert expected[-1]["entities"][-1]["end"] > 0.9 * len(LONG)
    with serve(models("tagging"), max_client_batch_size=40) as client:
        assert client.predict([[text] for text in texts], truncate=False).body == expected
        assert [client.predict(text).body for text in texts] == expected
        assert client.predict(TEXTS[:2]).error == client.predict("cat", raw_scores=True).error == (422, "Validation")


@pytest.mark.parametrize("columns", [1, 2])
def test_a_model_takes_as_many_texts_as_it_was_trained_on(encoder, tmp_path, columns):
    rows = [(*[text] * columns, label) for text, label in tiny.rows(30)]
    table = tiny.write_table(tmp_path / "a.csv", rows, [*["sentence1", "sentence2"][:columns], "label"])
    bertsmith.finetune(table, out=tmp_path / "model", model=encoder, steps=0)
    with serve(tmp_path / "model") as client:
        assert client.predict(TEXTS[:columns]).status == 200
        refused = client.predict(TEXTS[: 3 - columns])
        assert refused.error == (422, "Validation") and '[["one text"], ["another"]]' in refused.body["error"]


def test_a_long_text_is_cut_as_in_predict_unless_the_request_forbids_it(models):
    (expected,) = bertsmith.load(models("classification"), max_length=10).predict([LONG])
    with serve(models("classification"), max_length=10) as client:
        for fields in ({}, {"truncate": None}, {"truncate": True, "truncation_direction": "Right"}):
            assert client.predict(LONG, **fields).body[0]["score"] == pytest.approx(expected.score)
        for fields in ({"truncate": False}, {"truncation_direction": "Left"}):
            assert client.predict("cat " * 8, **fields).status == 200
            assert client.predict([["cat"], ["cat " * 9]], **fields).error == (422, "Validation")


def test_a_model_of_long_documents_reads_them_whole_up_to_the_limit(encoder, tmp_path):
    table = tiny.write_table(tmp_path / "a.csv", [(f"{text} " * 50, label) for text, label in tiny.rows(30)])
    bertsmith.finetune(table, out=tmp_path / "tuned", model=encoder, steps=0)
    bertsmith.export(tmp_path / "tuned", out=tmp_path / "model")
    texts = [LONG * 20 + "red plum " * 200, LONG * 20, "cat"]
    expected = [pytest.approx(each.score, abs=1e-6) for each in bertsmith.load(tmp_path / "model").predict(texts)]
    with serve(tmp_path / "model") as client:
        scores = [row[0]["score"] for row in client.predict([[text] for text in texts], truncate=False).body]
        assert scores == expected and scores[0] != expected[1]
        assert client.predict("cat " * client.send("/info").body["max_input_length"]).error == (422, "Tokenizer")
        refused = client.predict([["cat " * 49_998], ["cat " * 49_999]])
        assert refused.error == (422, "Validation") and "100,001 tokens" in refused.body["error"]


def test_a_request_may_have_a_full_batch_of_tokens_and_a_tagger_no_more(models, monkeypatch):
    monkeypatch.setattr(service, "MAX_TOKENS", 100)
    with serve(models("classification"), max_client_batch_size=3) as client:
        assert client.send("/info").body["max_request_tokens"] == 3 * 66
        assert client.predict([[LONG]] * 3).status == 200
    with serve(models("tagging"), max_client_batch_size=1) as client:
        assert client.send("/info").body["max_input_length"] == 100
        assert client.predict("cat " * 70).status == 200 and client.predict(LONG).error == (422, "Validation")


@pytest.mark.parametrize(
    ("body", "status", "error_type", "message"),
    [
        ('{"inputs": ""}', 400, "Empty", "cannot be empty"),
        ('{"inputs": []}', 400, "Empty", "cannot be empty"),
        ('{"inputs": [["cat"], ["", ""]]}', 400, "Empty", "cannot be empty"),
        ('{"inputs": "cat"', 400, "Validation", "Invalid JSON"),
        ('{"inputs": "\\ud800"}', 400, "Validation", "Invalid JSON"),
        (b'{"inputs": "\xff"}', 400, "Validation", "Invalid JSON"),
        pytest.param('{"inputs": ' + "[" * 100_000, 400, "Validation", "Invalid JSON", id="deep"),
        ('{"text": "cat"}', 422, "Validation", "a batch"),
        ('["cat"]', 422, "Validation", "a batch"),
        ('{"inputs": ["a", "b", "c"]}', 422, "Validation", "a batch"),
        ('{"inputs": [["a"], "b"]}', 422, "Validation", "a batch"),
        ('{"inputs": 1}', 422, "Validation", "a batch"),
        ('{"inputs": "cat", "raw_scores": "no"}', 422, "Validation", "raw_scores"),
        ('{"inputs": "cat", "parameters": {"topk": 1}}', 422, "Validation", "parameters.topk"),
        pytest.param(json.dumps({"inputs": [["a"]] * 33}), 422, "Validation", "33 > maximum", id="33 inputs"),
    ],
)
def test_a_wrong_request_gets_teis_error(client, body, status, error_type, message):
    response = client.send("/predict", body)
    assert response.error == (status, error_type) and message in response.body["error"]
    assert list(response.body) == ["error", "error_type"]


def test_info_has_what_teis_schema_requires_and_no_path(client, models):
    assert client.send("/info").body.items() >= {
        "model_id": "model", "model_dtype": "float32", "max_concurrent_requests": 512, "max_input_length": 66,
        "max_batch_tokens": 1024, "max_client_batch_size": 32, "auto_truncate": True, "version": bertsmith.__version__,
        "task": "classification", "payload_limit": 2_000_000,
    }.items()  # fmt: skip
    labels = client.send("/info").body["model_type"]["classifier"]
    assert labels["id2label"] == {"0": "animal", "1": "colour", "2": "fruit"} and labels["label2id"]["fruit"] == 2
    assert client.send("/nothing", "{}").status == 404 and client.send("/predict").error == (405, "Validation")


@pytest.mark.parametrize("path", ["/embed", "/rerank", "/v1/embeddings"])
def test_the_routes_of_other_models_get_teis_error(client, path):
    assert client.send(path, '{"inputs": "cat"}').error == (424, "Backend")


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_http2_as_javas_client_does_is_answered(client, chunked):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAMAAABkAAQBAAAA"}
    body = json.dumps({"inputs": (text := "cat\r\nUpgrade: h2c\r\n")}).encode()
    assert client.send("/predict", iter([body]) if chunked else body, **offer).body == client.predict(text).body


def test_inference_client_classifies_and_tags(models, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("BERTSMITH_API_KEY", "secret")
    (expected,) = bertsmith.load(models("classification")).predict(TEXTS[:1])
    with serve(models("classification")) as client:
        for url in (client.url, f"{client.url}/predict"):
            scores = InferenceClient(url, token="secret").text_classification(TEXTS[0])
            assert (len(scores), scores[0].label, scores[0].score) == (3, expected.label, pytest.approx(expected.score))
        theirs = InferenceClient(client.url, token="secret")
        logits = tiny.oracle_logits(models("classification").with_name("stock"), [TEXTS[:1]])
        (top,) = theirs.text_classification(TEXTS[0], top_k=1, function_to_apply="none")
        assert top.score == pytest.approx(logits.max(), abs=1e-4)
        theirs = InferenceClient(client.url, token="secret", provider="hf-inference")
        assert theirs.health_check() and theirs.get_endpoint_info()["model_id"] == "model"

    text = " ".join(TEXTS)
    found = bertsmith.load(models("tagging")).predict([text])[0].entities
    with serve(models("tagging")) as client:
        for ignored in (None, ["animal"]):
            groups = InferenceClient(client.url, token="secret").token_classification(text, ignore_labels=ignored)
            kept = [(each.label, each.text, each.start, each.end) for each in found if [each.label] != ignored]
            assert [(each.entity_group, each.word, each.start, each.end) for each in groups] == kept != []


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression", "tagging"])
def test_metrics_count_requests_and_the_labels_that_predict_gives(models, task):
    predictions = [asdict(each) for each in bertsmith.load(models(task)).predict(TEXTS)]
    answers = [answer for each in predictions for answer in each.get("entities", [each])]
    expected = Counter(label for each in answers for label in each.get("labels", [each.get("label")]) if label)
    with serve(models(task)) as client:
        before = client.metrics()
        assert [client.predict(each).status for each in (BATCH[1:], TEXTS[0], "")] == [200, 200, 400]
        after = client.metrics()
    labels = {key.partition(" ")[2]: count for key, count in after.items() if key.startswith("labels_total")}
    assert Counter(labels) == expected and all(before[f"labels_total {label}"] == 0 for label in labels)
    assert bool(labels) == (task != "regression") and "O" not in labels
    assert (after["requests_total 200"], after["requests_total 400"], after["rows_total"]) == (2, 1, 30)
    assert (after["request_duration_seconds_count"], after["batch_rows_sum"], after["deferred_share"]) == (2, 30, 1)


def test_the_deferred_share_is_that_of_the_answers_that_are_the_encoders(tuned, exported, table, tmp_path):
    recipe = {"student": {"steps": 30, "edited_tokens": 5000, "deferred": 0.4}, "int8": False}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    bertsmith.compress(tuned, table, out=tmp_path / "cascade", recipe=tmp_path / "recipe.yaml")
    outputs = onnxruntime.InferenceSession(tmp_path / "cascade/model.onnx").get_outputs()
    assert [each.name for each in outputs] == ["logits"]
    with serve(exported) as encoder, serve(tmp_path / "cascade") as cascade:
        answers = [each.predict(BATCH, raw_scores=True).body for each in (encoder, cascade)]
        alone = [cascade.predict(text, raw_scores=True).body[0]["score"] for text in TEXTS]
        metrics = cascade.metrics()
    assert alone == pytest.approx([row[0]["score"] for row in answers[1]], abs=1e-4)
    logits = np.array([[[each["score"] for each in row] for row in rows] for rows in answers])
    deferred = np.isclose(*logits, atol=1e-4).all(1).sum()
    assert 0 < deferred < 30
    assert (metrics["deferred_rows_total"], metrics["cascade_rows_total"]) == (2 * deferred, 60)
    assert metrics["deferred_share"] == pytest.approx(deferred / 30)


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_schemathesis_finds_no_500_and_nothing_that_the_document_lacks(models, task):
    statuses = set()
    conformance = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
    with serve(models(task)) as client:
        schema = schemathesis.openapi.from_url(f"{client.url}/openapi.json")
        schema.validate()
        assert client.send("/api-doc/openapi.json").body == schema.raw_schema
        for path in ("/info", "/health", "/metrics"):
            schema[path]["GET"].Case().call_and_validate(checks=[not_a_server_error, *conformance])
        for mode in schemathesis.GenerationMode:

            @hypothesis.settings(
                max_examples=40,
                derandomize=True,
                deadline=None,
                database=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(schema["/predict"]["POST"].as_strategy(generation_mode=mode))
            def send(case):
                statuses.add(case.call_and_validate(checks=[not_a_server_error, *conformance]).status_code)

            send()
    assert {200, 422} <= statuses <= {200, 400, 415, 422}


def test_a_model_with_a_threshold_says_where_it_abstains(models):
    expected = bertsmith.load(models("abstaining")).predict(TEXTS)
    assert {each.abstain for each in expected} == {True, False}
    with serve(models("abstaining")) as client:
        answers = client.predict(BATCH).body
        assert [{each["abstain"] for each in row} for row in answers] == [{each.abstain} for each in expected]
        assert [row[0]["label"] for row in answers] == [each.label for each in expected]
        assert "abstain" in client.send("/openapi.json").body["components"]["schemas"]["AbstainingScore"]["required"]
