"""Read a folder that has a folder for each class, and in those a file for each text."""

import logging
from collections.abc import Iterator
from pathlib import Path

from bertsmith.data.formats.files import Row, extension, open_bytes, open_text, read_text
from bertsmith.data.formats.header import quote_names
from bertsmith.data.formats.limits import MAX_CHARACTERS, too_long_error
from bertsmith.data.formats.table import Request, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
SPLITS = {"train", "training", "test", "testing", "dev", "val", "valid", "validation"}
UNLABELLED = ("unsup", "unlabelled", "unlabeled")  # the first is IMDB's
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".conll", ".conllu")


def read_folder(request: Request) -> Table:
    """Read the files in the order of their paths. Without classes, a folder of .txt files has texts to answer."""
    root = Path(request.path)
    entries = _entries(root)
    classes = [entry for entry in entries if entry.is_dir()]
    names = {each.name.lower() for each in classes}
    if "qrels" in names and any(each.name.lower().startswith("corpus.") for each in entries):
        raise InputError(f"{root} is a BEIR folder, which has no classes. Use it with an embedding model.")
    if names and (names <= SPLITS or {"train", "test"} <= names):
        raise InputError(f"{root} is a folder of splits ({quote_names(sorted(names))}). Give a folder or file in it.")
    files = [(file, folder.name) for folder in classes for file in _files(folder, ())]
    if not classes and not request.labelled and all(extension(each) == ".txt" for each in entries):
        files = [(file, "") for file in entries]
    if not files or (tables := [file for file, _ in files if extension(file) in TABLES]):
        held = f", and {tables[0]} is no plain text" if files else ""
        raise InputError(
            f"{root} is a folder{held}. Give a file in it, or put each text in a file, in its class's folder."
        )
    if classes and (loose := [each.name for each in entries if not each.is_dir()]):
        log.warning(f"{root}: left out the files that are in no class's folder ({quote_names(loose, 5)}).")

    def rows() -> Iterator[Row]:
        for number, (file, name) in enumerate(files, 1):
            label = "" if name.lower() in UNLABELLED else name
            yield number, [_read(file, request.options.encoding), label, file.relative_to(root).as_posix()]

    return Table(request.source, ["text", "label", "id"], *request.peek(rows()), unit="file")


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    return [each for each in entries if not each.name.startswith(".") and each.name.lower() not in SYSTEM_FILES]


def _files(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:
        raise InputError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for entry in _entries(folder):
        yield from _files(entry, (*ancestors, real)) if entry.is_dir() else [entry]


def _read(file: Path, encoding: str) -> str:
    if not file.is_file():
        raise InputError(f"{file} is no regular file. Remove it from the folder.")
    with open_bytes(file) as binary, open_text(binary, encoding) as text:
        content = read_text(text, MAX_CHARACTERS + 1, str(file))
    if len(content) > MAX_CHARACTERS:
        raise too_long_error(str(file))
    return content.removeprefix("\ufeff")
