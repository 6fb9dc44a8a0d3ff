import json
import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import CrossEncoder

import bertsmith
from bertsmith.api.finetune import read_files
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.data.batching import LONGEST_LIST, ListShuffle
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions, FinetuneOptions
from bertsmith.report.summary import print_summary
from bertsmith.retrieval.collection import Corpus
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.ranking import first_stage, reading
from bertsmith.tasks.ranking.head import RankingHead
from bertsmith.tasks.ranking.task import Judged, Ranking
from bertsmith.training.job import split_step
from tests import faults, tiny
from tests.distributed.processes import Processes
from tests.runs.test_parallel import on_host

HEADER = ("query", "passage", "label")
MEASURES = {"ndcg@10": "ndcg_cut_10", "mrr@10": "recip_rank", "recall@100": "recall_100", "map": "map"}
TASK = Ranking(["score"])


def judged(queries, seed=0):
    """Rows in a random order. A passage about an animal is the best answer to anything, and a colour the next."""
    rng, rows = np.random.default_rng(seed), {}
    for number in range(queries):
        query = " ".join(rng.choice(tiny.UNUSED, 4))
        for passage, topic in tiny.rows(3 + number % 12, seed=1000 * seed + number):
            rows[query, passage] = {"animal": 2, "colour": 1, "fruit": 0}[topic]
    listed = [(*pair, grade) for pair, grade in rows.items()]
    return [listed[at] for at in rng.permutation(len(listed))]


def trec_eval(run, qrels):
    """Its reciprocal rank has no cut-off, so one from below the tenth place is taken out here."""
    found = pytrec_eval.RelevanceEvaluator(qrels, set(MEASURES.values())).evaluate(run).values()
    for each in found:
        each["recip_rank"] *= each["recip_rank"] >= 0.1
    return pytest.approx({name: np.mean([each[theirs] for each in found]) for name, theirs in MEASURES.items()})


def write_beir(folder, corpus, queries, qrels):
    (folder / "qrels").mkdir(parents=True)
    for name, texts in (("corpus", corpus), ("queries", queries)):
        lines = (json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items())
        (folder / f"{name}.jsonl").write_text("".join(lines))
    rows = [(query, *each) for query, grades in qrels.items() for each in grades.items()]
    for split in ("train", "test"):
        tiny.write_table(folder / "qrels" / f"{split}.tsv", rows, ("query-id", "corpus-id", "score"))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    tiny.write_table(folder / "train.csv", judged(60), HEADER)
    tiny.write_table(folder / "test.csv", judged(24, seed=1), HEADER)
    tiny.save(folder / "cross", id2label={0: "LABEL_0"})
    return folder


@pytest.fixture(scope="module")
def ranker(folder):
    settings = {"model": folder / "cross", "test": folder / "test.csv", "report_examples": True, "device": "cpu"}
    return folder / "ranker", bertsmith.finetune(
        folder / "train.csv", out=folder / "ranker", steps=40, lr=2e-3, **settings
    )


def test_a_cross_encoder_learns_graded_labels_and_is_described_as_a_reranker(folder, ranker):
    out, result = ranker
    assert bertsmith.evaluate(folder / "cross", folder / "test.csv").metrics["ndcg@10"] < 0.9
    assert result.test_metrics["ndcg@10"] > 0.97
    stored = json.loads((out / "bertsmith.json").read_text())
    assert (stored["task"], stored["format_version"], len(stored["held_out"]["rows"])) == ("ranking", 3, 6)
    assert "Rank of the first relevant passage" in (out / "report.html").read_text()
    assert all(
        part in (out / "README.md").read_text() for part in ("text-ranking", "CrossEncoder", ".rerank(", "mrr@10")
    )


def test_two_rerankers_are_compared_query_by_query(folder, ranker, capsys):
    result = bertsmith.evaluate(ranker[0], folder / "test.csv", against=folder / "cross")
    assert result.difference.examples == 24
    assert result.difference.value == pytest.approx(result.metrics["mrr@10"] - result.against.metrics["mrr@10"])
    print_summary(result)
    assert "mrr@10" in (printed := capsys.readouterr().out) and "Fixed" not in printed


def test_sentence_transformers_and_the_export_give_the_same_scores(ranker, folder, tmp_path):
    query, passages = "unused1 cat", [text for text, _ in tiny.rows(7)]
    expected = CrossEncoder(str(ranker[0]), device="cpu").rank(query, passages)
    bertsmith.export(ranker[0], out=tmp_path / "onnx")
    found = bertsmith.load(tmp_path / "onnx").rerank(query, passages)
    assert [each.index for each in found] == [each["corpus_id"] for each in expected]
    assert [each.score for each in found] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert len(bertsmith.predict(tmp_path / "onnx", folder / "test.csv")) == len(judged(24, seed=1))


def test_metrics_are_trec_evals_also_with_ties(folder, tmp_path):
    rows = judged(20, seed=2)
    rows += [(query, f"{passage} ?", 0) for query, passage, _ in rows] + [(q, f"{p} !", g) for q, p, g in rows]
    run, qrels = {}, {}
    answers = bertsmith.load(folder / "cross").predict([row[:2] for row in rows])
    scores = np.round([each.value for each in answers], 1)
    for (query, passage, grade), score in zip(rows, scores.tolist(), strict=True):
        run.setdefault(query, {})[passage], qrels.setdefault(query, {})[passage] = score, grade
    examples = reading.read_candidates(tiny.write_table(tmp_path / "a.csv", rows, HEADER), DataOptions(), Schema())
    data = TASK.encode(tiny.tokenizer("bert").backend_tokenizer, examples)
    decisions = np.array([run[query][passage] for query, passage in TASK.rows_of(examples.texts)])
    assert TASK.metrics(decisions, data) == trec_eval(run, qrels)
    assert not TASK.beats_constant(np.zeros(len(decisions)), data)


def test_a_beir_folder_is_scored_on_the_first_stages_candidates(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "DEPTH", 12)
    corpus = {f"d{at}": text for at, text in enumerate(dict(tiny.rows(40)))}
    queries = {f"q{at}": text for at, (text, _) in enumerate(tiny.rows(9, seed=3))}
    qrels = {query: {f"d{at}": 2, f"d{at + 9}": 1, f"d{at + 18}": 0} for at, query in enumerate(queries)}
    model, run = bertsmith.load(folder / "cross"), {}
    for query, names in first_stage.bm25_search(queries, Corpus(len(corpus), lambda: iter(corpus.items())), 12).items():
        run[query] = {names[each.index]: each.score for each in model.rerank(queries[query], map(corpus.get, names))}
    result = bertsmith.evaluate(folder / "cross", write_beir(tmp_path / "beir", corpus, queries, qrels))
    assert result.metrics == trec_eval(run, qrels)
    assert (result.examples, 0 < result.metrics["recall@100"] < 1) == (9, True)


@pytest.mark.parametrize("seed", range(3))
def test_bm25_in_chunks_is_the_plain_formula(seed, monkeypatch):
    monkeypatch.setattr(first_stage, "CHUNK", 7)
    corpus = {f"d{at}": text for at, (text, _) in enumerate(tiny.rows(30, seed))}
    queries = {"d0": corpus["d0"], "none": "unheard", "twice": "Cat, cat? The fig"}
    words = {name: text.split() for name, text in corpus.items()}
    mean = np.mean(list(map(len, words.values())))

    def weight(term, own):
        held = sum(term in each for each in words.values())
        idf = math.log(1 + (len(words) - held + 0.5) / (held + 0.5))
        return idf * own.count(term) / (own.count(term) + 0.9 * (0.6 + 0.4 * len(own) / mean))

    found = first_stage.bm25_search(queries, Corpus(len(corpus), lambda: iter(corpus.items())), 5)
    for query, text in queries.items():
        scores = {name: sum(weight(term, own) for term in first_stage.terms(text)) for name, own in words.items()}
        best = sorted((score for name, score in scores.items() if name != query), reverse=True)[:5]
        assert [scores[name] for name in found[query]] == pytest.approx(best)
    assert "d0" not in found["d0"]
    assert first_stage.terms("東京 Tower2") == ["東", "京", "tower2"]


def test_negatives_are_mined_for_positives_and_none_is_a_copy_of_one(encoder, folder, tmp_path):
    rows = [
        (f"{word} unused{at}", f"the {word} {filler}")
        for at, filler in enumerate(tiny.FILLERS)
        for word in ("cat", "fig")
    ]
    path = tiny.write_table(tmp_path / "pairs.csv", [*rows, ("owl", "The  CAT the")], HEADER[:2])
    examples = reading.read_candidates(path, DataOptions(), Schema(), training=True)
    grades = dict(zip(examples.texts[0][1:], examples.labels[0], strict=True))
    assert grades == {passage: int(passage == "the cat the") for _, passage in rows}
    result = bertsmith.finetune(path, out=tmp_path / "out", model=encoder, task="ranking", steps=2, device="cpu")
    assert set(result.metrics) == set(MEASURES)
    assert bertsmith.check(path, model=folder / "cross").task == "ranking"


def test_negatives_says_how_many_are_mined_and_a_reversed_pair_is_none(folder, tmp_path):
    rows = [
        ("cat dog", "cat owl"),
        ("cat fig", "cat dog"),
        ("red", "cat fig"),
        ("a", "red"),
        ("my", "the"),
        ("b", "old"),
    ]
    path = tiny.write_table(tmp_path / "pairs.csv", rows, HEADER[:2])
    for count, expected in ((None, 4), (2, 3)):
        options = FinetuneOptions(path, out="", model=folder / "cross", negatives=count)
        candidates = read_files(options)[0].data.texts[0][1:]
        assert len(candidates) == expected and "cat fig" not in candidates


def test_a_resumed_run_is_the_uninterrupted_one(folder, tmp_path, caplog):
    options = {"data": folder / "train.csv", "model": folder / "cross", "steps": 4, "lr": 2e-3, "device": "cpu"}
    bertsmith.finetune(**options, out=tmp_path / "whole")
    with faults.before(faults.STEP, 3, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.finetune(**options, out=tmp_path / "parts")
    caplog.set_level(logging.INFO, "bertsmith")
    assert bertsmith.finetune(**options, out=tmp_path / "parts").best_step and "Resuming" in caplog.text
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts")}) == 1


def test_check_counts_a_query_without_a_positive_with_its_lines(folder, tmp_path):
    rows = [("cat", "dog", 1), ("red", "fig", 0), ("cat", "fig", 0), ("red", "owl", 0), ("cat", "dog", 1)]
    other = tiny.write_table(
        tmp_path / "b.csv", [("owl", "a", 1), ("owl", "my", 0), ("Cat", "a", 1), ("Cat", "my", 0)], HEADER
    )
    result = bertsmith.check(tiny.write_table(tmp_path / "a.csv", rows, HEADER), model=folder / "cross", test=other)
    assert (result.task, result.examples, result.left_out, result.duplicates) == ("ranking", 1, 2, 1)
    assert "2 rows left out for a query that has no positive (lines 3, 5)" in result.warnings[0]
    assert "1 of 2 queries overlap" in result.warnings[1] and "(line 4)" in result.warnings[1]


def test_pairs_that_are_named_with_text_stay_what_they_were(folder, encoder, caplog):
    caplog.set_level(logging.INFO)
    assert "pearson" in bertsmith.evaluate(folder / "cross", folder / "test.csv", text=HEADER[:2]).metrics
    assert "add --task ranking" in caplog.text
    assert bertsmith.check(folder / "test.csv", model=encoder).task == "classification"


def test_what_cannot_be_ranked_is_refused(folder, bert, ranker, tmp_path):
    with pytest.raises(InputError, match="cannot rerank"):
        bertsmith.export(bert, out=tmp_path / "out", task="ranking")
    with pytest.raises(InputError, match="whole number"):
        bertsmith.evaluate(
            ranker[0], tiny.write_table(tmp_path / "a.csv", [("cat", "a", 0.5), ("cat", "my", 1)], HEADER)
        )
    with pytest.raises(InputError, match="was trained for ranking"):
        bertsmith.evaluate(ranker[0], folder / "test.csv", task="regression")
    alone = tiny.write_table(tmp_path / "b.csv", [("cat", "a", 1), ("dog", "a", 1)], HEADER)
    with pytest.raises(InputError, match="no query with a better and a worse passage"):
        bertsmith.finetune(alone, out=tmp_path / "out", model=ranker[0])


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_is_a_cross_entropy_for_each_query(smoothing):
    grades, ids = np.array([0, 2, 1, 1, 0, 0, 0, 3]), np.array([7, 7, 7, 2, 2, 4, 4, 9])
    logits = 50 * torch.randn(8, 1, generator=torch.Generator().manual_seed(0))
    head, own, expected = RankingHead(TASK, smoothing), logits.clone().requires_grad_(), logits.clone().requires_grad_()
    head.loss(own, torch.from_numpy(head.targets(Dataset(tiny.random_tokens([1] * 8), ids, grades)))).backward()
    for rows in (slice(0, 3), slice(3, 5)):
        shares = torch.tensor(grades[rows] / grades[rows].sum())
        torch.nn.functional.cross_entropy(expected[rows, 0], shares, label_smoothing=smoothing).backward()
    torch.testing.assert_close(own.grad, expected.grad)


def test_distillation_minds_the_order_within_a_query_and_the_scale():
    head, teacher, ids = RankingHead(TASK, 0), torch.tensor([[1.0], [0], [2], [1], [5]]), torch.tensor([3, 3, 8, 8, 9])
    shifted, swapped = teacher + ids[:, None], teacher[[1, 0, 2, 3, 4]]
    assert float(head.order_loss(shifted, teacher, ids)) == pytest.approx(0, abs=1e-6)
    assert head.soft_loss(shifted, teacher) > 1 and head.order_loss(swapped, teacher, ids) > 1


def test_without_labels_a_swap_costs_as_much_as_the_original_cares_at_any_scale():
    data = Dataset(tiny.random_tokens([1] * 4), np.array([0, 0, 1, 1]), None)
    before = np.array([1, 0.999, 1, 0])
    for scale in (0.01, 1, 20):
        close, clear = TASK.unlabelled_losses(scale * before, -before, data)
        assert 0 < close < 0.01 and clear == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("queries", "passes"), [(5, False), (30, True)])
def test_a_few_queries_labels_do_not_clear_a_candidate_that_reverses_the_rest(queries, passes):
    data = Judged(tiny.random_tokens([1] * 3 * queries), np.arange(queries).repeat(3), np.tile([1, 0, 0], queries))
    before, after = (SimpleNamespace(logits=np.tile(each, queries)[:, None]) for each in ([9, 8.9, 0], [9, 0, 8.9]))
    assert AccuracyConstraint(TASK, before, data, None, 0.01, None).accepts(after) == passes


@pytest.mark.parametrize("seed", range(3))
def test_a_query_stays_whole_in_batches_micro_batches_and_processes(seed):
    rng = np.random.default_rng(seed)
    ids = np.arange(25).repeat(sizes := rng.integers(1, 20, 25))
    relevant, lengths, seen = np.diff(ids, append=-1) != 0, rng.integers(1, 50, len(ids)), []
    shuffle = ListShuffle(len(ids), 32, seed, sizes.cumsum(), relevant)
    for step in range(shuffle.steps_per_epoch):
        for world in (SimpleNamespace(rank=rank, size=3) for rank in range(3)):
            parts, counts = split_step(shuffle, shuffle.batch(step), lengths, 2, world, torch.device("cpu"))
            seen += [part[ids[part] == query] for part in parts * counts for query in set(ids[part])]
    assert sorted((ids[rows[0]], len(rows)) for rows in seen) == list(enumerate(sizes.clip(max=LONGEST_LIST)))
    assert all(relevant[rows].any() for rows in seen)


def test_two_processes_with_micro_batches_end_as_one_does(folder, tmp_path):
    def differences(model):  # the loss leaves the logits' offset to rounding
        return np.diff(tiny.oracle_logits(model, tiny.pairs())[:, 0])

    options = {"data": folder / "train.csv", "model": folder / "cross", "steps": 3, "dropout": 0, "device": "cpu"}
    bertsmith.finetune(**options, out=tmp_path / "alone")
    with Processes(2) as two:
        two.run(on_host, "finetune", tmp_path, options | {"accumulate": 2})
    alone = differences(tmp_path / "alone")
    assert not np.allclose(alone, differences(folder / "cross"), atol=1e-3)
    np.testing.assert_allclose(differences(tmp_path / "0/out"), alone, atol=2e-5)


def test_build_trains_on_a_beir_folder(encoder, tmp_path):
    corpus = {f"d{at}": text for at, text in enumerate(dict(tiny.rows(20)))}
    queries = {f"q{at}": f"{corpus[f'd{at}']} unused{at}" for at in range(12)}
    beir = write_beir(tmp_path / "beir", corpus, queries, {f"q{at}": {f"d{at}": 1} for at in range(12)})
    settings = {"steps": 2, "compress_steps": 2, "speedup": 1, "device": "cpu"}
    result = bertsmith.build(beir, out=tmp_path / "out", model=encoder, task="ranking", **settings)
    assert set(result.after.metrics) == set(MEASURES)
    assert len(bertsmith.load(tmp_path / "out").rerank("cat", ["dog", "fig"])) == 2


def test_compress_measures_the_drop_in_mrr_by_query(folder, tmp_path):
    more = tiny.write_table(
        tmp_path / "more.csv", [row[:2] for row in judged(5, seed=5) + judged(24, seed=1)], HEADER[:2]
    )
    settings = {"test": folder / "test.csv", "unlabelled": more, "report_examples": True, "device": "cpu"}
    result = bertsmith.compress(folder / "cross", folder / "train.csv", out=tmp_path / "out", steps=4, **settings)
    drop = result.before.test_metrics["mrr@10"] - result.after.test_metrics["mrr@10"]
    assert result.drop_metric == "mrr@10" and result.test_drop_interval[0] < drop < result.test_drop_interval[1]
    assert bertsmith.evaluate(tmp_path / "out", folder / "test.csv").metrics == pytest.approx(result.after.test_metrics)
    assert "the same passage first" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(("max_drop", "accepted"), [(0.001, False), (100, True)])
def test_compress_without_labels_goes_by_agreement(ranker, tmp_path, max_drop, accepted):
    """The limits are far from any candidate's loss, which varies with the processor's rounding."""
    path = tiny.write_table(tmp_path / "a.csv", [row[:2] for row in judged(200, seed=4)], HEADER[:2])
    result = bertsmith.compress(ranker[0], path, out=tmp_path / "out", steps=0, max_drop=max_drop, device="cpu")
    assert not result.after.metrics and all(each.accepted for each in result.candidates) == accepted
