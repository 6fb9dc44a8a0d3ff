import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertsmith import InputError
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.data.tokens import tokenize
from bertsmith.model.io.folder import open_model
from tests import tiny


def logits(folder):
    model = open_model(folder)
    return model.classifier().logits(tokenize(model.tokenizer, tiny.pairs()))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "copy")


def test_a_saved_folder_gives_the_same_logits_in_transformers_and_here(family_folder, tmp_path):
    open_model(family_folder).save(tmp_path)
    expected = tiny.oracle_logits(family_folder, tiny.pairs())
    np.testing.assert_array_equal(tiny.oracle_logits(tmp_path, tiny.pairs()), expected)
    np.testing.assert_allclose(logits(tmp_path), expected, atol=1e-4)
    assert tiny.oracle(tmp_path).config.id2label == dict(enumerate(tiny.LABELS))
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_pruned_folder_reloads_and_transformers_refuses_it(family_folder, tmp_path):
    model = open_model(family_folder)
    network = slice_units(model.classifier(), [torch.arange(count) for count in (0, 5, 3, 0, 1, 64)])
    model.holding(network).save(tmp_path)
    np.testing.assert_array_equal(logits(tmp_path), network.logits(tokenize(model.tokenizer, tiny.pairs())))
    with pytest.raises(ValueError, match="bertsmith"):
        tiny.oracle(tmp_path)


def test_a_model_with_fewer_layers_is_stock(family_folder, tmp_path):
    model = open_model(family_folder)
    layers = [0, 2] if model.config.spec.norm_first else [2, 0]
    model.with_layers(layers).save(tmp_path)
    assert tiny.oracle(tmp_path).config.num_hidden_layers == 2
    np.testing.assert_allclose(logits(tmp_path), tiny.oracle_logits(tmp_path, tiny.pairs()), atol=1e-4)
    name = "encoder.layers.{}.attention.key.weight"
    assert torch.equal(open_model(tmp_path).weights[name.format(layers.index(2))], model.weights[name.format(2)])
    with pytest.raises(InputError, match="from 0 to 2"):
        model.with_layers([0, 3])


def test_an_old_folder_opens(bert, tmp_path):
    """vocab.txt, pytorch_model.bin, gamma and beta, and a config that leaves out what has a default."""
    weights = load_file(bert / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for name, w in weights.items()
    }
    torch.save(old, tmp_path / "pytorch_model.bin")
    (tmp_path / "vocab.txt").write_text("\n".join([*tiny.WORDS[:-1], "[MASK]"]))
    config = json.loads((bert / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "layer_norm_eps"}))
    np.testing.assert_array_equal(logits(tmp_path), logits(bert))


def test_sharded_half_precision_weights_open(bert, tmp_path):
    tiny.oracle(bert).half().save_pretrained(tmp_path, max_shard_size="20KB")
    tiny.tokenizer("bert").save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    np.testing.assert_allclose(logits(tmp_path), logits(bert), atol=0.01)


def test_a_pickle_cannot_run_code(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (copy / "model.safetensors").unlink()
    (copy / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(InputError, match="more than plain weights"):
        open_model(copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model.*bert, distilbert, roberta, xlm-roberta, electra"),
        ({"position_embedding_type": "relative_key"}, "relative positions"),
        ({"hidden_act": "silu"}, "silu"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"intermediate_size": 48}, r"has shape \[32, 64\]"),
        ({"num_hidden_layers": 4}, "lacks the weight encoder.layer.3"),
    ],
)
def test_a_wrong_config_is_refused(copy, changes, message):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_model(copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_or_damaged_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name.split(".")[0]):
        open_model(copy)
    (copy / name).unlink()
    with pytest.raises(InputError, match=name):
        open_model(copy)


def test_a_newer_format_is_refused(tuned, tmp_path):
    edit_json(shutil.copytree(tuned, tmp_path / "copy") / "bertsmith.json", format_version=4)
    with pytest.raises(InputError, match="Upgrade"):
        open_model(tmp_path / "copy")


@pytest.mark.parametrize(
    "other",
    [
        {"kind": transformers.AutoModelForMaskedLM},
        {"kind": transformers.AutoModelForQuestionAnswering},
        {"problem_type": "regression"},  # of three values
    ],
)
def test_other_heads_do_not_pass_for_ours(tmp_path, other):
    with pytest.raises(InputError, match="has no trained head"):
        open_model(tiny.save(tmp_path, **other)).classifier()
