"""Rows in memory where a verb takes DATA. They wait in a temporary file, and every process reads them as a file."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bertsmith.data.corpus_files import TABLE_TYPES, TEXT_TYPES
from bertsmith.data.files import extension, standing_for
from bertsmith.data.records import write_records
from bertsmith.data.table import SAMPLE_ROWS
from bertsmith.runtime.files import explaining_full_disk

ONE, SEVERAL = ("data", "test", "unlabelled"), ("eval", "corpus")


def named_rows(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Iterable[Any]]]:
    """The keywords with a name in place of any rows, and the rows of each name."""
    rows: dict[str, Iterable[Any]] = {}

    def named(value: Any, role: str) -> Any:
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | os.PathLike | io.IOBase):
            return value  # a path, or for the options to refuse
        rows[name := f"{role} (in memory)"] = value
        return name

    keywords = dict(given)
    for option in given.keys() & {*ONE, *SEVERAL}:
        if option in SEVERAL and _are_several(given[option], may_be_texts="corpus" in given):
            keywords[option] = [named(each, f"{option} {at}") for at, each in enumerate(given[option], 1)]
        else:
            keywords[option] = named(given[option], option)
    return keywords, rows


@contextmanager
def as_files(rows: Mapping[str, Iterable[Any]]) -> Iterator[None]:
    if not rows:
        yield
        return
    with TemporaryDirectory(prefix="bertsmith-") as folder:  # which only this user can open
        files = {name: Path(folder, f"{at}.jsonl") for at, name in enumerate(rows)}
        for name, path in files.items():
            with explaining_full_disk(path):
                write_records(rows[name], path, name)
        with standing_for({name: str(path) for name, path in files.items()}):
            yield


def _are_several(value: Any, *, may_be_texts: bool) -> bool:
    """Whether this is a list of inputs, and not one input's list of rows."""
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        return False
    first = [value[at] for at in range(min(len(value), SAMPLE_ROWS))]
    if first and isinstance(first[0], Mapping):
        return False
    strings = [each for each in first if isinstance(each, str) and each.strip()]
    inputs = any(isinstance(each, os.PathLike | Iterable) and not isinstance(each, str) for each in first)
    return inputs or not may_be_texts or 2 * sum(map(_looks_like_path, strings)) >= len(strings)


def _looks_like_path(text: str) -> bool:
    """A mistyped path must not be trained on as a text."""
    one_word = text.isascii() and len(text.split()) == 1
    exists = os.path.exists(text)  # noqa: PTH110 - Path.exists raises for a long text
    return exists or one_word or extension(text) in (*TEXT_TYPES, *TABLE_TYPES)
