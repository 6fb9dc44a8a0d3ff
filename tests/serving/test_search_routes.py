"""/embed, /v1/embeddings and /rerank, beside `load` and through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import schemathesis
from scipy.special import expit

import bertsmith
from tests import tiny
from tests.serving.servers import serve

TEXTS = [text for text, _ in tiny.rows(6, seed=3, longest=20)]


@pytest.fixture(scope="module")
def embedder(models):
    with serve(models("embedding")) as client:
        yield client


@pytest.fixture(scope="module")
def vectors(models):
    return bertsmith.load(models("embedding")).embed(TEXTS)


def post(client, path, **body):
    return client.send(path, json.dumps(body))


def unit(vectors):
    return pytest.approx(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), abs=1e-5)


def test_requests_that_share_a_batch_keep_their_own_settings(embedder, vectors):
    cases = [
        ({"inputs": TEXTS}, unit(vectors)),
        ({"inputs": TEXTS[2], "normalize": False}, pytest.approx(vectors[2:3], abs=1e-5)),
        ({"inputs": TEXTS[:2], "dimensions": 5}, unit(vectors[:2, :5])),
    ] * 6
    before = embedder.metrics()["rows_total"]
    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(lambda case: post(embedder, "/embed", **case[0]).body, cases))
    assert all(np.array(answer) == expected for answer, (_, expected) in zip(answers, cases, strict=True))
    assert embedder.metrics()["rows_total"] - before == 6 * 9


def test_a_prompt_is_chosen_by_name(models, tmp_path):
    bertsmith.export(models("embedding"), out=tmp_path)
    stored = json.loads((tmp_path / "bertsmith.json").read_text())
    stored["embedding"]["prompts"] = {"query": "my old "}
    (tmp_path / "bertsmith.json").write_text(json.dumps(stored))
    with serve(tmp_path) as client:
        found = post(client, "/embed", inputs="cat", prompt_name="query").body
        assert np.array(found) == unit(bertsmith.load(tmp_path).embed("my old cat"))


@pytest.mark.parametrize(
    "given", [{}, {"encoding_format": "float"}, {"dimensions": 7}]
)  # it asks for base64 by default
def test_openais_client(embedder, vectors, given):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="unused", http_client=direct) as client:
        answer = client.embeddings.create(model="any", input=TEXTS, **given)
        with pytest.raises(openai.UnprocessableEntityError, match="Token ids"):
            client.embeddings.create(model="any", input=[[1, 2]])
    assert np.array([each.embedding for each in answer.data]) == unit(vectors[:, : given.get("dimensions")])
    assert [each.index for each in answer.data] == list(range(6))
    assert answer.usage.total_tokens == sum(len(text.split()) + 2 for text in TEXTS)


@pytest.mark.parametrize(
    ("path", "body", "error"),
    [
        ("/embed", {"inputs": []}, (400, "Empty")),
        ("/embed", {"inputs": ["cat", ""]}, (400, "Empty")),
        ("/embed", {"inputs": ["cat"] * 33}, (422, "Validation")),
        ("/embed", {"inputs": "cat", "dimensions": 33}, (422, "Validation")),
        ("/embed", {"inputs": "cat", "prompt_name": "title"}, (422, "Validation")),
        ("/embed", {"inputs": "cat " * 99, "truncate": False}, (422, "Validation")),
        ("/predict", {"inputs": "cat"}, (424, "Backend")),
        ("/rerank", {"query": "cat", "texts": ["dog"]}, (424, "Backend")),
    ],
)
def test_refusals(embedder, path, body, error):
    assert post(embedder, path, **body).error == error


def test_info_and_the_document_describe_an_embedder(embedder):
    assert embedder.send("/info").body["model_type"] == {
        "embedding": {"pooling": "mean", "dimensions": 32, "prompt_names": ["query"]}
    }
    schema = schemathesis.openapi.from_url(f"{embedder.url}/openapi.json")
    schema.validate()
    assert "/predict" not in schema.raw_schema["paths"]
    schema["/info"]["GET"].Case().call_and_validate()
    for path, body in (
        ("/embed", {"inputs": "cat"}),
        ("/v1/embeddings", {"input": "cat", "encoding_format": "base64"}),
    ):
        schema[path]["POST"].Case(body=body).call_and_validate()


def test_rerank_gives_sigmoids_or_logits_best_first(models):
    model = models("regression")
    logits = [each.value for each in bertsmith.load(model).predict([("my cat", text) for text in TEXTS])]
    order = np.argsort(logits)[::-1].tolist()
    with serve(model) as client:
        assert list(client.send("/info").body["model_type"]) == ["reranker"]
        assert post(client, "/rerank", query="my cat", texts=TEXTS).body == [
            {"index": at, "score": pytest.approx(expit(logits[at]), abs=1e-5)} for at in order
        ]
        assert post(client, "/rerank", query="my cat", texts=TEXTS, raw_scores=True, return_text=True).body == [
            {"index": at, "score": pytest.approx(logits[at], abs=1e-5), "text": TEXTS[at]} for at in order
        ]
        for body in ({"query": "", "texts": TEXTS}, {"query": "cat", "texts": []}):
            assert post(client, "/rerank", **body).error == (400, "Empty")
        assert post(client, "/rerank", query="cat", texts=["dog " * 99], truncate=False).status == 422
