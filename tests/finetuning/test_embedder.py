"""Fine-tuning and evaluating embedders, beside sentence-transformers and pytrec_eval."""

import json
import logging
import shutil

import numpy as np
import pytest
import pytrec_eval
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import bertsmith
from bertsmith import InputError
from bertsmith.distributed.world import ALONE
from bertsmith.finetuning.embedder import job as jobs
from bertsmith.finetuning.embedder import pipeline
from bertsmith.finetuning.embedder.files import with_search_task
from bertsmith.options import FinetuneOptions
from bertsmith.report.summary import print_summary
from bertsmith.retrieval.collection import Collection, Corpus
from bertsmith.retrieval.mining import mine_negatives
from bertsmith.retrieval.reading import read_search_data
from bertsmith.retrieval.splits import sample_corpus, split_by_query
from bertsmith.training.job import TrainingState
from bertsmith.training.metrics_log import read_metrics
from tests import faults, tiny
from tests.api.test_embed_modules import PROMPTS, save
from tests.distributed.processes import Processes
from tests.runs.test_parallel import on_host, weights

THINGS = [word for words in tiny.TOPICS.values() for word in words]
PAIRS = [  # a query and its passage share no word, so only training can match them
    (f"{THINGS[a]} {THINGS[b]}", f"{tiny.FILLERS[a % 8]} {tiny.UNUSED[a]} {tiny.UNUSED[b]}")
    for a in range(12)
    for b in range(a)
]
TRIPLETS = [(*pair, f"old old {PAIRS[-1 - at][1]}") for at, pair in enumerate(PAIRS)]
SCORED = [(*pair, at * 7 % 5 + 0.5) for at, pair in enumerate(PAIRS)]
PAIR, TRIPLET, SCORE = ("query", "passage"), ("anchor", "positive", "negative"), ("sentence1", "sentence2", "score")


@pytest.fixture(scope="module")
def source(encoder, tmp_path_factory):
    layers = modules.Dense(32, 16), modules.Normalize()
    return save(tmp_path_factory.mktemp("source"), encoder, *layers, prompts=PROMPTS, include_prompt=False)


@pytest.fixture(scope="module")
def cross(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("cross") / "model", id2label={0: "LABEL_0"})
    CrossEncoder(str(folder), device="cpu").save(str(folder))
    assert (folder / "modules.json").exists()
    return folder


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beir")
    (folder / "qrels").mkdir()
    for name, side in (("queries", 0), ("corpus", 1)):
        lines = (json.dumps({"_id": f"{name}{at}", "text": pair[side]}) for at, pair in enumerate(PAIRS))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    for split in ("train", "test"):
        rows = [(f"queries{at}", f"corpus{at}", 1) for at in range(len(PAIRS)) if (at % 5 == 0) == (split == "test")]
        tiny.write_table(folder / f"qrels/{split}.tsv", rows, ("query-id", "corpus-id", "score"))
    return folder


@pytest.fixture(scope="module")
def run(source, beir, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = {"steps": 30, "eval_every": 10, "lr": 5e-3, "dropout": 0, "matryoshka": 8, "report_examples": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "OTHER_DOCUMENTS", 20)
        return out, bertsmith.finetune(beir, model=source, test=beir, out=out, device="cpu", **options)


def first_step(data, model, **options):
    """The job and its first step, with every pair in it."""
    options = FinetuneOptions(data, out="", model=model, eval=data, batch_size=99, device="cpu", **options)
    start, sets = pipeline.prepare(*pipeline.read_files(options))
    network = pipeline.build_network(start, options)
    scorer = jobs.Scorer(network, sets.tokenizer, ALONE, sets.cosine, sets.widths)
    validation = jobs.Validation(scorer, sets.validation, sets.validation_ids)
    job = jobs.embedder_job(scorer, sets.training, validation, options)
    return job, job.step(TrainingState()).batches[0]


def oracle_loss(source, rows, kind, widths=None):
    model = SentenceTransformer(str(source), device="cpu").eval()
    loss = losses.MatryoshkaLoss(model, kind(model), widths) if widths else kind(model)
    columns, scored = list(map(list, zip(*rows, strict=True))), kind is losses.CoSENTLoss
    labels = torch.tensor(columns.pop()) if scored else None
    prompts = [PROMPTS["document" if scored or at else "query"] for at in range(len(columns))]
    return model, loss([model.preprocess(each, prompt) for each, prompt in zip(columns, prompts, strict=True)], labels)


@pytest.mark.parametrize(
    ("rows", "header", "kind", "options"),
    [
        (PAIRS, PAIR, losses.MultipleNegativesRankingLoss, {"negatives": 0, "accumulate": 3}),
        (TRIPLETS, TRIPLET, losses.MultipleNegativesRankingLoss, {"matryoshka": "4,8"}),
        (SCORED, SCORE, losses.CoSENTLoss, {"accumulate": 2}),
    ],
)
def test_the_loss_and_gradients_are_those_of_sentence_transformers(source, tmp_path, rows, header, kind, options):
    job, share = first_step(tiny.write_table(tmp_path / "a.csv", rows[:12], header), source, **options)
    model, expected = oracle_loss(source, rows[:12], kind, [16, 8, 4] if "matryoshka" in options else None)
    (loss := job.loss(share)).backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for ours, theirs in [
        (job.encoder.embeddings.words, model[0].auto_model.embeddings.word_embeddings),
        (job.network.head[0].linear, model[2].linear),
    ]:
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, rtol=1e-3, atol=1e-4)


def test_a_pass_that_runs_again_has_the_same_dropout(source, tmp_path, monkeypatch):
    job, share = first_step(tiny.write_table(tmp_path / "a.csv", TRIPLETS[:12], TRIPLET), source, accumulate=3)
    gradients = []
    for _ in range(2):
        torch.manual_seed(0)
        job.network.train()
        gradients.append(torch.autograd.grad(job.loss(share), job.encoder.embeddings.words.weight))
        monkeypatch.setattr(jobs, "checkpoint", lambda run, *inputs, **_: run(*inputs))
    torch.testing.assert_close(*gradients)


def test_no_repeat_or_other_positive_is_a_negative(source, tmp_path):
    rows = [("cat", "the fox"), ("cat", "red owl"), ("dog", "The  Fox"), ("plum", "cat"), ("fig", "pear")]
    negatives = [["pear"], ["pear"], ["red owl", "cat", "pear"], ["the fox", "red owl", "pear"]]
    negatives.append(["the fox", "red owl", "cat"])
    job, share = first_step(tiny.write_table(tmp_path / "a.csv", rows, PAIR), source, negatives=0)
    vectors = {row: job.network.logits(job_tokens) for row, job_tokens in _rows(source, tmp_path / "a.csv").items()}
    totals = []
    for fox in ("the fox", "The  Fox"):  # either spelling may stand for both
        total = 0
        for (query, positive), others in zip(rows, negatives, strict=True):
            texts = [fox if text.lower().endswith("fox") else text for text in (positive, *others)]
            logits = 20 * np.concatenate([vectors[text, False] for text in texts]) @ vectors[query, True][0]
            total += np.logaddexp.reduce(logits) - logits[0]
        totals.append(pytest.approx(total / len(rows), rel=1e-4))
    assert job.loss(share).item() in totals


def _rows(source, path):
    tokenizer = pipeline.SearchTokenizer(pipeline.open_start(source, None))
    texts = {cell for line in path.read_text().splitlines() for cell in line.split(",")}
    return {(text, query): tokenizer([text], query).tokens for text in texts for query in (True, False)}


@pytest.mark.parametrize("pool", [99, 5])
def test_mined_negatives_are_the_nearest_that_are_clearly_no_match(monkeypatch, pool):
    monkeypatch.setattr("bertsmith.retrieval.mining.POOL", pool)
    angles = {
        "q": 0,
        "Q": 1,
        "best": 0.3,
        "too near": 0.35,
        "hard": 0.6,
        "other": 0.7,
        "OTHER": 0.8,
        "easy": 1.2,
        "far": 2,
    }
    data = Collection("", {"1": "q", "2": "Q"}, {"1": {"best": 1}, "2": {"other": 1}}, Corpus.of_texts(angles), 0)

    def embed(texts, _):
        return np.array([[np.cos(angles[text]), np.sin(angles[text])] for text in texts])

    (found,) = mine_negatives(embed, data, ["1"], 2, seed=0).values()
    assert found == ["hard", "easy"] if pool > len(angles) else found and set(found) <= {"hard", "easy", "far"}


def test_a_query_and_its_reversed_pairs_stay_on_one_side(tmp_path):
    rows = [each for query, passage in PAIRS for each in ((query, passage), (query.upper(), "the"), (passage, query))]
    data = read_search_data(tiny.write_table(tmp_path / "a.csv", rows, PAIR), FinetuneOptions("", out=""))
    training, validation = split_by_query(data, 0)
    assert not {query.lower() for query in training.queries} & {query.lower() for query in validation.queries}
    held = {(each, query) for query in validation.queries for each in validation.positives(query)}
    assert not held & {(query, each) for query in training.queries for each in training.positives(query)}
    sample = dict(sample_corpus(validation, 7, 0).corpus)
    assert sample.keys() >= (judged := {each for each, _ in held}) and len(sample) == len(judged) + 7


def test_training_helps_and_sentence_transformers_gives_the_same_vectors(run, source, beir):
    (out, result), (queries, passages) = run, map(list, zip(*PAIRS, strict=True))
    oracle, model = SentenceTransformer(str(out), device="cpu"), bertsmith.load(out)
    asked, stored = oracle.encode_query(queries), oracle.encode_document(passages)
    assert model.embed(queries, query=True) == pytest.approx(asked, abs=1e-5)
    assert model.embed(passages) == pytest.approx(stored, abs=1e-5)
    qrels = {str(at): {str(at): 1} for at in range(0, len(PAIRS), 5)}
    for name, width in (("ndcg@10", 16), ("ndcg@10/8", 8)):
        scores = oracle.similarity(asked[:, :width], stored[:, :width]).tolist()
        found = {query: {str(at): each for at, each in enumerate(scores[int(query)])} for query in qrels}
        by_query = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(found).values()
        assert result.test_metrics[name] == pytest.approx(np.mean([each["ndcg_cut_10"] for each in by_query]))

    compared = bertsmith.evaluate(out, beir, against=source)
    gain = compared.metrics["ndcg@10"] - compared.against.metrics["ndcg@10"]
    assert compared.metrics.items() <= result.test_metrics.items() and not compared.trained_on
    assert 0 < compared.difference.interval[0] < compared.difference.value == pytest.approx(gain)
    assert bertsmith.evaluate(out, beir / "qrels/train.tsv").trained_on > 40
    print_summary(compared)


def test_evaluate_warns_once_of_all_texts_that_are_cut(source, tmp_path, caplog):
    rows = [(query, f"{passage} {'old ' * 600 * (at < 5)}") for at, (query, passage) in enumerate(PAIRS)]
    rows[0] = (f"{rows[0][0]} {'old ' * 600}", rows[0][1])
    bertsmith.evaluate(source, tiny.write_table(tmp_path / "a.csv", rows, PAIR))
    (warning,) = (each for each in caplog.messages if "are cut there" in each)
    assert f"a.csv: 6 of {2 * len(PAIRS)} rows" in warning


def test_the_summary_card_and_report_tell_of_the_start_and_the_sample(run, capsys):
    out, result = run
    print_summary(result)
    page = (out / "report.html").read_text()
    assert result.corpus_sample == (25, 66) and "first 8 dimensions" in page
    for text in (capsys.readouterr().out, page, (out / "README.md").read_text()):
        assert "25 of the 66 documents" in text and f"{result.test_metrics['ndcg@10']:.2%}" in text
    assert f"{result.start_metrics['ndcg@10']:.2%}" in page and "14 test queries" in page


@pytest.mark.parametrize(("rows", "header"), [(PAIRS, PAIR), (TRIPLETS, TRIPLET), (SCORED, SCORE)])
def test_the_start_is_kept_if_training_scores_lower(run, tmp_path, rows, header):
    start, held = run[0], tiny.write_table(tmp_path / "held.csv", PAIRS, PAIR)
    data = tiny.write_table(tmp_path / "a.csv", rows, header)
    result = bertsmith.finetune(data, model=start, eval=held, test=data, out=tmp_path / "out", steps=2, lr=1)
    assert (result.best_step, result.metrics) == (0, result.start_metrics)
    assert result.test_metrics == pytest.approx(bertsmith.evaluate(start, data).metrics)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (start, tmp_path / "out")))


@pytest.mark.parametrize(("rows", "header"), [(PAIRS, PAIR), (TRIPLETS, TRIPLET), (SCORED, SCORE)])
def test_the_report_quotes_texts_only_if_asked_and_as_text(encoder, tmp_path, rows, header):
    data = tiny.write_table(tmp_path / "a.csv", [(f"<i>{first}", *rest) for first, *rest in rows], header)
    for asked in (False, True):
        options = {"task": "embedding", "steps": 0, "report_examples": asked, "overwrite": True}
        bertsmith.finetune(data, model=encoder, eval=data, out=tmp_path / "out", **options)
        page = (tmp_path / "out/report.html").read_text()
        assert ("&lt;i&gt;" in page) == asked and not any(f"<i>{word}" in page for word in THINGS)


def test_a_resumed_run_is_the_uninterrupted_one_and_mines_only_once(encoder, beir, tmp_path, caplog):
    options = {"model": encoder, "steps": 6, "batch_size": 8, "lr": 1e-3, "eval": beir / "qrels/train.tsv"}
    whole = bertsmith.finetune(beir, out=tmp_path / "whole", **options)
    with faults.before(faults.STEP, 3, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.finetune(beir, out=tmp_path / "parts", **options)
    caplog.set_level(logging.INFO, "bertsmith")
    resumed = bertsmith.finetune(beir, out=tmp_path / "parts", **options)
    assert "Resuming" in caplog.text and "Mining" not in caplog.text and whole.best_step == 6
    assert (resumed.metrics, resumed.start_metrics) == (whole.metrics, whole.start_metrics)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts")}) == 1
    assert np.linalg.norm(bertsmith.load(tmp_path / "whole").embed("cat")) == pytest.approx(1)


LONG = [(query, f"{passage} the old") for query, passage in PAIRS]
GRADED = [(query, passage, grade) for query, _ in LONG[:9] for (_, passage), grade in zip(LONG[:2], "10", strict=True)]


@pytest.mark.parametrize(
    ("rows", "header", "expected"),  # from a plain encoder, a SentenceTransformer, a saved embedder, a CrossEncoder
    [
        (PAIRS, PAIR, "eeer"),
        (PAIRS, ("question", "answer"), "eeer"),
        (TRIPLETS, TRIPLET, "eeer"),
        ([(query, PAIRS[at % 3][1]) for at, (query, _) in enumerate(PAIRS)], ("question", "answer"), "----"),
        ([(*pair, "cat") for pair in PAIRS], (*PAIR, "category"), "---r"),
        (PAIRS, SCORE[:2], "----"),
        ([(*pair, at % 3) for at, pair in enumerate(PAIRS)], (*SCORE[:2], "label"), "----"),
        (SCORED, SCORE, "--e-"),
        (GRADED, (*PAIR, "label"), "-eer"),
        (tiny.rows(9), ("text", "label"), "----"),
    ],
)
def test_the_task_is_implied_only_where_no_head_is_meant(encoder, source, run, cross, tmp_path, rows, header, expected):
    data = tiny.write_table(tmp_path / "a.csv", rows, header)
    found = [with_search_task(FinetuneOptions(data, out="", model=each)) for each in (encoder, source, run[0], cross)]
    assert "".join((each.task or "-")[0] for each in found) == expected


@pytest.mark.parametrize("task", ["embedding", "ranking"])
def test_a_folder_as_eval_is_never_its_test_split(encoder, beir, tmp_path, task):
    with pytest.raises(InputError, match="has no dev file"):
        bertsmith.finetune(beir, model=encoder, task=task, eval=beir, out=tmp_path / "out")
    folder = shutil.copytree(beir, tmp_path / "beir")
    shutil.copy(folder / "qrels/train.tsv", folder / "qrels/dev.tsv")
    assert list(bertsmith.check(folder, model=encoder, task=task, eval=folder).overlap.values()) == [52]


def test_check_counts_what_is_left_out(encoder, beir, tmp_path):
    rows = [*GRADED, GRADED[0], (*GRADED[1][:2], 1), ("owl", "the fox", 0)]
    data = tiny.write_table(tmp_path / "a.csv", rows, (*PAIR, "label"))
    result = bertsmith.check(data, model=encoder, task="embedding", test=data, max_length=6)
    assert (result.examples, result.left_out, result.duplicates, result.conflicts) == (9, 1, 2, 1)
    assert (result.labels, result.overlap) == ({"positive": 10, "negative": 8}, {str(data): 9})
    assert result.share_too_long == 2 / 12 and "no positive (line 22)" in " ".join(result.warnings)
    assert bertsmith.check(beir, model=encoder).examples == 52


@pytest.mark.parametrize(
    ("rows", "header", "options", "message"),
    [
        (PAIRS, PAIR, {"batch_size": 1, "negatives": 0}, "leaves a query no negative"),
        (SCORED, SCORE, {"batch_size": 1, "task": "embedding"}, "no other to be compared"),
        (SCORED, SCORE, {"negatives": 2, "task": "embedding"}, "take no negatives"),
        ([(query, "the old fox") for query, _ in PAIRS], PAIR, {}, "none is a negative"),
        (PAIRS[:1], PAIR, {}, "too few different queries"),
        (PAIRS, PAIR, {"matryoshka": "8,33"}, "from 1 to the model's 32"),
        (PAIRS, PAIR, {"from_scratch": True}, "--from-scratch does not apply"),
        (tiny.rows(9), ("text", "label"), {"matryoshka": 8}, "Add --task embedding"),
        (tiny.rows(9), ("text", "label"), {"task": "embedding"}, "Name them query and passage"),
    ],
)
def test_what_cannot_be_trained_is_refused(encoder, tmp_path, rows, header, options, message):
    with pytest.raises(InputError, match=message):
        bertsmith.finetune(
            tiny.write_table(tmp_path / "a.csv", rows, header), model=encoder, out=tmp_path / "o", **options
        )


def test_two_processes_end_as_one_does(source, tmp_path):
    data = tiny.write_table(tmp_path / "a.csv", PAIRS[:17], PAIR)  # an epoch's last batch has one pair
    options = {"data": data, "eval": data, "model": source, "batch_size": 8, "steps": 7, "lr": 1e-3, "dropout": 0}
    alone = bertsmith.finetune(**options, out=tmp_path / "alone", device="cpu")
    with Processes(2) as two:
        first, second = two.run(on_host, "finetune", tmp_path, options | {"accumulate": 2, "device": "cpu"})
    assert first == second and (first.processes, first.best_step) == (2, alone.best_step) and alone.best_step
    torch.testing.assert_close(weights(tmp_path / "0/out"), weights(tmp_path / "alone"), atol=1e-4, rtol=0)
    ours, theirs = (read_metrics(tmp_path / each) for each in ("0/out", "alone"))
    assert ours == [pytest.approx(line, rel=1e-3) for line in theirs]


def test_build_tunes_and_then_compresses(source, beir, tmp_path):
    options = {"model": source, "test": beir, "steps": 10, "lr": 5e-3, "compress_steps": 2, "method": "prune"}
    result = bertsmith.build(beir, out=tmp_path, speedup=1, eval=beir / "qrels/train.tsv", **options)
    assert result.finetune.best_step > 0
    assert result.before.test_metrics["ndcg@10"] == pytest.approx(result.finetune.test_metrics["ndcg@10"])
    assert result.after.test_metrics["ndcg@10"] == pytest.approx(bertsmith.evaluate(tmp_path, beir).metrics["ndcg@10"])
    print_summary(result)
