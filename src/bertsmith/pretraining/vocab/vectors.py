"""Reads word vectors. The first bytes tell the format, since these files go by all sorts of names."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.formats.files import numbered_lines, open_bytes, open_text, random_access
from bertsmith.errors import InputError
from bertsmith.pretraining.vocab.pickles import PICKLE, pickle_error
from bertsmith.pretraining.vocab.vector_arrays import NPY, ZIP, read_arrays, single_matrix_error
from bertsmith.pretraining.vocab.vector_lines import read_vector_lines

# A line of counts and then bytes that no text has; or fastText's magic number.
BINARY = re.compile(rb"\d+ \d+ ?\r?\n.*[\x00-\x08]|\xba\x16\x4f\x2f", re.DOTALL)


@dataclass(frozen=True)
class Vectors:
    matrix: np.ndarray  # [words, width] float32, finite
    words: list[str] | None  # in the file's order, repeats included; without them, row i is the word with id i


def read_vectors(path: Location, index: int | None, encoding: str, keep: Collection[str] | None = None) -> Vectors:
    """Read a file of word vectors. If it has words, return only those in `keep`."""
    source, kept = str(path), None if keep is None else set(keep)
    if source == "-" or (Path(path).exists() and not Path(path).is_file()):
        raise InputError(f"--vectors {path} is not a file. Give the path of one.")
    with open_bytes(path, any_zip=True) as file:
        start = file.read(1024)
        file.seek(0)
        if PICKLE.match(start):
            raise pickle_error(source, start)
        if BINARY.match(start):
            raise InputError(
                f"{source} is a binary word2vec or fastText file. Give the text form: fastText's .vec file, or what "
                "word2vec writes with -binary 0, or gensim with save_word2vec_format(path, binary=False)."
            )
        if start.startswith((NPY, ZIP)):
            with random_access(file) as whole:
                matrix, words = read_arrays(whole, source, index, encoding)
            if words is None or kept is None:
                return Vectors(matrix, words)
            rows = [row for row, word in enumerate(words) if word in kept]
            return Vectors(matrix[rows], [words[row] for row in rows])
        if index is not None:
            raise single_matrix_error(source)
        with open_text(file, encoding) as text:
            return Vectors(*read_vector_lines(numbered_lines(text, source), source, kept))
