"""Read a path or standard input as decompressed bytes, as text, and as numbered lines."""

import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO, TextIO, cast

from bertsmith.data.formats.limits import MAX_CHARACTERS, check_unpacked, too_long_error
from bertsmith.errors import InputError

STDIN = "standard input"
BLOCK = 1 << 20
# By extension: the magic bytes, what such a file is, and what to do when it has another name.
SIGNATURES = {
    ".gz": (rb"\x1f\x8b\x08", "compressed with gzip", "Unpack it, or add .gz to its name."),
    ".parquet": (rb"PAR1[\x00-\x08\x15-\x1f]", "a Parquet file", "End its name with .parquet."),
    ".xlsx": (rb"PK\x03\x04", "an Excel workbook or a zip archive", "End its name with .xlsx, or unpack it."),
    ".xls": (rb"\xd0\xcf\x11\xe0", "an old .xls workbook, or has a password", "Save it as .xlsx, without a password."),
    ".xz": (rb"\xfd7zXZ|BZh\d1AY&SY|\x28\xb5\x2f\xfd|7z\xbc\xaf", "compressed, but not with gzip", "Unpack it."),
}
# For rows that a caller gave in memory: the name that options and messages use, and the file that holds them.
IN_MEMORY_FILES: ContextVar[Mapping[str, str]] = ContextVar("in_memory_files", default=MappingProxyType({}))


@contextmanager
def use_in_memory_files(files: Mapping[str, str]) -> Iterator[None]:
    """Make the names of in-memory inputs resolve to the temporary files that hold their rows."""
    token = IN_MEMORY_FILES.set(files)
    try:
        yield
    finally:
        IN_MEMORY_FILES.reset(token)


def disk_path(path: str | Path) -> Path:
    """Return the file that holds an input: a temporary one for in-memory rows, and otherwise `path` itself."""
    return Path(IN_MEMORY_FILES.get().get(str(path), path))


def source_name(path: str | Path) -> str:
    """Return the name by which messages refer to an input."""
    names = {file: name for name, file in IN_MEMORY_FILES.get().items()} | {"-": STDIN}
    return names.get(str(path), str(path))


def extension(path: str | Path) -> str:
    """Return the extension of the contents: .csv for both a.csv and A.CSV.GZ."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: str | Path, *, any_zip: bool = False) -> Iterator[BinaryIO]:
    """Open a file or "-", decompress gzip, and check that the contents match the extension.

    With `any_zip`, a zip archive is accepted under any name, and is not taken for a misnamed workbook.
    """
    if str(path) == "-":
        # Bypass the buffer: Python aborts at exit if a thread that awaits input holds the buffer's lock.
        yield getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        return
    with ExitStack() as stack:
        try:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(Path(path).open("rb"))
            # Parquet files that use gzip inside are often named .parquet.gz.
            if Path(path).suffix.lower() == ".gz" and not _signature(file) == extension(path) == ".parquet":
                _check_gzip(file, path)
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            if not (any_zip and _signature(file) == ".xlsx"):
                _check_signature(file, path, extension(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
        yield cast(BinaryIO, file)


@contextmanager
def random_access(file: BinaryIO) -> Iterator[BinaryIO]:
    """Make a file cheap to seek in. A gzip stream seeks back by starting again, so it is copied to disk."""
    if not isinstance(file, gzip.GzipFile):
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy, BLOCK)
        copy.seek(0)
        yield copy


def _signature(file: io.BufferedReader | gzip.GzipFile) -> str | None:
    """Return the extension that the file's magic bytes indicate, if any."""
    start = file.peek(16)
    return next((name for name, (pattern, _, _) in SIGNATURES.items() if re.match(pattern, start)), None)


def _check_signature(file: io.BufferedReader | gzip.GzipFile, path: str | Path, expected: str) -> None:
    actual = _signature(file)
    if actual and not (actual == expected and actual in (".parquet", ".xlsx")):
        _, kind, remedy = SIGNATURES[actual]
        raise InputError(f"{path} is {kind}. {remedy}")
    if not actual and expected in (".parquet", ".xlsx"):
        raise _misnamed_error(file, path, expected)


def _check_gzip(file: io.BufferedReader | gzip.GzipFile, path: str | Path) -> None:
    """Decompress the file once and keep nothing, to find damage or a zip bomb before any row is used."""
    if _signature(file) != ".gz":
        raise _misnamed_error(file, path, ".gz")
    try:
        with gzip.GzipFile(fileobj=file) as unpacked:
            while unpacked.read(BLOCK):
                check_unpacked(unpacked.tell(), file.tell(), str(path))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise damaged_file_error(str(path), "gzip", error) from None
    file.seek(0)


def _misnamed_error(file: io.BufferedReader | gzip.GzipFile, path: str | Path, expected: str) -> InputError:
    if not file.peek(1):
        return InputError(f"{path} is empty. Give a file with one example a row.")
    return InputError(f"{path} is not a {expected} file, despite its name. Give it the extension of its real format.")


def damaged_file_error(source: str, kind: str, error: BaseException) -> InputError:
    """Make the error for a file that its format's library could not read."""
    cause = " ".join(str(error).split())[:200].rstrip(".")
    return InputError(f"{source} is a damaged or incomplete {kind} file ({cause}). Save or download it again.")


ENCODING_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16."

Line = tuple[int, str]  # its number from 1, and its text with the line break
Row = tuple[int, list[str]]  # the number of its first line, and its cells


@contextmanager
def open_text(binary: BinaryIO, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """Decode a binary file, and leave it open afterwards."""
    try:
        file = io.TextIOWrapper(binary, encoding, newline=newline)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not known. Usual ones are utf-8, cp1252 and utf-16.") from None
    try:
        yield file
    finally:
        file.detach()  # or the wrapper would close standard input


def numbered_lines(file: TextIO, source: str, *, wrap: bool = False) -> Iterator[Line]:
    """Yield each line with its number. With `wrap`, a line that is too long comes in parts that share the number."""
    number, rest = 1, ""
    try:
        while line := rest + file.readline(MAX_CHARACTERS + 1 - len(rest)):
            if "\0" in line:
                raise _nul_error(file, f"{source}, line {number}")
            rest = ""
            if len(line) > MAX_CHARACTERS and not line.endswith("\n"):
                if not wrap:
                    raise too_long_error(f"{source}, line {number}")
                # Cut before the last word, so that what is left is no blank line.
                cut = line.rstrip().rfind(" ") + 1 or MAX_CHARACTERS
                line, rest = line[:cut], line[cut:]
            yield number, line.removeprefix("\ufeff")  # on any line, because files get concatenated
            number += not rest
    except UnicodeError:
        raise _decoding_error(file, source) from None


def join_at_lone_cr(lines: Iterator[Line], source: str) -> Iterator[Line]:
    """End lines only at LF, as `wc -l` does, and make a lone CR a space. `lines` are read with newline="".

    Text without any LF, as old Mac programs save it, has its lines ended by CR.
    """
    number, size = 1, 0
    parts: list[str] = []
    for _, part in lines:
        parts.append(part)
        size += len(part)
        if part.endswith("\n"):
            yield number, "".join(parts).replace("\r\n", "\n").replace("\r", " ")
            number, size, parts = number + 1, 0, []
        elif size > MAX_CHARACTERS:
            break
    if number == 1:
        for at, line in chain(enumerate(parts, 1), lines):
            yield at, line.replace("\r\n", "\n").replace("\r", "\n")
    elif size > MAX_CHARACTERS:
        raise too_long_error(f"{source}, line {number}")
    elif parts:
        yield number, "".join(parts).replace("\r", " ")


def read_text(file: TextIO, characters: int, source: str) -> str:
    """Read the next block of a file whose lines may be of any length."""
    try:
        text = file.read(characters)
    except UnicodeError:
        raise _decoding_error(file, source) from None
    if "\0" in text:
        raise _nul_error(file, source)
    return text


def _nul_error(file: TextIO, where: str) -> InputError:
    """Make the error for a NUL byte, which is how UTF-16 without a byte-order mark shows when read as UTF-8."""
    return InputError(f"{where} has a NUL byte, which {file.encoding} text does not. {ENCODING_REMEDY}")


def _decoding_error(file: TextIO, source: str) -> InputError:
    return InputError(f"{source} is not {file.encoding} text. {ENCODING_REMEDY}")
