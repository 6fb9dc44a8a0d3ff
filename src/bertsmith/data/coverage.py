"""Measure how well a tokenizer covers a text: its share of unknown tokens, and its fertility."""

import random
import re
import string
from collections.abc import Sequence

from tokenizers import Tokenizer

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 400  # of each text
# Links, handles and codes fall into many pieces in any language.
PLAIN_WORD = re.compile(rf"[^\d{re.escape(string.punctuation)}]+")


def sample_words(texts: Sequence[Sequence[str]]) -> list[str]:
    """Draw words from all over a file. They are always the same, so that a resumed run decides as the first did."""
    rows = random.Random(0).sample(texts, min(len(texts), SAMPLE_ROWS))
    return [word for row in rows for text in row for word in text[:SAMPLE_CHARACTERS].split()]


def unknown_share(tokenizer: Tokenizer, words: Sequence[str]) -> float:
    """Return the share of characters that become the unknown token. One such token may be a whole Thai sentence."""
    unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")  # Unigram names none
    if unknown is None:
        return 0.0
    lost = total = 0
    for encoding in tokenizer.encode_batch(words, add_special_tokens=False):
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            total += end - start
            lost += (end - start) * (token == unknown)
    return lost / max(total, 1)


def fertility(tokenizer: Tokenizer, words: Sequence[str]) -> float:
    """Return the mean number of tokens in a word."""
    plain = [bare for word in words if PLAIN_WORD.fullmatch(bare := word.rstrip(string.punctuation))]
    return sum(map(len, tokenizer.encode_batch(plain, add_special_tokens=False))) / max(len(plain), 1)
