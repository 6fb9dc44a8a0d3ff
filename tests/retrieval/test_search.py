"""Search and its metrics, against trec_eval and against sorting everything."""

import tracemalloc
from zlib import crc32

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bertsmith.errors import InputError
from bertsmith.retrieval import evaluation
from bertsmith.retrieval import search as module
from bertsmith.retrieval.collection import Collection, Corpus, ScoredPairs, Triplets
from bertsmith.retrieval.evaluation import evaluate_embedder
from bertsmith.retrieval.metrics import query_metrics
from bertsmith.retrieval.search import search

SEEDS = st.integers(0, 2**32 - 1)
IDS = [*map(str, range(150)), "é", "Z", "a", "銀", "😀", "\uff5e"]


def trec_eval(run, judgments):
    measures = {"ndcg_cut.10", "recip_rank", "recall.100", "map"}
    by_query = pytrec_eval.RelevanceEvaluator(judgments, measures).evaluate(run)
    values = {name: np.array([by_query[query][name] for query in judgments]) for name in next(iter(by_query.values()))}
    mrr = values["recip_rank"] * (values["recip_rank"] >= 0.1)
    return {"ndcg@10": values["ndcg_cut_10"], "mrr@10": mrr, "recall@100": values["recall_100"], "map": values["map"]}


def some(rng, values, most):
    return {str(name): values() for name in rng.choice(IDS, rng.integers(1, most), replace=False)}


def coarse(texts, query):
    """Small whole numbers, so that products are exact and many are equal. Queries are embedded differently."""
    return np.array([[crc32(f"{text}{query}{n}".encode()) % 5 - 2 for n in range(3)] for text in texts], float)


def corpus_of(ids):
    return Corpus(len(ids), lambda: ((name, f"text {name}") for name in ids))


def all_scores(queries, ids):
    scores = coarse(list(queries.values()), True) @ coarse([f"text {name}" for name in ids], False).T
    return {
        query: {name: score for name, score in zip(ids, row, strict=True) if name != query}
        for query, row in zip(queries, scores.tolist(), strict=True)
    }


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SEEDS, st.sampled_from([1, 3, 1000]), st.sampled_from([3, 40]))
def test_metrics_equal_trec_eval_with_grades_and_ties(seed, levels, judged):
    rng = np.random.default_rng(seed)
    run = {query: some(rng, lambda: float(rng.integers(levels)), len(IDS)) for query in "abcd"}
    judgments = {query: some(rng, lambda: int(rng.integers(-1, 4)), judged) | {"other": 0} for query in "cadb"}
    found, expected = query_metrics(run, judgments), trec_eval(run, judgments)
    assert found.keys() == expected.keys()
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=1e-12)


def test_a_query_that_the_run_lacks_scores_zero():
    assert query_metrics({"a": {"x": 1.0}}, {"b": {"x": 1}, "a": {"x": 1}})["map"].tolist() == [0, 1]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(SEEDS, st.sampled_from([2, 7, 50, 500]), st.sampled_from([1, 2, 10, 200]))
def test_search_equals_sorting_every_document_but_the_query_itself(seed, chunk, k):
    rng = np.random.default_rng(seed)
    ids, queries = rng.permutation(IDS).tolist(), some(rng, lambda: str(rng.integers(99)), 9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "CHUNK", chunk)
        run = search(coarse, queries, corpus_of(ids), k, cosine=False)
    for query, scores in all_scores(queries, ids).items():
        assert list(run[query].items()) == sorted(scores.items(), key=lambda each: each[::-1], reverse=True)[:k]


def test_an_embedder_scores_as_trec_eval_scores_its_whole_ranking():
    rng = np.random.default_rng(0)
    queries = {name: f"query {name}" for name in IDS[:20]}
    judgments = {query: some(rng, lambda: int(rng.integers(1, 3)), 30) for query in queries}
    found = evaluate_embedder(coarse, Collection("", queries, judgments, corpus_of(IDS), 0), cosine=False)
    expected = trec_eval(all_scores(queries, IDS), judgments)
    assert (found.examples, list(found.metrics)) == (20, ["ndcg@10", "mrr@10", "recall@100"])
    for name, mean in found.metrics.items():
        np.testing.assert_allclose(found.by_example[name], expected[name])
        assert mean == pytest.approx(expected[name].mean())


def test_cosine_ignores_length_and_a_vector_of_zeros_scores_zero():
    table = {"q": [2, 0], "near": [1, 0], "long": [30, 40], "zero": [0, 0]}
    corpus = Corpus.of_texts(["near", "long", "zero"])
    run = search(lambda texts, _: np.array([table[text] for text in texts]), {"q": "q"}, corpus, 5)
    assert list(run["q"].items()) == [("near", 1), ("long", pytest.approx(0.6)), ("zero", 0)]


def test_vectors_that_are_not_finite_are_refused():
    with pytest.raises(InputError, match="not finite"):
        search(lambda texts, _: np.full((len(texts), 2), np.nan), {"q": "q"}, corpus_of(IDS), 5)


def test_memory_does_not_grow_with_the_corpus():
    def peak(size):
        corpus, rng = Corpus(size, lambda: ((str(n), "text") for n in range(size))), np.random.default_rng(0)
        tracemalloc.start()
        search(lambda texts, _: rng.random((len(texts), 8)), {"q": "q"}, corpus, 10)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(12 * module.CHUNK) < 1.2 * peak(3 * module.CHUNK)


@pytest.mark.parametrize("has_queries", [False, True])
def test_scored_pairs_get_the_correlations_of_scipy(has_queries, monkeypatch):
    monkeypatch.setattr(evaluation, "CHUNK", 16)
    pairs, scores = [(f"a{n % 9}", f"b{n}") for n in range(50)], np.random.default_rng(0).integers(6, size=50) / 5
    found = evaluate_embedder(coarse, ScoredPairs("", pairs, scores, has_queries, 0), cosine=False)
    products = (coarse([a for a, _ in pairs], has_queries) * coarse([b for _, b in pairs], False)).sum(1)
    expected = {"spearman": stats.spearmanr(products, scores)[0], "pearson": stats.pearsonr(products, scores)[0]}
    assert found.metrics == pytest.approx(expected)


def test_a_triplet_is_right_only_if_its_positive_is_nearer():
    rows = [("1", "3", "2"), ("1", "2", "3"), ("1", "2", "2.0"), ("-1", "2", "3")]
    data = Triplets("", {}, {}, Corpus.of_texts([]), 0, rows)
    found = evaluate_embedder(lambda texts, _: np.array(texts, float)[:, None], data, cosine=False)
    assert (found.metrics, found.by_example["accuracy"].tolist()) == ({"accuracy": 0.5}, [1, 0, 0, 1])
