"""The default model follows the text. Local folders with the defaults' names stand in for the Hub."""

import shutil
import string
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import bertsmith
from tests import tiny

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = {
    "english": ["good food", "bad food"],
    "tweets": ["@anna_k good food http://t.co/xkq", "bad food bad food bad food #mondayblues \U0001f621"],
    "jargon": ["good cytokine", "bad kinase"],
    "indonesian": ["makanan enak", "makanan buruk"],
    "thai": ["อร่อยมาก", "แย่มาก"],
    "emoji": ["\U0001f600", "\U0001f621"],
}


def save_spelling_model(folder, words):
    letters = [prefix + letter for letter in string.ascii_lowercase for prefix in ("", "##")]
    pieces = [*tiny.WORDS[:4], *letters, *string.punctuation, "good", "bad", "food", *words]
    backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tiny.tokenizer("bert").backend_tokenizer.post_processor
    tiny.save(folder, kind=transformers.AutoModel, vocab_size=len(pieces))
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)


@pytest.fixture(scope="module")
def defaults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    save_spelling_model(folder / ENGLISH, [])
    save_spelling_model(folder / MULTILINGUAL, ["makanan", "enak", "buruk", *TEXTS["thai"], *TEXTS["emoji"]])
    return folder


@pytest.fixture(autouse=True)
def beside_the_defaults(defaults, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(defaults, tmp_path / "work"))


def table(kind):
    rows = [(text + " good" * (n % 5) * (kind == "english"), n % 2) for n, text in enumerate(TEXTS[kind] * 20)]
    return tiny.write_table(Path("a.csv"), rows)


def started_from():
    return MULTILINGUAL if "makanan" in Tokenizer.from_file("out/tokenizer.json").get_vocab() else ENGLISH


@pytest.mark.parametrize("kind", TEXTS)
def test_the_default_follows_the_text(kind):
    expected = ENGLISH if kind in ("english", "tweets", "jargon") else MULTILINGUAL
    path = table(kind)
    first = bertsmith.finetune(path, out="out", eval=path, steps=0)
    assert started_from() == expected
    assert first.metrics["accuracy"] == 1
    assert bertsmith.finetune(path, out="out", eval=path, steps=0) == first
    assert bertsmith.check(path).tokens == bertsmith.check(path, model=expected).tokens


def test_plain_english_needs_only_the_english_model():
    shutil.rmtree(MULTILINGUAL)
    assert bertsmith.check(table("tweets")).tokens


@pytest.mark.parametrize("verb", [bertsmith.finetune, bertsmith.build, bertsmith.pretrain])
def test_a_model_that_cannot_read_the_text_is_refused(verb):
    with pytest.raises(bertsmith.InputError, match=f"cannot read 100% .* --model {MULTILINGUAL}") as refusal:
        verb(table("thai"), out="out", model=ENGLISH)
    assert f"Training would stop here. {refusal.value}" in bertsmith.check("a.csv", model=ENGLISH).warnings


def test_a_given_model_that_only_does_worse_is_kept():
    path = table("indonesian")
    bertsmith.finetune(path, out="out", eval=path, model=ENGLISH, steps=0)
    assert started_from() == ENGLISH


@pytest.mark.parametrize(("verb", "options"), [(bertsmith.build, {"steps": 0}), (bertsmith.pretrain, {})])
def test_other_verbs_choose_alike(verb, options):
    Path(MULTILINGUAL, "model.safetensors").write_bytes(b"")  # ends the run once it has chosen
    with pytest.raises(bertsmith.InputError, match=Path(MULTILINGUAL).name):
        verb(table("indonesian"), out="out", **options)
