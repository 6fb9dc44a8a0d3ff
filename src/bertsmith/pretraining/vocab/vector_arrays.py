"""Reads word vectors from .npy and .npz files.

numpy parses the headers. The values are read here, since `numpy.load` allocates whatever a header promises, and
reads all of a stack in an archive.
"""

import io
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np

from bertsmith.data.formats.files import BLOCK, damaged_file_error
from bertsmith.data.formats.header import quote_names
from bertsmith.data.formats.limits import MAX_COLUMNS, MAX_RATIO, MAX_WORDS, allowed_bytes
from bertsmith.errors import InputError
from bertsmith.pretraining.vocab.pickles import CONVERT_ARCHIVE, CONVERT_ARRAY, CONVERT_TENSOR, conversion_error

NPY, ZIP = b"\x93NUMPY", b"PK\x03\x04"
HEADER_BYTES = 4096
SPECIAL_ROWS = 4  # a matrix may have rows for the special tokens too
# zipfile raises RuntimeError for a password. A header is a Python literal, and fails in all the ways that those do.
READ_ERRORS = (
    BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError,
    ValueError, TypeError, LookupError, SyntaxError, TokenError,
)  # fmt: skip

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class _Array:
    name: str
    open: Opener
    offset: int  # of the values
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def matrices(self) -> int:
        numeric = self.dtype.kind in "fiu" and len(self.shape) in (2, 3) and all(self.shape)
        return math.prod(self.shape[:-2]) if numeric else 0


def read_arrays(file: IO[bytes], source: str, index: int | None, encoding: str) -> tuple[np.ndarray, list[str] | None]:
    """Read the matrix that `index` chooses, and the words if the file has any."""
    zipped = file.read(len(ZIP)) == ZIP
    try:
        size = file.seek(0, io.SEEK_END)
        arrays = _list_arrays(ZipFile(file), source) if zipped else [_read_header("", lambda: nullcontext(file), size)]
        if any(each.dtype.hasobject for each in arrays):
            raise conversion_error(source, CONVERT_ARCHIVE if zipped else CONVERT_ARRAY)
        matrix = _read_matrix(*_choose_matrix(arrays, source, index), source)
        return matrix, _read_words(arrays, len(matrix), source, encoding)
    except InputError:
        raise
    except READ_ERRORS as error:
        raise damaged_file_error(source, ".npz" if zipped else ".npy", error) from None


def single_matrix_error(source: str) -> InputError:
    return InputError(f"{source} holds a single matrix. Leave out --vectors-index.")


def _list_arrays(archive: ZipFile, source: str) -> list[_Array]:
    members = archive.infolist()
    if any(each.filename.endswith("/data.pkl") for each in members):
        raise conversion_error(source, CONVERT_TENSOR)
    members = [each for each in members if each.filename.endswith(".npy")]
    # zipfile unpacks the other methods with no bound on memory.
    if not members or any(each.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for each in members):
        raise InputError(f"{source} is a zip archive, but not one that numpy wrote. Unpack it, and give a file in it.")
    if sum(each.file_size for each in members) > allowed_bytes(Path(source).stat().st_size):
        raise InputError(
            f"{source} unpacks to more than {MAX_RATIO} times its size, as a zip bomb does. If you trust it, save it "
            "without compression."
        )
    return [_read_header(each.filename[:-4], partial(archive.open, each), each.file_size) for each in members]


def _read_header(name: str, opener: Opener, size: int) -> _Array:
    with opener() as file:
        file.seek(0)
        start = io.BytesIO(file.read(HEADER_BYTES))
    short = np.lib.format.read_magic(start) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0)(
        start
    )
    if not dtype.hasobject and (min(shape, default=0) < 0 or start.tell() + math.prod(shape) * dtype.itemsize > size):
        raise ValueError(f"its {size:,} bytes cannot hold the shape {shape}")
    return _Array(name, opener, start.tell(), shape, fortran, dtype)


def _choose_matrix(arrays: Sequence[_Array], source: str, index: int | None) -> tuple[_Array, int]:
    """Return the array that holds matrix `index`, and the matrix's index within it."""
    numeric = [each for each in arrays if each.matrices]
    if not numeric:
        actual = quote_names(f"{each.dtype.name} {list(each.shape)}" for each in arrays)
        raise InputError(f"{source} holds {actual}. Save numbers as [words, width], or a stack as [n, words, width].")
    if len(numeric) == 1 and len(numeric[0].shape) == 2:
        if index is not None:
            raise single_matrix_error(source)
        return numeric[0], 0
    total = 0
    for each in numeric:
        if index is not None and 0 <= index - total < each.matrices:
            return each, index - total
        total += each.matrices
    content = (
        f"the matrices {quote_names(each.name for each in numeric)}" if len(numeric) > 1 else "a stack of matrices"
    )
    raise InputError(f"{source} holds {content}. Choose one with --vectors-index, from 0 to {total - 1}.")


def _read_matrix(array: _Array, index: int, source: str) -> np.ndarray:
    rows, width = array.shape[-2:]
    if rows > MAX_WORDS + SPECIAL_ROWS or width > MAX_COLUMNS:
        raise InputError(
            f"{source} has {rows:,} rows of {width:,} numbers. Save at most {MAX_WORDS:,} words, one a row, of at most "
            f"{MAX_COLUMNS:,} numbers."
        )
    # In Fortran's order, the matrices of a stack are interleaved.
    step, skipped, first = (array.matrices, 0, index) if array.fortran else (1, index * rows * width, 0)
    values, item = np.empty(rows * width, np.float32), array.dtype.itemsize
    block = max(1, BLOCK // (step * item))
    with array.open() as file, np.errstate(over="ignore", invalid="ignore"):
        file.seek(array.offset + skipped * item)
        for start in range(0, len(values), block):
            part = values[start : start + block]
            part[:] = np.frombuffer(file.read(len(part) * step * item), array.dtype, len(part) * step)[first::step]
    matrix = np.ascontiguousarray(values.reshape((rows, width), order="F" if array.fortran else "C"))
    if not (check_finite := np.isfinite(matrix).all(1)).all():
        raise InputError(f"{source}, row {check_finite.argmin()} (from 0): a number is not finite. Replace it.")
    return matrix


def _read_words(arrays: Sequence[_Array], rows: int, source: str, encoding: str) -> list[str] | None:
    lists = [each for each in arrays if each.dtype.kind in "US" and len(each.shape) == 1]
    if not lists:
        return None
    if len(fitting := [each for each in lists if each.shape == (rows,)]) != 1:
        raise InputError(
            f"{source} has strings in {quote_names(each.name for each in lists)}. Keep one such array, "
            f"with a word for each of the {rows:,} rows, or none."
        )
    array = fitting[0]
    codec = encoding if array.dtype.kind == "S" else "utf-32-be" if array.dtype.str[0] == ">" else "utf-32-le"
    with array.open() as file:
        file.seek(array.offset)
        try:
            return [file.read(array.dtype.itemsize).decode(codec).rstrip("\0") for _ in range(rows)]
        except UnicodeError:
            raise InputError(f"{source}: {array.name!r} is not {codec} text. Save the words as str.") from None
