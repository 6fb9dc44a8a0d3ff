"""From the files of a corpus to a stream of documents."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from bertsmith.data.columns import named, text_columns
from bertsmith.data.corpus_files import CorpusFile
from bertsmith.data.examples import announce, pick
from bertsmith.data.files import open_bytes, source_name
from bertsmith.data.header import fold
from bertsmith.data.lines import Line, numbered, open_text
from bertsmith.data.opening import Known, opened
from bertsmith.data.places import counted
from bertsmith.data.sentences import Sentence, blocks, one_a_line, split_sentences
from bertsmith.errors import InputError
from bertsmith.options import CorpusOptions, DataOptions

log = logging.getLogger(__name__)

LINE_BREAK = re.compile(r"\r\n?|\n")

Splitter = Callable[[Iterable[Line]], Iterator[Sentence]]


class Document(NamedTuple):
    """It may be larger than memory, so its sentences are a stream, to be read before the next document is taken."""

    file: CorpusFile
    unit: str  # what the numbers of its sentences count, for messages
    sentences: Iterator[Sentence]

    def where(self, number: int) -> str:
        return f"{source_name(self.file.path)}, {self.unit} {number}"


def documents(files: Iterable[CorpusFile], options: CorpusOptions) -> Iterator[Document]:
    split = one_a_line if options.sentences == "lines" else split_sentences
    for file in files:
        try:
            if file.path.stat().st_size:  # an export in shards may have empty ones
                yield from (_of_table if file.is_table else _of_text)(file, options, split)
        except InputError as error:
            if file.named:
                raise
            raise InputError(f"{error} If the file is no part of the corpus, move it out of the folder.") from None


def document_rule(file: CorpusFile, options: CorpusOptions) -> str:
    """What a document is in a text file."""
    return options.documents if options.documents != "auto" else "blocks" if file.named else "files"


def _of_text(file: CorpusFile, options: CorpusOptions, split: Splitter) -> Iterator[Document]:
    rule = document_rule(file, options)
    unit = "line" if "lines" in (rule, options.sentences) else "paragraph at line"
    with open_bytes(file.path) as binary, open_text(binary, options.encoding) as text:
        lines = numbered(text, str(file.path), wrap=options.sentences == "split")
        parts: dict[str, Iterable[Iterable[Line]]] = {
            "files": [lines],
            "blocks": blocks(lines),
            "lines": (line for _, line in groupby(one_a_line(lines), itemgetter(0))),
        }
        for part in parts[rule]:
            yield Document(file, unit, split(part))


def _of_table(file: CorpusFile, options: CorpusOptions, split: Splitter) -> Iterator[Document]:
    reading = DataOptions(text=options.text, no_header=options.no_header, encoding=options.encoding)
    # With no task named, a table of words and tags would be regrouped into sentences.
    with opened(file.path, reading, Known(task="classification"), labelled=False) as (table, reading, _):
        columns = text_columns(table, reading, None)
        announce(table, named(table, columns, None))
        header = None if options.no_header else list(map(fold, table.names))
        left_out = 0
        for number, cells in table.rows:
            text = "\n\n".join(pick(table, (number, cells), columns, ()))
            if not text.strip() or (header and len(text) < 100 and list(map(fold, cells)) == header):
                left_out += 1
            else:
                yield Document(file, table.unit, split([(number, line) for line in LINE_BREAK.split(text)]))
    if left_out:
        log.warning(f"{table.source}: left out {counted(left_out, 'row')} with an empty text or the header again.")
