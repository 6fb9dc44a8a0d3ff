"""Builds BERT's WordPiece tokenizer from a vocabulary, or trains one on text."""

import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
CONTINUED = "##"
MAX_WORD_LENGTH = 100  # in characters; a longer one is unknown
MIN_COVERED = 0.95  # of the text's characters
SAMPLE_CHARACTERS = 64_000_000
TEXT_OVERHEAD = 140  # the bytes that holding a text takes, beside its characters


def wordpiece(vocabulary: Mapping[str, int], *, lowercase: bool) -> Tokenizer:
    tokenizer = Tokenizer(
        models.WordPiece(dict(vocabulary), unk_token="[UNK]", max_input_chars_per_word=MAX_WORD_LENGTH)
    )
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")]
    )
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    return tokenizer


def wordpiece_settings(*, lowercase: bool) -> dict[str, Any]:
    return {"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase, **SPECIAL_TOKENS}


def sample_uniformly(texts: Iterable[str]) -> list[str]:
    """Sample a stream of texts uniformly, up to a size in memory."""
    rng, share, size = random.Random(0), 1.0, 0
    kept: list[tuple[float, str]] = []
    for text in texts:
        if (draw := rng.random()) < share:
            kept.append((draw, text))
            size += len(text) + TEXT_OVERHEAD
            if size > SAMPLE_CHARACTERS:
                share *= 0.75
                kept = [each for each in kept if each[0] < share]
                size = sum(len(text) + TEXT_OVERHEAD for _, text in kept)
    return [text for _, text in kept]


def train_wordpiece(texts: Sequence[str], vocab_size: int) -> Tokenizer:
    """Train an uncased WordPiece tokenizer, deterministically."""
    special = list(SPECIAL_TOKENS.values())
    learner = wordpiece({token: index for index, token in enumerate(special)}, lowercase=True)
    alphabet = _alphabet(learner, texts, vocab_size)
    too_long = pre_tokenizers.Split(Regex(f"^.{{{MAX_WORD_LENGTH + 1},}}"), "removed")
    learner.pre_tokenizer = pre_tokenizers.Sequence([learner.pre_tokenizer, too_long])
    # Left to itself, the trainer numbers the ## characters, and chooses among equally rare ones, in the order of a
    # hash table. It breaks ties between merges by those numbers.
    characters = [piece for piece in alphabet if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*special, *alphabet],
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=False,
    )
    learner.train_from_iterator(texts, trainer)
    return wordpiece(learner.get_vocab(with_added_tokens=False), lowercase=True)


def _alphabet(tokenizer: Tokenizer, texts: Sequence[str], vocab_size: int) -> list[str]:
    """Choose the commonest characters that fit, each also as ##x if it can continue a word."""

    def words(text: str) -> list[str]:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))]

    written: Counter[str] = Counter()
    for text in texts:
        written.update(text)
    counts: Counter[str] = Counter()
    for character, count in written.items():
        for normal in "".join(words(character)):
            counts[normal] += count
    ranked = sorted(counts, key=lambda character: (-counts[character], character))
    forms = [[each, CONTINUED + each] if len(words(f"a{each}")) == 1 else [each] for each in ranked]
    needed = [len(SPECIAL_TOKENS) + size for size in accumulate(map(len, forms))]
    fitting = sum(size <= vocab_size for size in needed)
    if fitting < len(ranked):
        covered = sum(counts[character] for character in ranked[:fitting]) / counts.total()
        remedy = f"All need {needed[-1]:,}, before any longer piece."
        if covered < MIN_COVERED:
            raise InputError(f"--vocab-size {vocab_size} has no room for the corpus's characters. {remedy} Raise it.")
        left_out = format_count(len(ranked) - fitting, "rare character")
        log.warning(f"--vocab-size {vocab_size} leaves out {left_out}, whose words are unknown. {remedy}")
    return sorted(piece for pieces in forms[:fitting] for piece in pieces)
