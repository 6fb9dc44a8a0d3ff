"""Builds a tokenizer, and a vector for each of its tokens, from --vocab, --vectors and --codes."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.formats.header import quote_names
from bertsmith.errors import InputError
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.vocab.vectors import Vectors, read_vectors
from bertsmith.pretraining.vocab.word_list import read_word_list
from bertsmith.pretraining.vocab.word_tokenizers import SPECIAL, code_tokenizer, word_tokenizer, word_tokenizer_config

log = logging.getLogger(__name__)

FIRST_WORD = len(SPECIAL)
MIN_COVERED = 0.05  # with vectors for fewer of the words, the two files do not belong together


@dataclass(frozen=True)
class Lexicon:
    tokenizer: Tokenizer
    tokenizer_config: dict[str, Any]
    vectors: np.ndarray | None  # [tokens, width] float32; NaN where a token has none


def read_lexicon(options: PretrainOptions) -> Lexicon:
    words = None if options.vocab is None else read_word_list(options.vocab, options.encoding)
    matrix = None
    if options.vectors is not None:
        vectors = read_vectors(options.vectors, options.vectors_index, options.encoding, words)
        if words is None:
            words, matrix = _words_of_vectors(vectors, options), vectors.matrix
        elif vectors.words is None:
            matrix = _align_by_id(vectors.matrix, len(words), options)
        else:
            matrix = _align_by_word(vectors.matrix, vectors.words, words, options)
    if words is None:
        raise InputError("--codes needs to know which codes there are. Add --vocab, --vectors or both.")
    tokenizer = code_tokenizer(len(words), options.code_offset) if options.codes else word_tokenizer(words)
    if matrix is not None:
        after = tokenizer.get_vocab_size() - FIRST_WORD - len(matrix)
        matrix = np.pad(matrix, ((FIRST_WORD, after), (0, 0)), constant_values=np.nan)
    return Lexicon(tokenizer, word_tokenizer_config(tokenizer), matrix)


def _words_of_vectors(vectors: Vectors, options: PretrainOptions) -> list[str]:
    """Return the words or codes that the vectors stand for, when there is no --vocab."""
    words = vectors.words
    if not options.codes:
        if words is None:
            raise InputError(f"{options.vectors} has no words. Add --vocab; or --codes, if the text is integers.")
        if repeats := len(words) - len(set(words)):
            log.warning(f"{options.vectors}: {repeats:,} of the rows repeat an earlier word, and are never looked up.")
        return words
    codes = [str(options.code_offset + row) for row in range(len(vectors.matrix))]
    if words and words != codes and 2 * sum(map(str.isdecimal, words)) > len(words):
        raise InputError(
            f"{options.vectors} has numbers for words ({quote_names(words, 3)}), but --codes would take its rows for "
            f"{quote_names(codes, 3)}. Leave out --codes, and each number is looked up as a word; or add --vocab."
        )
    log.info(f"The rows of {options.vectors} are taken for the codes {codes[0]} to {codes[-1]}, in order.")
    return codes


def _align_by_id(matrix: np.ndarray, count: int, options: PretrainOptions) -> np.ndarray:
    """Check that the matrix has a row for each id, and drop any rows of special tokens."""
    if len(matrix) == count + FIRST_WORD:
        log.info(
            f"{options.vectors} has {FIRST_WORD} rows more than there are words. Its first {FIRST_WORD} are taken for "
            "the special tokens, and left out: those learn their vectors."
        )
        return matrix[FIRST_WORD:]
    if len(matrix) != count:
        raise InputError(
            f"{options.vectors} has {len(matrix):,} rows, and {options.vocab} has {count:,} words. Give the matrix "
            "that was made for these words, with one row for each in the order of their ids."
        )
    return matrix


def _align_by_word(
    matrix: np.ndarray, matrix_words: list[str], words: list[str], options: PretrainOptions
) -> np.ndarray:
    """Reorder the matrix to match `words`, with NaN for those that it lacks."""
    rows = {word: row for row, word in reversed(list(enumerate(matrix_words)))}  # the first of a repeated word
    if missing := [word for word in words if word not in rows]:
        lack = f"{options.vectors} lacks {len(missing):,} of the {len(words):,} words of {options.vocab}"
        if len(rows) < MIN_COVERED * len(words):
            raise InputError(f"{lack} ({quote_names(missing, 5)}). Give vectors for these words, in the same case.")
        log.warning(f"{lack} ({quote_names(missing, 5)}).")
    chosen = np.array([rows.get(word, -1) for word in words])
    aligned = matrix[chosen]
    aligned[chosen < 0] = np.nan
    return aligned
