"""Choose the reader for a file. A format is one function, and one entry in a table at the end of this file."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, TextIO

from bertsmith.data.annotations.conllu import looks_like_conllu, read_conllu
from bertsmith.data.annotations.fasttext import looks_like_fasttext, read_fasttext
from bertsmith.data.annotations.folders import read_folder
from bertsmith.data.formats.conll import looks_like_conll, read_conll
from bertsmith.data.formats.files import (
    IN_MEMORY_FILES,
    Line,
    disk_path,
    extension,
    join_at_lone_cr,
    numbered_lines,
    open_bytes,
    open_text,
    random_access,
)
from bertsmith.data.formats.header import DELIMITERS, MAX_TITLE_LINES
from bertsmith.data.formats.json.array import read_json
from bertsmith.data.formats.json.records import read_json_lines_file
from bertsmith.data.formats.standard_input import read_standard_input
from bertsmith.data.formats.table import Request, Table
from bertsmith.data.formats.text_tables import (
    find_labelled_reader,
    has_header,
    looks_like_trec,
    read_delimited,
    read_plain,
    read_trec,
)
from bertsmith.data.schema.reshaping import has_a_word_a_row
from bertsmith.errors import InputError
from bertsmith.installation import require_pyarrow

Reader = Callable[[Iterator[Line], Request], Table]


@contextmanager
def open_table(request: Request, reader: Reader | None = None) -> Iterator[Table]:
    """Open a file of any format as a table.

    `reader` overrides how lines of text are read. JSON, Parquet and xlsx files state their own structure.
    """
    if request.source in IN_MEMORY_FILES.get():
        with disk_path(request.path).open(encoding="utf-8") as records:  # --encoding is for the caller's files
            yield replace(read_json_lines_file(records, request), unit="row")
        return
    if Path(request.path).is_dir():
        if reader:
            raise InputError(f"{request.path} is a folder. Give a file in it.")
        yield read_folder(request)
        return
    suffix = extension(request.path)
    with open_bytes(request.path) as binary:
        if suffix in BINARY_FORMATS:
            with random_access(binary) as file:
                yield BINARY_FORMATS[suffix](file, request)
            return
        default_reader = read_standard_input if str(request.path) == "-" else LINE_FORMATS.get(suffix, _read_unknown)
        # Where a line may be a whole row, nothing would show that a stray CR had made two of it.
        by_line = default_reader in (read_standard_input, _read_txt)
        with open_text(binary, request.options.encoding, newline="" if by_line else None) as text:
            if suffix in JSON_FORMATS:
                yield JSON_FORMATS[suffix](text, request)
                return
            lines = numbered_lines(text, request.source)
            lines = join_at_lone_cr(lines, request.source) if by_line else lines
            yield (reader or default_reader)(lines, request)


def _read_parquet(file: BinaryIO, request: Request) -> Table:
    require_pyarrow(request.source)
    from bertsmith.data.formats.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(file, request)


def _read_workbook(file: BinaryIO, request: Request) -> Table:
    from bertsmith.data.formats.xlsx import read_workbook

    return read_workbook(file, request)


def _read_rasa(lines: Iterator[Line], request: Request) -> Table:
    from bertsmith.data.annotations.rasa import read_rasa  # prediction need not import yaml

    return read_rasa(lines, request)


def _read_columns(lines: Iterator[Line], request: Request) -> Table:
    """Read a file that is named as CoNLL, as treebanks often are."""
    head, lines = _peek_texts(lines, request)
    return (read_conllu if _is_treebank(head, request) else read_conll)(lines, request)


def _read_separated(lines: Iterator[Line], request: Request, delimiters: str) -> Table:
    head, lines = _peek_texts(lines, request)
    if all(re.match(r"__label__[^\s,;]+ |\s*$", line) for line in head) and looks_like_fasttext(head):
        return read_fasttext(lines, request)
    return read_conll(lines, request) if _is_conll(head, request) else read_delimited(lines, request, delimiters)


def _read_txt(lines: Iterator[Line], request: Request) -> Table:
    """Read a .txt file as fastText, CoNLL, TREC, a table or one text a line, by what its first lines look like."""
    head, lines = _peek_texts(lines, request)
    if reader := _recognize(head, request):
        return reader(lines, request)
    # Tags need not be those of entities; but a tagger is also compressed on plain sentences.
    widths = {len(line.split()) for line in head if line.strip() and not line.startswith(("#", "-DOCSTART-"))}
    in_columns = request.options.task or len(widths) == 1
    if _is_conll(head, request) or (request.tagging and request.labelled and in_columns):
        return read_conll(lines, request)
    if request.labelled and looks_like_trec(head):
        return read_trec(lines, request)
    if (request.labelled or request.trained_headerless) and (reader := find_labelled_reader(head, request)):
        return reader(lines, request)
    if request.labelled and request.options.label is not None:
        return read_delimited(lines, request, DELIMITERS)
    return read_plain(lines, request)


def _read_unknown(lines: Iterator[Line], request: Request) -> Table:
    """Read a file with an unknown extension as CoNLL or TREC, which are published under all sorts of names."""
    formats = ", ".join(dict.fromkeys([".csv", ".tsv", *JSON_FORMATS, *BINARY_FORMATS, *LINE_FORMATS]))
    unsupported = f"{request.source} is not in a supported format. Save it as one of {formats}."
    try:
        head, lines = _peek_texts(lines, request)
    except InputError as error:
        raise InputError(f"{unsupported} If it is a CoNLL or TREC file: {error}") from None
    if reader := _recognize(head, request):
        return reader(lines, request)
    if _is_conll(head, request) or (request.tagging and request.labelled):
        return read_conll(lines, request)
    if looks_like_trec(head):
        return read_trec(lines, request)
    if reader := find_labelled_reader(head, request):
        return reader(lines, request)
    raise InputError(unsupported)


def _recognize(head: Sequence[str], request: Request) -> Reader | None:
    """Return the reader of a format that no other can be taken for."""
    if looks_like_fasttext(head) and not has_header(head, request):
        return read_fasttext
    return read_conllu if _is_treebank(head, request) else None


def _is_treebank(head: Sequence[str], request: Request) -> bool:
    """Tell whether these are CoNLL-U's columns, and none of them was filled with the tags of entities."""
    return request.tagging is not False and looks_like_conllu(head) and not looks_like_conll(head, None)


def _is_conll(head: Sequence[str], request: Request) -> bool:
    label = request.options.label
    if any(has_a_word_a_row(re.split(r'[,;\t"]', line)) for line in head[: MAX_TITLE_LINES + 1]):
        return False
    return request.tagging is not False and looks_like_conll(head, None if label is None else str(label))


def _peek_texts(lines: Iterator[Line], request: Request) -> tuple[list[str], Iterator[Line]]:
    head, lines = request.peek(lines)
    return [text for _, text in head], lines


LINE_FORMATS: dict[str, Reader] = {
    ".csv": partial(_read_separated, delimiters=",;\t|"),
    ".tsv": partial(_read_separated, delimiters="\t"),
    ".txt": _read_txt,
    ".label": read_trec,
    **dict.fromkeys([".conll", ".bio", ".iob", ".iob2", ".bmes"], _read_columns),
    **dict.fromkeys([".conllu", ".conllup"], read_conllu),
    **dict.fromkeys([".yml", ".yaml"], _read_rasa),
}
JSON_FORMATS: dict[str, Callable[[TextIO, Request], Table]] = {
    ".jsonl": read_json_lines_file,
    ".ndjson": read_json_lines_file,
    ".json": read_json,
}
BINARY_FORMATS: dict[str, Callable[[BinaryIO, Request], Table]] = {".parquet": _read_parquet, ".xlsx": _read_workbook}
