"""What `pretrain` scores was not trained on, and what it saves gets the same inputs in transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.inputs import PretrainingInputs, prepare
from tests import tiny
from tests.pretraining import corpora


def trained_tokens(corpus, model, out, **options):
    return bertsmith.pretrain(corpus, model=model, out=out, epochs=1, batch_size=64, device="cpu", **options).tokens


def test_a_held_out_file_in_the_corpus_folder_is_not_trained_on(masked_lm, varied, counting, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    shutil.copy(varied, folder)
    alone = trained_tokens(folder, masked_lm, tmp_path / "alone", eval=counting, test=counting)
    held = shutil.copy(counting, folder)
    assert trained_tokens(folder, masked_lm, tmp_path / "beside", eval=held, test=held) == alone


def test_copies_of_held_out_documents_are_not_trained_on(masked_lm, tmp_path):
    documents = corpora.random_documents(3, count=30)
    own, held = (
        corpora.write(tmp_path / name, part) for name, part in (("a.txt", documents[5:]), ("b.txt", documents[:5]))
    )
    both = corpora.write(tmp_path / "both.txt", documents)
    counts = [trained_tokens(each, masked_lm, tmp_path / each.stem, eval=held, test=held) for each in (own, both)]
    assert counts[0] == counts[1]


def test_a_document_and_its_copies_are_on_one_side_of_the_split(masked_lm, tmp_path):
    corpus = corpora.write(tmp_path / "a.txt", corpora.random_documents(3, count=30) * 3)
    options = PretrainOptions(corpus, out="unused", model=masked_lm)
    prepared = prepare(PretrainingInputs.read(options), options)
    parts = [each.passages.part for each in (prepared.training, prepared.test, *prepared.validations.values())]
    offsets, ids = parts[0].store.sentences, parts[0].store.ids
    texts = [{tuple(ids[offsets[a] : offsets[b]]) for a, b in zip(p.begins, p.ends, strict=True)} for p in parts]
    assert sum(map(len, texts)) == len(set.union(*texts)) == 30


@pytest.mark.parametrize("copied", [False, True])
def test_a_corpus_that_is_all_held_out_is_refused(masked_lm, varied, tmp_path, copied):
    test = shutil.copy(varied, tmp_path) if copied else varied
    with pytest.raises(InputError, match="nothing is left to train on"):
        bertsmith.pretrain(varied, model=masked_lm, out=tmp_path / "out", test=test, steps=1)


@pytest.mark.parametrize("given", ["file", "folder"])
def test_a_named_tokenizer_gives_segment_ids_in_transformers(masked_lm, varied, tmp_path, given):
    (folder := tmp_path / "words").mkdir()
    shutil.copy(masked_lm / "tokenizer.json", folder)
    if given == "folder":
        settings = json.loads((masked_lm / "tokenizer_config.json").read_text())
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    out, pairs = tmp_path / "out", [("the cat", "one green banana")]
    named = folder if given == "folder" else folder / "tokenizer.json"
    bertsmith.pretrain(varied, out=out, size="tiny", tokenizer=named, steps=0)
    inputs = tiny.oracle_inputs(out, pairs)
    assert inputs.token_type_ids.tolist() == [[0, 0, 0, 0, 1, 1, 1, 1]]
    bertsmith.embed(out, tiny.write_table(tmp_path / "a.csv", pairs, "xy"), text=["x", "y"], out=tmp_path / "a.npy")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(out)(**inputs).last_hidden_state
    assert np.load(tmp_path / "a.npy") == pytest.approx(states.mean(1).numpy(), abs=1e-4)
