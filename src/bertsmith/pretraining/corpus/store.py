"""A tokenized corpus on disk: its format, and reading it. Each array is a raw little-endian NAME.bin."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np

from bertsmith.errors import InputError
from bertsmith.inference.files import read_json, refuse_newer, write_json
from bertsmith.pretraining.corpus.cache import DamagedError

FORMAT_VERSION = 1
DESCRIPTION = "store.json"
CAPITAL, WORD_START = 1, 2  # bits of `flags`


@dataclass(frozen=True)
class StoreSizes:
    """The counts in store.json, from which the length of every array follows."""

    vocabulary: int
    documents: int
    sentences: int
    tokens: int
    terms: int  # the distinct pieces of each document, summed

    def arrays(self) -> dict[str, tuple[str, int]]:
        """Return the dtype and length of each array, by name."""
        id_type = "<u2" if self.vocabulary <= 2**16 else "<u4"
        return {
            "ids": (id_type, self.tokens),
            "flags": ("u1", self.tokens),
            "sentences": ("<i8", self.sentences + 1),
            "documents": ("<i8", self.documents + 1),
            "counts": ("<i8", self.vocabulary),
            "idf": ("<f8", self.vocabulary),
            "term_offsets": ("<i8", self.documents + 1),
            "terms": (id_type, self.terms),
            "term_counts": ("<u4", self.terms),
        }


class Store:
    """A tokenized corpus as read-only memory maps, which all processes on a machine share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        arrays = {name: _memmap(array_file(folder, name), *form) for name, form in _read_sizes(folder).arrays().items()}
        self.ids = arrays["ids"]  # [tokens], without special tokens
        self.flags = arrays["flags"]  # [tokens]
        self.sentences = arrays["sentences"]  # [sentences + 1] offsets into `ids`; none is empty
        self.documents = arrays["documents"]  # [documents + 1] offsets into `sentences`; none is empty
        self.counts = arrays["counts"]  # [vocabulary] occurrences in the corpus
        self.idf = arrays["idf"]  # [vocabulary] ln(documents / documents with the piece), or 0 if there is none
        self._term_offsets = arrays["term_offsets"]
        self._terms = arrays["terms"]
        self._term_counts = arrays["term_counts"]

    def term_counts(self, document: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a document's distinct tokens, sorted, and the count of each."""
        span = slice(self._term_offsets[document], self._term_offsets[document + 1])
        return self._terms[span], self._term_counts[span]


def array_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"


def write_sizes(folder: Path, sizes: StoreSizes) -> None:
    write_json(folder / DESCRIPTION, {"format_version": FORMAT_VERSION, **asdict(sizes)})


def _read_sizes(folder: Path) -> StoreSizes:
    try:
        described = read_json(folder / DESCRIPTION)
    except InputError:
        described = {}
    refuse_newer(folder / DESCRIPTION, described.get("format_version"), FORMAT_VERSION)
    names = [field.name for field in fields(StoreSizes)]
    if not all(isinstance(described.get(name), int) for name in ("format_version", *names)):
        raise DamagedError(f"{DESCRIPTION} cannot be read")
    return StoreSizes(*(described[name] for name in names))


def _memmap(path: Path, dtype: str, length: int) -> np.ndarray:
    if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise DamagedError(f"{path.name} is missing or has the wrong size")
    return np.asarray(np.memmap(path, dtype, "r"))
