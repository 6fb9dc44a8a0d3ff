"""Finds the files of a corpus."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bertsmith.choices import Location
from bertsmith.data.formats.files import disk_path, extension
from bertsmith.data.formats.header import quote_names
from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

TEXT_TYPES = (".txt", ".raw", ".md", ".text", ".tokens")
TABLE_TYPES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
HIDDEN = (".", "~$")  # the second is Excel's mark of an open workbook


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    named: bool  # by the user; else it was found in a folder

    @property
    def is_table(self) -> bool:
        return extension(self.path) in TABLE_TYPES


def corpus_files(locations: Sequence[Location]) -> list[CorpusFile]:
    """List the named files, and the text files and tables in the named folders."""
    if not locations:
        raise InputError("No corpus is given. Name text files, tables of texts, or folders of them.")
    return [file for location in locations for file in _files(location)]


def _files(location: Location) -> list[CorpusFile]:
    path = disk_path(location)
    try:
        if str(location) == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
            raise InputError(
                f"A corpus is read more than once, so it cannot be standard input or a pipe ({location}). "
                "Save it as a file."
            )
        if not location or not path.exists():
            raise InputError(f"There is no file or folder {location}. Check the path.")
        return [CorpusFile(path, named=True)] if path.is_file() else _in_folder(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None


def _in_folder(folder: Path) -> list[CorpusFile]:
    files, skipped = [], []
    for path in _walk(folder, frozenset()):
        if path.is_file() and extension(path) in ("", *TEXT_TYPES, *TABLE_TYPES):
            files.append(CorpusFile(path, named=False))
        else:
            skipped.append(str(path.relative_to(folder)))
    if not files:
        raise InputError(
            f"{folder} has no text file ({', '.join(TEXT_TYPES)}) and no table ({', '.join(TABLE_TYPES)}). "
            "Give another folder, or name the files themselves."
        )
    if skipped:
        log.warning(
            f"{folder}: left out {format_count(len(skipped), 'file')} of unknown type ({quote_names(skipped, 5)}). "
            "To read one as text, name it."
        )
    return files


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield a folder's files in order. Follow links, but not back into a folder that is being walked."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):  # Windows would sort paths without their case
        if not path.name.startswith(HIDDEN):
            yield from _walk(path, ancestors | {real}) if path.is_dir() else [path]
