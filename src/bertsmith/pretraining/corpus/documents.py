"""Reads the files of a corpus as a stream of documents, and splits their lines into sentences."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple

from sentencex import segment

from bertsmith.data.examples import log_columns
from bertsmith.data.formats.files import Line, numbered_lines, open_bytes, open_text, source_name
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.table import format_count
from bertsmith.data.schema.columns import named, text_columns
from bertsmith.data.schema.opening import Schema, open_with_schema
from bertsmith.data.schema.text_cells import pick_texts, rejoin_spilled
from bertsmith.errors import InputError
from bertsmith.options import CorpusOptions, DataOptions
from bertsmith.pretraining.corpus.files import CorpusFile
from bertsmith.registry import DEFAULT_TASK

log = logging.getLogger(__name__)

# The library's time is quadratic in text without spaces, and it ends no sentence between two quotation marks,
# however far apart. So it is given this many characters at a time, and no sentence is longer.
WINDOW = 4000
LANGUAGE = "en"  # chooses the abbreviations; the full stops of all scripts are known

Sentence = tuple[int, str]  # the number of its line, or of its paragraph's first, and its text


def split_lines(lines: Iterable[Line]) -> Iterator[Sentence]:
    """Take each non-blank line as a sentence."""
    return ((number, text) for number, line in lines if (text := line.strip()))


def split_sentences(lines: Iterable[Line]) -> Iterator[Sentence]:
    """Split paragraphs into sentences. A blank line ends one, a line break does not, and white space is collapsed."""
    for block in blocks(lines):
        number, first = next(block)
        for sentence in _split(chain([first], (line for _, line in block))):
            if text := sentence.strip():
                yield number, text


def blocks(lines: Iterable[Line]) -> Iterator[Iterator[Line]]:
    """Group the lines into paragraphs. Each must be read before the next is taken."""
    return (block for filled, block in groupby(lines, lambda line: bool(line[1].strip())) if filled)


def _split(paragraph: Iterable[str]) -> Iterator[str]:
    text = ""
    for line in paragraph:
        text += " ".join(line.split()) + " "
        start = 0
        while len(text) - start > WINDOW:
            window = text[start : start + WINDOW]
            # The last sentence may go on beyond the window.
            finished = segment(LANGUAGE, window)[:-1] or [window[: window.rfind(" ") + 1] or window]
            yield from finished
            start += sum(map(len, finished))
        text = text[start:]
    yield from segment(LANGUAGE, text)


LINE_BREAK = re.compile(r"\r\n?|\n")

Splitter = Callable[[Iterable[Line]], Iterator[Sentence]]


class Document(NamedTuple):
    """A stream of sentences, since it may not fit into memory. Read it before taking the next document."""

    file: CorpusFile
    unit: str  # what the numbers of its sentences count, for messages
    sentences: Iterator[Sentence]

    def where(self, number: int) -> str:
        return f"{source_name(self.file.path)}, {self.unit} {number}"


def documents(files: Iterable[CorpusFile], options: CorpusOptions) -> Iterator[Document]:
    """Stream the documents of text files and tables."""
    split = split_lines if options.sentences == "lines" else split_sentences
    for file in files:
        try:
            if file.path.stat().st_size:  # an export in shards may have empty ones
                yield from (_table_documents if file.is_table else _text_documents)(file, options, split)
        except InputError as error:
            if file.named:
                raise
            raise InputError(f"{error} If the file is no part of the corpus, move it out of the folder.") from None


def document_rule(file: CorpusFile, options: CorpusOptions) -> str:
    """Say what a document is in a text file: a line, a block of lines, or the file."""
    return options.documents if options.documents != "auto" else "blocks" if file.named else "files"


def _text_documents(file: CorpusFile, options: CorpusOptions, split: Splitter) -> Iterator[Document]:
    rule = document_rule(file, options)
    unit = "line" if "lines" in (rule, options.sentences) else "paragraph at line"
    with open_bytes(file.path) as binary, open_text(binary, options.encoding) as text:
        lines = numbered_lines(text, str(file.path), wrap=options.sentences == "split")
        parts: dict[str, Iterable[Iterable[Line]]] = {
            "files": [lines],
            "blocks": blocks(lines),
            "lines": (line for _, line in groupby(split_lines(lines), itemgetter(0))),
        }
        for part in parts[rule]:
            yield Document(file, unit, split(part))


def _table_documents(file: CorpusFile, options: CorpusOptions, split: Splitter) -> Iterator[Document]:
    reading = DataOptions(text=options.text, no_header=options.no_header, encoding=options.encoding)
    # With no task named, a table of words and tags would be regrouped into sentences.
    with open_with_schema(file.path, reading, Schema(task=DEFAULT_TASK), labelled=False) as (table, reading, _):
        columns = text_columns(table, reading, None)
        log_columns(table, named(table, columns, None))
        header = None if table.headerless else list(map(fold, table.names))
        left_out = 0
        for number, cells in rejoin_spilled(table, columns).rows:
            text = "\n\n".join(pick_texts(table, (number, cells), columns))
            if not text.strip() or (header and len(text) < 100 and list(map(fold, cells)) == header):
                left_out += 1
            else:
                yield Document(file, table.unit, split([(number, line) for line in LINE_BREAK.split(text)]))
    if left_out:
        log.warning(f"{table.source}: left out {format_count(left_out, 'row')} with an empty text or the header again.")
