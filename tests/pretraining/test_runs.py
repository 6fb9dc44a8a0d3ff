"""`pretrain` as a whole."""

import json
import signal
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertsmith
from bertsmith.cli import main
from bertsmith.model.io.folder import open_model
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.corpus.parts import CorpusSplit, split_corpus
from bertsmith.pretraining.inputs import PretrainingInputs, prepare
from tests import faults, tiny
from tests.distributed.processes import Processes
from tests.pretraining import corpora
from tests.runs.test_parallel import on_host

QUICK = {"sentences": "lines", "device": "cpu", "max_length": 24}
MIX = {"objectives": "mlm,rg,so,tf_idf", "task_schedule": "continual", "task_embeddings": True}


def lines(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def weights(out):
    return load_file(out / "model.safetensors") | load_file(out / "heads.safetensors")


def flags(options):
    return [
        word
        for name, value in options.items()
        for word in [f"--{name.replace('_', '-')}", value][: 2 - (value is True)]
    ]


@pytest.mark.parametrize("name", corpora.ALL.split(","))
def test_every_objective_can_be_learned(masked_lm, counting, tmp_path, name):
    options = QUICK | {"model": masked_lm, "objectives": name, "dropout": 0, "max_length": 13, "eval_every": 1000}
    hard = name in ("nsp", "psp", "sd", "sc", "tgs")
    before = bertsmith.pretrain(counting, out=tmp_path / "before", steps=0, **options).test_metrics[f"{name}_loss"]
    after = bertsmith.pretrain(counting, out=tmp_path / "after", steps=300 if hard else 80, lr=5e-3, **options)
    # Less than the labels' frequencies alone would give.
    blind = {"mlm": 2.0, "sbo": 2.0, "tc": 0.38, "cap": 0.56, "wlen": 1.7, "tf": 18, "tf_idf": 18, "rg": 2.77}
    assert after.test_metrics[f"{name}_loss"] < 0.8 * min(before, blind.get(name, before))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_result_opens_in_transformers_and_goes_into_finetune(family, counting, tmp_path):
    start, out = corpora.save_model(tmp_path / "start", family, transformers.AutoModel), tmp_path / "out"
    bertsmith.pretrain(counting, out=out, model=start, steps=3, objectives="mlm,so", **QUICK)
    oracle, report = transformers.AutoModelForMaskedLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert transformers.AutoTokenizer.from_pretrained(out).mask_token_id == corpora.WORDS.index("[MASK]")
    saved = open_model(out)
    torch.testing.assert_close(oracle.get_output_embeddings().bias, saved.heads["language.bias"])
    torch.testing.assert_close(oracle.get_output_embeddings().weight, saved.weights["encoder.embeddings.words.weight"])
    pairs = list(combinations(corpora.COUNT, 2))
    table = tiny.write_table(
        tmp_path / "train.csv", [(f"{word} {a} {b}", word) for word in corpora.TOPICS for a, b in pairs]
    )
    assert bertsmith.finetune(table, out=tmp_path / "tuned", model=out, steps=2).metrics["accuracy"] > 0.7
    assert not (tmp_path / "tuned/heads.safetensors").exists()


def test_from_nothing_by_the_command(counting, tmp_path, capsys):
    more = corpora.write(tmp_path / "more.txt", corpora.random_documents(0))
    command = ["pretrain", counting, more, "--out", tmp_path / "out", "--size", "tiny", "--tokens", "3k", *flags(QUICK)]
    assert main([*map(str, command), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 3000 <= result["tokens"] < 3000 + 32 * 24 and result["tokens_by_objective"] == {"mlm": result["tokens"]}
    assert result["metrics"].keys() == result["test_metrics"].keys() == {"mlm_loss"}
    assert lines(tmp_path / "out")[-1]["tokens"] == result["tokens"]
    fill = transformers.pipeline("fill-mask", model=str(tmp_path / "out"), device="cpu")
    assert fill.model.config.num_hidden_layers == 2 and len(fill("the [MASK] one .")) == 5
    assert main(list(map(str, command))) == 0
    assert f"{result['test_metrics']['mlm_loss']:.4f}" in capsys.readouterr().out
    bertsmith.export(tmp_path / "out", out=tmp_path / "exported", format="transformers")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "exported")))


def test_the_rate_follows_the_tokens_and_a_term_is_the_mean_of_the_steps_that_had_it(masked_lm, varied, tmp_path):
    options = QUICK | {"model": masked_lm, "objectives": "mlm,tf,so", "task_schedule": "alternating", "lr": 1e-3}
    for every in (1, 4):
        bertsmith.pretrain(varied, out=tmp_path / str(every), tokens=3000, eval_every=every, warmup=0, **options)
    each, (fourth, *_) = lines(tmp_path / "1"), lines(tmp_path / "4")
    assert [line["lr"] for line in each[1:]] == pytest.approx(
        [1e-3 * (1 - line["tokens"] / 3000) for line in each[:-1]]
    )
    assert ["loss/so" in line for line in each[:4]] == [False, True, False, True]
    assert fourth["loss/so"] == pytest.approx((each[1]["loss/so"] + each[3]["loss/so"]) / 2)
    assert fourth["loss/mlm"] == pytest.approx(sum(line["loss/mlm"] for line in each[:4]) / 4)


def test_the_best_model_is_kept(masked_lm, varied, tmp_path):
    options = {"steps": 8, "eval_every": 1, "lr": 0.5, "warmup": 1, "clip": 0, "model": masked_lm}
    result = bertsmith.pretrain(varied, out=tmp_path, **QUICK, **options)
    best = min(lines(tmp_path), key=lambda line: line["mlm_loss"])
    assert result.best_step == best["step"] < 8 and result.metrics["mlm_loss"] == best["mlm_loss"]


def test_a_ruined_model_is_not_kept(masked_lm, varied, tmp_path, caplog):
    result = bertsmith.pretrain(varied, out=tmp_path, model=masked_lm, steps=3, lr=5, warmup=0, **QUICK)
    assert result.best_step == 0 and "its start is kept" in caplog.text


def test_the_loss_before_adapting_is_told(masked_lm, varied, tmp_path, caplog):
    start = bertsmith.pretrain(varied, out=tmp_path / "start", model=masked_lm, steps=0, **QUICK)
    with caplog.at_level("INFO", "bertsmith"):
        bertsmith.pretrain(varied, out=tmp_path / "adapted", model=masked_lm, steps=2, **QUICK)
    assert f"Before training: mlm_loss {start.metrics['mlm_loss']:.4f}" in caplog.text


def test_mixes_and_files_are_scored_alike(masked_lm, varied, tmp_path):
    one = corpora.write(tmp_path / "one.txt", [["the ox ox play"]])
    plain, mixed = (
        bertsmith.pretrain(varied, out=tmp_path / str(n), model=masked_lm, steps=0, objectives=objectives, **QUICK)
        for n, objectives in enumerate(["mlm", "mlm,rg,so"])
    )
    assert plain.metrics["mlm_loss"] == mixed.metrics["mlm_loss"]
    options = PretrainOptions(varied, out="unused", model=masked_lm, test=one, **QUICK)
    examples = prepare(PretrainingInputs.read(options), options).test.examples(["tf_idf"], np.array([0]), 1, None)
    assert examples.frequencies(idf=True).max() == 10  # by its own idf, one document has only zeros


def test_no_aux_keeps_the_rows_and_trains_mlm_alone(masked_lm, varied, tmp_path):
    with_aux, without = (
        bertsmith.pretrain(varied, out=tmp_path / str(no), model=masked_lm, tokens=4000, no_aux=no, **QUICK, **MIX)
        for no in (False, True)
    )
    assert with_aux.tokens == without.tokens and list(without.metrics) == ["mlm_loss"]
    assert not (tmp_path / "True/heads.safetensors").exists()


@pytest.mark.parametrize("schedule", ["alternating", "continual"])
def test_all_objectives_run_together(masked_lm, varied, tmp_path, schedule):
    options = {"objectives": corpora.ALL, "task_schedule": schedule, "steps": 14 if schedule == "alternating" else 5}
    result = bertsmith.pretrain(varied, out=tmp_path, model=masked_lm, precision="bf16", **QUICK, **options)
    assert len(result.metrics) == 15 and all(result.tokens_by_objective.values()) == (schedule == "alternating")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_gives_the_losses_of_a_cpu(masked_lm, varied, tmp_path, precision):
    options = QUICK | {"objectives": corpora.ALL, "task_schedule": "alternating", "steps": 14, "dropout": 0}
    on_cpu = bertsmith.pretrain(varied, out=tmp_path / "cpu", model=masked_lm, **options)
    options |= {"device": "cuda", "precision": precision}
    on_gpu = bertsmith.pretrain(varied, out=tmp_path / "gpu", model=masked_lm, **options)
    assert on_gpu.metrics == pytest.approx(on_cpu.metrics, rel=0.05)


def test_a_run_killed_in_mid_stage_resumes_bit_for_bit(masked_lm, varied, tmp_path):
    options = QUICK | MIX | {"model": masked_lm, "tokens": 12_000, "save_every": 7, "eval_every": 6, "lr": 1e-2}
    whole = bertsmith.pretrain(varied, out=tmp_path / "whole", **options)
    command = ["pretrain", varied, "--out", tmp_path / "killed", *flags(options)]
    assert faults.command(command, faults.STEP, 17, faults.kill)[0] == -signal.SIGKILL
    with faults.before(faults.STEP, whole.steps - 14 + 1, faults.forbid):
        resumed = bertsmith.pretrain(varied, out=tmp_path / "killed", **options)
    assert (resumed.metrics, resumed.tokens_by_objective) == (whole.metrics, whole.tokens_by_objective)
    assert lines(tmp_path / "killed") == lines(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.fixture(scope="module")
def two():
    with Processes(2) as processes:
        yield processes


@pytest.mark.parametrize("batch_size", [32, 96])
def test_two_processes_equal_one_for_a_mix_with_rg(masked_lm, varied, tmp_path, two, batch_size):
    options = QUICK | MIX | {"model": masked_lm, "steps": 12, "dropout": 0, "batch_size": batch_size, "lr": 1e-3}
    alone = bertsmith.pretrain(varied, out=tmp_path / "one", **options)
    together, _ = two.run(on_host, "pretrain", tmp_path, options | {"corpus": varied, "accumulate": 2})
    assert together.processes == 2 and together.tokens_by_objective == alone.tokens_by_objective
    assert together.metrics == pytest.approx(alone.metrics, rel=1e-5)
    # The key's bias has no true gradient, and AdamW magnifies its rounding errors.
    one, both = (
        {k: w for k, w in weights(tmp_path / name).items() if "key.bias" not in k} for name in ("one", "0/out")
    )
    torch.testing.assert_close(both, one, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("exchange", ["powersgd:2", "topk", "signsgd", "local:2", "sparseloco:2", "auto"])
def test_exchanges_work_where_steps_have_other_heads(masked_lm, varied, tmp_path, two, exchange):
    options = QUICK | {"model": masked_lm, "objectives": "mlm,tf,so", "task_schedule": "alternating", "lr": 3e-3}
    before = bertsmith.pretrain(varied, out=tmp_path / "before", steps=0, **options)
    first, second = two.run(
        on_host, "pretrain", tmp_path, options | {"corpus": varied, "steps": 12, "exchange": exchange}
    )
    assert first == second and sum(first.metrics.values()) < sum(before.metrics.values())


def test_another_corpus_is_another_run(masked_lm, varied, counting, tmp_path):
    bertsmith.pretrain(varied, out=tmp_path, model=masked_lm, steps=1, **QUICK)
    with pytest.raises(bertsmith.InputError, match="the corpus input differs"):
        bertsmith.pretrain(counting, out=tmp_path, model=masked_lm, steps=1, **QUICK)


def test_documents_are_held_out_whole(masked_lm, varied):
    corpus = CorpusSplit.whole("corpus", corpora.pretraining(varied, model=masked_lm).training.passages.part.store)
    parts = split_corpus(corpus, ["validation", "test"], 0)
    spans = sorted(span for part in parts for span in zip(part.begins, part.ends, strict=True))
    assert spans == list(zip(corpus.begins, corpus.ends, strict=True))
    assert all(sum(part.ends - part.begins >= 4) >= 2 for part in parts)


def test_of_one_document_the_end_is_held_out(masked_lm, tmp_path, caplog):
    corpus = corpora.write(tmp_path / "one.txt", [corpora.counting_documents(1)[0] * 10])
    result = bertsmith.pretrain(corpus, out=tmp_path / "out", model=masked_lm, epochs=1, **QUICK)
    assert "their last sentences are held out" in caplog.text and result.tokens == 48 * 4 + 10 * 2


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([["the cat"] * 50], {"objectives": "mlm,nsp"}, "nsp needs two documents of 2 or more sentences.* has 1"),
        ([["the cat"]] * 50, {"objectives": "so"}, "so needs a document of 2 or more sentences.* has none"),
        ([["the cat"] * 3] * 50, {"objectives": "so,rg"}, "so with rg needs a document of 4"),
        ([["the cat"]] * 500 + [["the", "cat"]] * 10, {"objectives": "so"}, "2 or more sentences, 2% of"),
        ([["cat"]] * 50, {"objectives": "tgs"}, "three tokens"),
        ([["the cat"]], {}, "too small to hold any of it out"),
        ([["the cat"] * 50], {"objectives": "so", "max_length": 4}, "no room"),
        ([["the cat"] * 50], {"max_length": 67}, "at most 66"),
        ([["the cat"] * 50], {"size": "tiny"}, "--model and --size exclude each other"),
        ([["the cat"] * 50], {"vocab_size": 100}, "Add --size"),
        ([["the cat"] * 50], {"tokens": 5, "epochs": 1}, "exclude each other"),
        ([["the cat"] * 50], {"tokens": "many"}, "--tokens many"),
        ([["1 2"] * 50], {"codes": True, "objectives": "cap"}, "letters"),
    ],
)
def test_wrong_input_is_refused_at_once(masked_lm, tmp_path, documents, options, message):
    corpus = corpora.write(tmp_path / "corpus.txt", documents)
    with pytest.raises(bertsmith.InputError, match=message):
        bertsmith.pretrain(corpus, out=tmp_path / "out", **QUICK | {"model": masked_lm} | options)
    assert not (tmp_path / "out/run.json").exists()


def test_outputs_inside_the_corpus_are_refused(masked_lm, counting):
    with pytest.raises(bertsmith.InputError, match="lies in the corpus"):
        bertsmith.pretrain(counting.parent, out=counting.parent / "out", model=masked_lm, **QUICK)


def test_a_tokenizer_without_a_mask_token_is_refused(encoder, counting, tmp_path):
    with pytest.raises(bertsmith.InputError, match="no mask token"):
        bertsmith.pretrain(counting, out=tmp_path, model=encoder, **QUICK)
