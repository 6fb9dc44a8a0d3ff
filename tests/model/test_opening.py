"""Settings that change a model's answers are kept, and weights that would give wrong ones are refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

import bertsmith
from bertsmith import InputError
from tests import tiny

QUERY = "bert.encoder.layer.1.attention.self.query"


@pytest.fixture
def model(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


def edit(file, **changes):
    stored = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in stored.items() if value is not None}))


def scores(model, texts):
    return [each.score for each in bertsmith.load(model).predict(texts)]


def expected(model, texts):
    inputs = transformers.AutoTokenizer.from_pretrained(model)(
        texts, truncation=True, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return pytest.approx(tiny.oracle(model)(**inputs).logits.softmax(1).amax(1).tolist(), abs=1e-4)


def test_truncation_on_the_left_is_kept(model, tmp_path):
    edit(model / "tokenizer_config.json", truncation_side="left", model_max_length=8)
    texts, out = [text for text, _ in tiny.rows(9, longest=30)], tmp_path / "out"
    bertsmith.export(model, out=out)
    assert scores(model, texts) == expected(model, texts)
    assert scores(out, texts) == expected(model, texts)
    assert scores(out, texts) == expected(out, texts)
    assert Tokenizer.from_file(str(out / "tokenizer.json")).truncation["direction"] == "left"
    assert json.loads((out / "bertsmith.json").read_text())["format_version"] == 3


def test_a_saved_model_is_padded_on_the_right(model, tmp_path):
    edit(model / "tokenizer_config.json", padding_side="left")
    bertsmith.export(model, out=tmp_path / "out", format="transformers")
    texts = ["cat", "my very old red apple"]
    assert scores(model, texts) == expected(tmp_path / "out", texts)


@pytest.mark.parametrize("bert_processing", [False, True])
def test_a_model_that_transformers_gives_no_segments_gets_none(model, tmp_path, bert_processing):
    edit(model / "tokenizer_config.json", model_input_names=None)
    if bert_processing:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        tokenizer.save(str(model / "tokenizer.json"))
    bertsmith.export(model, out=tmp_path / "out")
    assert scores(tmp_path / "out", tiny.pairs()) == expected(model, tiny.pairs())
    assert scores(model, tiny.pairs()) == expected(tmp_path / "out", tiny.pairs())


def test_a_generic_tokenizer_of_transformers_4_keeps_its_segments(bert, model, tmp_path):
    edit(model / "tokenizer_config.json", model_input_names=None, tokenizer_class="PreTrainedTokenizerFast")
    bertsmith.export(model, out=tmp_path / "out")
    assert scores(model, tiny.pairs()) == expected(bert, tiny.pairs())
    assert scores(model, tiny.pairs()) == expected(tmp_path / "out", tiny.pairs())


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq"])
def test_a_quantization_config_is_refused(model, method):
    edit(model / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(InputError, match=f"already quantized .*{method}"):
        bertsmith.load(model)


@pytest.mark.parametrize(
    ("name", "dtype"), [("weight", torch.int8), ("weight", torch.float8_e4m3fn), ("qweight", torch.int32)]
)
def test_quantized_weights_are_refused_without_a_config(model, name, dtype):
    weights = load_file(model / "model.safetensors")
    weights[f"{QUERY}.{name}"] = (weights.pop(f"{QUERY}.weight") * 100).to(dtype)
    save_file({key: weight.clone() for key, weight in weights.items()}, model / "model.safetensors")
    with pytest.raises(InputError, match=f"already quantized .*query.{name} is {dtype}"):
        bertsmith.load(model)
