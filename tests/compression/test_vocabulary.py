import json
import logging
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from bertsmith.compression.prune.vocabulary import WORDS, prune_vocabulary
from bertsmith.data.tokens import tokenize
from bertsmith.errors import InputError
from bertsmith.model.io.folder import open_model
from tests import tiny

GENERAL = [text for text, _ in tiny.rows(200)] + ["naïve café 銀行 привет мир, jazz quiz!"] * 20
TRAINING = [("the cat", "my very small owl"), ("a green apple ☃", "привет, fox")]
OTHER = [("big purple dogs", "мир café 銀 🙂"), ("<mask> [MASK] <extra>", "jazzy plums!")]
FRAGMENTS = [*sorted({part for text in GENERAL for part in (*text, *text.split())}), *"🙂ሰ\t\0ßQ#"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def trained(model, pre_tokenizer, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(GENERAL, trainer)
    return json.loads(tokenizer.to_str())["model"]


def word_piece(kind=transformers.BertTokenizer):
    trainer = trainers.WordPieceTrainer(show_progress=False)
    learnt = trained(models.WordPiece(), pre_tokenizers.BertPreTokenizer(), trainer)["vocab"]
    tokens = ["[PAD]", *(f"[unused{n}]" for n in range(9)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", *learnt]
    return kind(numbered(tokens), do_lower_case=False)


def mpnet_word_piece():
    tokens = word_piece().get_vocab()
    vocab = numbered([*ROBERTA_SPECIALS, *sorted(tokens, key=tokens.get), "<mask>"])
    return transformers.MPNetTokenizer(vocab, do_lower_case=False)


def byte_level():
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    learnt = trained(models.BPE(), pre_tokenizers.ByteLevel(), trainer)
    # The padding token is not where RoBERTa has it, so that it moves.
    tokens = ["<s>", "madeupword0000", "<pad>", "</s>", "<unk>", *learnt["vocab"], "<mask>"]
    return transformers.RobertaTokenizer(numbered(tokens), list(map(tuple, learnt["merges"])))


def unigram():
    learnt = trained(models.Unigram(), pre_tokenizers.Metaspace(), trainers.UnigramTrainer(show_progress=False))
    specials = [(token, 0.0) for token in ROBERTA_SPECIALS]
    return transformers.XLMRobertaTokenizer([*specials, *map(tuple, learnt["vocab"]), ("<mask>", 0.0)])


TOKENIZERS = {
    "bert": word_piece,
    "distilbert": lambda: word_piece(transformers.DistilBertTokenizer),
    "electra": word_piece,
    "modernbert": byte_level,
    "mpnet": mpnet_word_piece,
    "roberta": byte_level,
    "xlm-roberta": unigram,
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def model(request, tmp_path_factory):
    tokenizer = TOKENIZERS[request.param]()
    tokenizer.add_tokens(["<extra>"])
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.sep_token_id}
    folder = tiny.save(tmp_path_factory.mktemp("whole"), request.param, vocab_size=len(tokenizer), **ids)
    tokenizer.save_pretrained(folder)
    return open_model(folder)


@pytest.fixture(scope="module")
def blank(bert):
    return open_model(bert)


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


def holding(blank, token_model):
    """A model with a tokenizer made by hand, and each embedding filled with its id."""
    tokenizer = Tokenizer(token_model)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    size = tokenizer.get_vocab_size() + 20  # more embeddings than tokens, as where they are padded to a round number
    stock = {**blank.config.stock, "vocab_size": size, "pad_token_id": 0}
    config = replace(blank.config, stock=stock, spec=replace(blank.config.spec, vocab_size=size))
    weights = {**blank.weights, WORDS: torch.arange(size)[:, None]}
    return replace(blank, tokenizer=tokenizer, tokenizer_config={}, config=config, weights=weights)


def pruned(model, texts, beyond_least):
    ids = tokenize(model.tokenizer, texts).ids
    return prune_vocabulary(model, ids, least_size(model) + beyond_least)


def least_size(model):
    with pytest.raises(InputError, match="--vocab-size 0 is too small") as refusal:
        prune_vocabulary(model, np.zeros(0, np.int32), 0)
    return int(re.search(r"at least (\d+)\.$", str(refusal.value))[1])


def pieces(model, text):
    return [model.tokenizer.id_to_token(number) for number in model.tokenizer.encode(*text).ids]


def logits(model, texts):
    return model.classifier().logits(tokenize(model.tokenizer, texts))


def roomy(model):
    """With just the room that the training texts can need: a token of n bytes takes at most n - 1 merges."""
    used = {token for text in TRAINING for token in pieces(model, text)} - {*ROBERTA_SPECIALS}
    merged = isinstance(model.tokenizer.model, models.BPE)
    return pruned(model, TRAINING, sum(len(token) - 1 if merged else len(token) > 1 for token in used))


def test_training_texts_keep_their_logits_and_the_given_model_is_unchanged(model):
    before = model.tokenizer.to_str(), dict(model.config.stock), logits(model, TRAINING)
    small = roomy(model)
    assert small.config.spec.vocab_size < model.config.spec.vocab_size
    assert [pieces(small, text) for text in TRAINING] == [pieces(model, text) for text in TRAINING]
    np.testing.assert_array_equal(logits(small, TRAINING), before[2])
    assert (model.tokenizer.to_str(), model.config.stock) == before[:2]
    assert small.tokenizer.truncation == model.tokenizer.truncation
    assert small.config.spec.max_length == model.config.spec.max_length
    assert small.tokenizer.id_to_token(small.config.stock["eos_token_id"]) in ("[SEP]", "</s>")
    assert roomy(model).tokenizer.to_str() == small.tokenizer.to_str()


def test_the_saved_folder_gives_the_same_ids_and_logits_everywhere(model, tmp_path):
    decoder = {str(n): {"content": token.content} for n, token in model.tokenizer.get_added_tokens_decoder().items()}
    small = pruned(
        replace(model, tokenizer_config={**model.tokenizer_config, "added_tokens_decoder": decoder}), TRAINING, 5
    )
    small.save(tmp_path)
    texts = TRAINING + OTHER
    ids = [small.tokenizer.encode(*text).ids for text in texts]
    plain, stock = (
        Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert [plain.encode(*text).ids for text in texts] == [stock(*text).input_ids for text in texts] == ids
    assert len(stock) == len(small.weights[WORDS]) == least_size(model) + 5
    assert stock.pad_token_id == small.config.stock["pad_token_id"]
    for number, token in small.tokenizer_config["added_tokens_decoder"].items():
        assert plain.id_to_token(int(number)) == token["content"]
    reopened = open_model(tmp_path)
    assert reopened.config.spec == small.config.spec
    np.testing.assert_array_equal(logits(reopened, texts), logits(small, texts))
    np.testing.assert_allclose(tiny.oracle_logits(tmp_path, texts), logits(small, texts), atol=1e-5)


def test_the_least_size_is_exact_and_spells_what_the_whole_vocabulary_did(model):
    small = pruned(model, TRAINING, 0)
    assert small.tokenizer.get_vocab_size() == least_size(model)
    with pytest.raises(InputError, match="--vocab-size"):
        pruned(model, TRAINING, -1)

    @settings(max_examples=20, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.sampled_from(FRAGMENTS), max_size=6))
    def check(parts):
        unknown = [
            sum(token in ("[UNK]", "<unk>") for token in pieces(one, ["".join(parts)])) for one in (model, small)
        ]
        assert unknown[0] == unknown[1]

    check()


def test_the_commonest_used_tokens_come_first_and_then_the_commonest_in_general(blank, caplog):
    tokens = ["[UNK]", "[unused0]", "a", "##a", "aa", "aaa", "aaaa", "aaaaa"]
    model, texts = holding(blank, models.WordPiece(numbered(tokens))), [("aaaa aaaaa aaaaa a",)]
    with caplog.at_level(logging.INFO):
        kept = [pruned(model, texts, beyond).weights[WORDS].flatten().tolist() for beyond in (1, 2, 3, 5)]
    assert kept == [[0, 2, 3, 7], [0, 2, 3, 6, 7], [0, 2, 3, 4, 6, 7], [0, 2, 3, 4, 5, 6, 7]]
    assert caplog.messages[0] == "Vocabulary: kept 4 of 28 tokens, which cover 3 of the 4 in the texts (75.00%)."


def test_unigram_fills_by_score(blank):
    model = holding(blank, models.Unigram([("<unk>", 0.0), ("a", -9.0), ("aa", -3.0), ("aaa", -2.0)], 0))
    assert set(pruned(model, [("a",)], 1).tokenizer.get_vocab()) == {"<unk>", "a", "aaa"}


def test_a_merged_token_is_kept_only_with_what_it_is_merged_from(blank):
    tokens, merges = ["a", "b", "c", "cc", "ab", "abc"], [("c", "c"), ("a", "b"), ("ab", "c")]
    model = holding(blank, models.BPE(numbered(tokens), merges))
    assert set(pruned(model, [("abc",)], 1).tokenizer.get_vocab()) == {"a", "b", "c", "cc"}
    assert pieces(pruned(model, [("abc",)], 2), ["abc cc"]) == ["abc", "c", "c"]


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_byte_fallback_is_kept(blank, kind):
    tokens = ["<unk>", "a", "aa", "<0xC3>", "<0xA9>"]
    bpe = models.BPE(numbered(tokens), [("a", "a")], unk_token="<unk>", byte_fallback=True)
    model = holding(blank, bpe if kind == "BPE" else models.Unigram([(token, -1.0) for token in tokens], 0, True))
    assert pieces(pruned(model, [("a",)], 0), ["aaé"]) == ["a", "a", "<0xC3>", "<0xA9>"]


def test_a_character_that_is_only_inside_longer_tokens_is_no_dead_end(blank):
    tokens = ["[UNK]", "a", "##b", "##c", "ab", "##bc", "##cé", "añ"]
    model = holding(blank, models.WordPiece(numbered(tokens)))
    small = pruned(model, [("ac",)], 0)
    assert pieces(small, ["abcé añ ñ"]) == ["a", "##b", "##cé", "añ", "[UNK]"]
    small = prune_vocabulary(model, np.array([tokens.index("##bc")]), least_size(model) + 1)
    assert pieces(small, ["abcé"]) == ["a", "##bc", "##é"]
    assert small.weights[WORDS][small.tokenizer.token_to_id("##é")] == tokens.index("##cé")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.booleans(), st.integers(0, 8))
def test_a_vocabulary_with_gaps_in_its_alphabet_still_covers_any_text(blank, seed, scored, beyond):
    rng = np.random.default_rng(seed)
    words = ["".join(rng.choice(list("abcd"), rng.integers(1, 4))) for _ in range(30)]
    if scored:
        token_model = models.Unigram([("[UNK]", 0.0), *((word, -rng.uniform(1, 30)) for word in sorted(set(words)))], 0)
    else:
        token_model = models.WordPiece(numbered(["[UNK]", *sorted({"##" * (rng.random() < 0.7) + w for w in words})]))
    model = holding(blank, token_model)
    known = [text for text in map("".join, rng.choice(words, (80, 3))) if "[UNK]" not in pieces(model, [text])]
    training = " ".join(known[:2])
    small = pruned(model, [(training,)], beyond)
    assert "[UNK]" not in pieces(small, [" ".join(known)])
    if beyond >= len(set(pieces(model, [training]))):
        assert pieces(small, [training]) == pieces(model, [training])


def test_ids_inside_a_sequence_of_post_processors_are_renumbered(blank):
    model = holding(blank, models.WordPiece(numbered(["[UNK]", "aa", "a", "##a", "[CLS]", "[SEP]"])))
    model.tokenizer.post_processor = processors.Sequence([processors.BertProcessing(("[SEP]", 5), ("[CLS]", 4))])
    assert pieces(pruned(model, [("a",)], 0), ["aa"]) == ["[CLS]", "a", "##a", "[SEP]"]


def test_a_size_that_holds_the_whole_vocabulary_changes_nothing(blank, caplog):
    with caplog.at_level(logging.INFO):
        assert prune_vocabulary(blank, np.array([4]), len(tiny.WORDS)) is blank
    assert "keeps them all" in caplog.text


def test_another_kind_of_tokenizer_is_refused(blank):
    with pytest.raises(InputError, match="has a WordLevel tokenizer, and --vocab-size works with"):
        prune_vocabulary(blank, np.array([4]), 10)
