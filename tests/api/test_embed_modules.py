"""`embed` against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bertsmith
from bertsmith import InputError
from tests import tiny

TEXTS = [text for text, _ in tiny.rows(12, longest=40)] + ["Red CAT", "cat", ""]
PROMPTS = {"query": "my very old ", "document": "the "}


def save(folder, encoder, *layers, pooling="mean", include_prompt=True, **settings):
    torch.manual_seed(0)
    steps = [modules.Transformer(str(encoder)), modules.Pooling(32, pooling, include_prompt), *layers]
    SentenceTransformer(modules=steps, device="cpu", **settings).save(str(folder), create_model_card=False)
    edit(folder / "tokenizer_config.json", cls_token="[CLS]", sep_token="[SEP]")
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def expected(model, texts=TEXTS, **options):
    return pytest.approx(SentenceTransformer(str(model), device="cpu").encode(texts, **options), abs=1e-4)


def check_export(model, out, embed):
    """The graph, and sentence-transformers on the new folder, give the vectors of the old one."""
    bertsmith.export(model, out=out)
    wanted = expected(model)
    assert SentenceTransformer(str(out), device="cpu").encode(TEXTS) == wanted
    (out / "model.safetensors").unlink()
    assert embed(out) == wanted


@pytest.fixture
def embed(tmp_path):
    data = tiny.write_table(tmp_path / "a.csv", [(n, text, "big dog") for n, text in enumerate(TEXTS)], ("n", "x", "y"))

    def embed(model, text="x", **options):
        result = bertsmith.embed(model, data, out=tmp_path / "a.npy", text=text, overwrite=True, **options)
        vectors = np.load(tmp_path / "a.npy")
        assert vectors.shape == (result.examples, result.dimensions)
        return vectors

    return embed


@pytest.fixture(scope="module")
def saved(encoder, tmp_path_factory):
    layers = modules.Dense(32, 8), modules.Normalize()
    return save(tmp_path_factory.mktemp("sentences"), encoder, *layers, prompts=PROMPTS)


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", ["cls", modules.Pooling.POOLING_MODES[::-1]])
def test_every_pooling_mode_with_a_default_prompt(encoder, embed, tmp_path, pooling, include_prompt):
    settings = {"prompts": PROMPTS, "default_prompt_name": "query"}
    model = save(tmp_path / "model", encoder, pooling=pooling, include_prompt=include_prompt, **settings)
    assert embed(model) == expected(model)
    assert embed(model, prompt="") == expected(model, prompt="")
    check_export(model, tmp_path / "out", embed)


def test_every_family(family_folder, embed, tmp_path):
    model = save(tmp_path / "model", family_folder, modules.Normalize(), pooling="cls")
    assert embed(model) == expected(model)
    check_export(model, tmp_path / "out", embed)


def test_layers_after_pooling_and_a_shortened_vector(encoder, embed, tmp_path):
    norm = modules.LayerNorm(16)
    torch.nn.init.normal_(norm.norm.weight)
    layers = [
        modules.Dense(32, 32, use_residual=True),
        modules.Dropout(0.5),
        modules.Dense(32, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        norm,
        modules.Normalize(),
    ]
    model = save(tmp_path / "model", encoder, *layers, truncate_dim=10)
    assert embed(model) == expected(model)
    check_export(model, tmp_path / "out", embed)


def test_the_files_of_early_releases(encoder, embed, tmp_path):
    model = shutil.copytree(encoder, tmp_path / "model")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True,
            "pooling_mode_max_tokens": False,
        },
        "2_Dense/config.json": {
            "in_features": 64, "out_features": 8, "activation_function": "torch.nn.modules.linear.Identity"
        },
    }  # fmt: skip
    for name, content in files.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(json.dumps(content))
    torch.save(modules.Dense(64, 8).state_dict(), model / "2_Dense/pytorch_model.bin")
    assert embed(model) == expected(model)
    check_export(model, tmp_path / "out", embed)
    edit(model / "sentence_bert_config.json", max_seq_length=20)
    longer = expected(model)
    edit(model / "sentence_bert_config.json", max_seq_length=12)
    assert embed(model, max_length=20) == longer


def test_prompts_by_name_and_by_text_and_before_a_pair(model, embed):
    assert embed(model) == expected(model)
    assert embed(model, prompt_name="query") == expected(model, prompt_name="query")
    pairs = [[text, "big dog"] for text in TEXTS]
    assert embed(model, text=["x", "y"], prompt="new ") == expected(model, pairs, prompt="new ")
    with pytest.raises(InputError, match=r"no prompt named title\. Give --prompt-name one of document, query"):
        embed(model, prompt_name="title")
    with pytest.raises(InputError, match="leaves no room"):
        embed(model, prompt_name="query", max_length=5)


def test_long_texts_are_cut_on_the_tokenizers_side(model, embed):
    edit(model / "tokenizer_config.json", truncation_side="left", model_max_length=8)
    assert embed(model) == expected(model)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "theirs.Dense"])
def test_another_module_is_refused_by_name_unless_pooling_replaces_it(encoder, model, embed, tmp_path, kind):
    entries = json.loads((model / "modules.json").read_text())
    entries[2]["type"] = kind
    (model / "modules.json").write_text(json.dumps(entries))
    with pytest.raises(InputError, match=f"the module {kind} .* --pooling mean"):
        embed(model)
    assert not (tmp_path / "a.npy").exists()
    assert embed(model, pooling="mean") == expected(encoder)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is median"),
        ("1_Pooling/config.json", None, "1_Pooling/config.json cannot be read"),
        ("2_Dense/config.json", {"activation_function": "theirs.Tanh"}, "the activation theirs.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name is token_embeddings"),
        ("2_Dense/config.json", {"out_features": 9}, r"has shape \[8, 32\]"),
        ("2_Dense/config.json", {"bias": False}, "has the weights"),
        ("2_Dense/model.safetensors", None, "2_Dense has no weights"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task fill-mask"),
        ("sentence_bert_config.json", {"max_seq_length": 0}, "max_seq_length is 0"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(model, embed, file, changes, message):
    edit(model / file, **changes) if changes else (model / file).unlink()
    with pytest.raises(InputError, match=message):
        embed(model)


def test_a_model_without_modules_gets_mean_pooling(embed, tmp_path):
    model = tiny.save(tmp_path / "model", kind=transformers.AutoModelForMaskedLM)
    assert embed(model) == expected(model)


def test_text_that_the_model_cannot_read_is_refused(encoder, tmp_path):
    (tmp_path / "a.txt").write_text("สวัสดี\nขอบคุณ\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"cannot read 100% .* such as sentence-transformers/"):
        bertsmith.embed(encoder, tmp_path / "a.txt", out=tmp_path / "a.npy")
    assert not (tmp_path / "a.npy").exists()
