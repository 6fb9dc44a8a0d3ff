"""A corpus: its files, how they are read, and its fingerprint."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from bertsmith.choices import Location
from bertsmith.data.formats.files import extension
from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import CorpusOptions
from bertsmith.pretraining.corpus.documents import Document, document_rule, documents
from bertsmith.pretraining.corpus.files import CorpusFile, corpus_files

log = logging.getLogger(__name__)

RUN_OF_CODES = re.compile(r"(?:[^\s,]+[\s,]*){1,8}")


@dataclass(frozen=True)
class Corpus:
    name: str
    fingerprint: str  # of the contents and of how they are read, not of paths or times
    options: CorpusOptions = field(repr=False)
    files: Sequence[CorpusFile] = field(repr=False)
    stamps: Sequence[tuple[int, int]] = field(repr=False)  # each file's size and time, when it was hashed
    codes: bool = False

    @staticmethod
    def of(
        locations: Sequence[Location], options: CorpusOptions, *, codes: bool = False, without: Set[Path] = frozenset()
    ) -> "Corpus":
        """List and hash the files at `locations`, except those whose resolved paths are in `without`."""
        options = replace(options, sentences="lines") if codes else options
        all_files = corpus_files(locations)
        files = [file for file in all_files if not without or file.path.resolve() not in without]
        name = f"{locations[0]}" + (f" and {len(locations) - 1:,} more" if len(locations) > 1 else "")
        if all_files and not files:
            raise all_held_out_error(name)
        if len(files) < len(all_files):
            log.info(f"{name}: left out {format_count(len(all_files) - len(files), 'file')} of --eval and --test.")
        stamps = [_stamp(file.path) for file in files]
        if not any(size for size, _ in stamps):
            raise no_text_error(name)
        if as_list(options.text) and not any(file.is_table for file in files):
            log.warning(f"{name} is read as plain text, and --text is not used. A table's name ends in .csv or .tsv.")
        digest = hashlib.sha256(json.dumps([options.encoding, "codes" if codes else options.sentences]).encode())
        for file in files:
            as_table = [extension(file.path), as_list(options.text), options.no_header]
            reading = as_table if file.is_table else document_rule(file, options)
            digest.update(json.dumps([reading, hash_file(file.path)]).encode())
        return Corpus(name, digest.hexdigest(), options, files, stamps, codes)

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return sum(size for size, _ in self.stamps)

    def documents(self) -> Iterator[Document]:
        """Stream the documents, and fail at the end if a file changed meanwhile."""
        stream = documents(self.files, self.options)
        yield from map(_split_codes, stream) if self.codes else stream
        # What is made from them is kept under the fingerprint, and would be reused for the wrong text.
        for file, stamp in zip(self.files, self.stamps, strict=True):
            if _stamp(file.path) != stamp:
                raise InputError(f"{file.path} changed while it was read. Run the command again.")


def _split_codes(note: Document) -> Document:
    """Cut a coded note into short runs in place of sentences, since two-segment objectives need boundaries."""
    return note._replace(sentences=((line, run) for line, text in note.sentences for run in RUN_OF_CODES.findall(text)))


def no_text_error(name: str) -> InputError:
    return InputError(f"{name} has no text. Give text files, tables of texts, or folders of them.")


def all_held_out_error(name: str) -> InputError:
    return InputError(
        f"All of {name} is also in --eval or --test, so nothing is left to train on. "
        "Give other text there, or leave them out to have a part held out."
    )


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
