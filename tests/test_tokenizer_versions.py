"""Prediction in a process that has tokenizers 1.0, beside this one, which has 0.23."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import bertsmith
from bertsmith.cli import main
from bertsmith.pretraining.vocab.word_tokenizers import code_tokenizer, word_tokenizer
from tests import tiny

ROOT = Path(__file__).parent.parent
VERSION_1 = os.environ.get("BERTSMITH_TOKENIZERS_1") and Path(os.environ["BERTSMITH_TOKENIZERS_1"]).absolute()
pytestmark = pytest.mark.skipif(not VERSION_1, reason="`make test` names tokenizers 1.0 in BERTSMITH_TOKENIZERS_1")

TEXTS = ["", "cat " * 99 + "red", "The f\u00f3x's [SEP] \u4e2d \U0001f600 e-mail", *(text for text, _ in tiny.rows(9))]
PAIRS = [("cat " * 90 + "red", "fig " * 91 + "owl"), ("", "plum " * 70), *tiny.pairs()]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]


def run_with_version_1(code, *arguments, hidden=("torch",), **keywords):
    start = f"""
import json, sys, tokenizers
assert tokenizers.__version__.startswith("1."), tokenizers.__version__
sys.modules |= dict.fromkeys({hidden})
"""
    path = os.pathsep.join([str(VERSION_1), str(ROOT / "src")])
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, **keywords)


def command_with_version_1(*arguments, **keywords):
    return run_with_version_1("from bertsmith.cli import main; sys.exit(main())", *arguments, **keywords)


def last_line(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def rounded(answers):
    return json.loads(json.dumps(answers), parse_float=lambda number: pytest.approx(float(number), abs=1e-5))


def trained(model, trainer, pre_tokenizer, processor):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizer
    tokenizer.train_from_iterator([text for text, _ in tiny.rows(30)], trainer)
    tokenizer.post_processor = processor
    return tokenizer


def tokenizer_of(kind):
    """Each has no more tokens than a tiny model has embeddings."""
    settings = {"vocab_size": len(tiny.WORDS), "special_tokens": SPECIAL, "show_progress": False}
    ends = ("[SEP]", 2), ("[CLS]", 0)
    if kind == "wordpiece":
        trainer = trainers.WordPieceTrainer(**settings, limit_alphabet=15)
        return trained(models.WordPiece(), trainer, pre_tokenizers.BertPreTokenizer(), processors.BertProcessing(*ends))
    if kind == "bytes":
        model, trainer = models.BPE(unk_token="[UNK]"), trainers.BpeTrainer(**settings)
        return trained(model, trainer, pre_tokenizers.ByteLevel(), processors.RobertaProcessing(*ends))
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(**settings, unk_token="[UNK]")
        return trained(models.Unigram(), trainer, pre_tokenizers.Metaspace(), processors.BertProcessing(*ends))
    return word_tokenizer(["<oov>", "e-mail", *tiny.WORDS[4:24]])


def with_tokenizer(source, folder, tokenizer, side="right"):
    shutil.copytree(source, folder)
    tokenizer.enable_truncation(64, direction=side)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tagger(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    (folder / "tags.conll").write_text("".join(f"the O\n{word} B-THING\nold O\n\n" for word in tiny.WORDS[4:]))
    bertsmith.finetune(folder / "tags.conll", model=encoder, out=folder / "tuned", steps=0, device="cpu")
    bertsmith.export(folder / "tuned", out=folder / "exported")
    return folder / "exported"


@pytest.fixture(scope="module")
def of_pairs(bert, tmp_path_factory):
    bertsmith.export(bert, out=(out := tmp_path_factory.mktemp("pairs")))
    return out


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "unigram", "words"])
def test_load_answers_alike_with_both_versions(of_pairs, tagger, tmp_path, kind):
    tokenizer = tokenizer_of(kind)
    jobs = [
        (str(with_tokenizer(of_pairs, tmp_path / "right", tokenizer)), TEXTS + PAIRS),
        (str(with_tokenizer(of_pairs, tmp_path / "left", tokenizer, "left")), TEXTS + PAIRS),
        (str(with_tokenizer(tagger, tmp_path / "tagger", tokenizer)), [*TEXTS, ["the", "", "cat"]]),
    ]
    code = """
import bertsmith, dataclasses
answers = [bertsmith.load(folder, max_length=24).predict(texts) for folder, texts in json.load(sys.stdin)]
print(json.dumps(answers, default=dataclasses.asdict))
"""
    expected = [list(map(asdict, bertsmith.load(folder, max_length=24).predict(texts))) for folder, texts in jobs]
    assert expected[0] != expected[1] and any(each["entities"] for each in expected[2])
    assert last_line(run_with_version_1(code, input=json.dumps(jobs))) == rounded(expected)


@pytest.mark.parametrize("model", ["exported", "tuned"])
def test_the_command_predicts_from_a_graph_or_from_weights(request, unseen_table, capsys, model):
    arguments = ["predict", str(request.getfixturevalue(model)), str(unseen_table), "--json"]
    capsys.readouterr()
    assert main(arguments) == 0
    expected = list(map(json.loads, capsys.readouterr().out.splitlines()))
    done = command_with_version_1(*arguments, hidden=())
    assert list(map(json.loads, done.stdout.splitlines())) == rounded(expected), done.stderr


def test_evaluate_scores_alike_and_counts_only_rows_that_lose_tokens(exported, tmp_path):
    rows = [("cat " * 10, "animal"), ("red " * 11, "colour"), *tiny.rows(10)]
    data = tiny.write_table(tmp_path / "data.csv", rows)
    done = command_with_version_1("evaluate", exported, data, "--max-length", 12, "--json")
    assert last_line(done)["metrics"] == bertsmith.evaluate(exported, data, max_length=12).metrics
    assert "1 of 12 rows are longer than 12 tokens" in done.stderr


def test_embed_gives_the_same_vectors_and_refuses_text_that_it_cannot_read(encoder, tmp_path):
    bertsmith.export(encoder, out=(model := tmp_path / "model"), task="embedding")
    code = f"""
import bertsmith
found = [bertsmith.embed(sys.argv[1], {TEXTS[1:]!a}, prompt="my ").vectors.tolist()]
try:
    bertsmith.embed(sys.argv[1], ["words unheard of"])
except bertsmith.InputError as error:
    print(json.dumps([*found, str(error)]))
"""
    vectors, refusal = last_line(run_with_version_1(code, model))
    assert vectors == rounded(bertsmith.embed(model, TEXTS[1:], prompt="my ").vectors.tolist())
    assert "cannot read 100%" in refusal


def test_an_unknown_code_is_named(exported, tmp_path):
    folder = with_tokenizer(exported, tmp_path / "coded", code_tokenizer(30, 4))
    done = command_with_version_1("predict", folder, "-", input="5 6\n5,34,6\n")
    assert done.returncode == 2
    assert "line 2: '34' is not one of the model's codes, which go from 4 to 33" in done.stderr


def test_the_limit_on_the_tokenizers_threads_holds(exported, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")
    code = "import bertsmith; bertsmith.load(sys.argv[1]); print(tokenizers.get_max_threads())"
    assert last_line(run_with_version_1(code, exported)) == 1


def test_what_needs_version_0_says_how_to_get_it(bert, table, tmp_path):
    for arguments in (["finetune", table, "--model", bert, "--out", tmp_path / "out"], ["predict", bert, table]):
        done = command_with_version_1(*arguments, hidden=())
        assert done.returncode == 2 and "pip install 'tokenizers<0.24'" in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_serving_example_answers_as_predict_does(of_pairs, tmp_path):
    code = re.search("```python\n(.*?)```", (ROOT / "docs/serve.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    shutil.copytree(of_pairs, tmp_path / "model")
    texts, hidden = TEXTS + PAIRS, ("bertsmith", "torch", "transformers", "onnx")
    done = run_with_version_1(f"{code}\nprint(json.dumps(predict({texts!a})))", hidden=hidden, cwd=tmp_path)
    assert last_line(done) == rounded([(each.label, each.score) for each in bertsmith.load(of_pairs).predict(texts)])
