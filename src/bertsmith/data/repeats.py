"""Find duplicate texts: within a file, between training and evaluation files, or in a model's past training."""

import base64
import hashlib
import logging
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from bertsmith.data.examples import Candidates, Examples, Text
from bertsmith.data.formats.table import format_count

log = logging.getLogger(__name__)

# Spaces, accents and invisible characters, which many tokenizers drop.
IGNORED = re.compile("[\\s\u0300-\u036f\u00ad\u200b-\u200f\ufeff]+")
# This gives one false positive in nine, so the filter cannot confirm a guess at a private text.
BITS_PER_TEXT = 5
MIN_MATCHES = 4


def text_hashes(texts: Sequence[Text]) -> np.ndarray:
    """Hash each text to 64 bits, without regard to letter case, accents and spacing. Of candidates, the query."""

    def digest(text: Text) -> bytes:
        joined = text[0] if type(text) is Candidates else "".join(text)
        if joined.isascii():  # the same bytes, several times as fast
            plain = "".join(joined.lower().split())
        else:
            plain = IGNORED.sub("", unicodedata.normalize("NFKD", joined).casefold())
        return hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).digest()

    return np.frombuffer(b"".join(map(digest, texts)), "<u8")


@dataclass(frozen=True)
class TrainedTexts:
    """A record of the texts that a model was trained on: a Bloom filter for each training, in Base64."""

    filters: tuple[Annotated[str, Field(pattern="^([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2,3}={1,2})?$")], ...] = ()

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        """Mark every hash that was added, and about a ninth of the others."""
        present = np.zeros(len(hashes), bool)
        for bits in self._bits():
            present |= bits[_bit_positions(hashes, len(bits))].all(1)
        return present

    def add(self, hashes: np.ndarray) -> "TrainedTexts":
        if not len(new := np.unique(hashes[~self.contains(hashes)])):
            return self
        bits = np.zeros(64 * math.ceil(BITS_PER_TEXT * len(new) / 64), bool)
        bits[_bit_positions(new, len(bits))] = True
        return TrainedTexts((*self.filters, base64.b64encode(np.packbits(bits).tobytes()).decode()))

    def estimate(self, hashes: np.ndarray) -> int:
        """Estimate how many of the hashes were added. It is 0 where chance alone could explain the matches."""
        matches, count = int(self.contains(hashes).sum()), len(hashes)
        chance = 1 - math.prod(1 - float(bits.mean()) ** 2 for bits in self._bits())
        distinct = np.unique(hashes)  # copies match together, so they are no further evidence
        evidence = int(self.contains(distinct).sum()) - chance * len(distinct)
        if matches < MIN_MATCHES or evidence <= 4 * math.sqrt(len(distinct) * chance * (1 - chance)) + 1:
            return 0
        return max(0, round((matches - chance * count) / (1 - chance)))

    def _bits(self) -> list[np.ndarray]:
        return [np.unpackbits(np.frombuffer(base64.b64decode(each), np.uint8)).astype(bool) for each in self.filters]


def _bit_positions(hashes: np.ndarray, size: int) -> np.ndarray:
    """Return the two bit positions of each hash in a filter of `size` bits."""
    return np.ascontiguousarray(hashes, "<u8").view("<u4").reshape(-1, 2) % size  # [hashes, 2]


@dataclass(frozen=True)
class Repeats:
    """Counts of duplicate rows, of texts with conflicting labels, and of other files' rows in the training file."""

    duplicates: int
    conflicts: int
    overlap: dict[str, int]


def report_repeats(data: Examples, others: Mapping[str, Examples]) -> Repeats:
    """Count and warn of duplicates and conflicting labels in `data`, and of its overlap with the other files."""
    # Only rows whose hash recurs are compared: a dict of a million texts is slow to build.
    _, groups, sizes = np.unique(np.fromiter(map(hash, data.texts), np.int64), return_inverse=True, return_counts=True)
    first: dict[Text, int] = {}
    duplicates = [
        row for row in np.flatnonzero(sizes[groups] > 1).tolist() if first.setdefault(data.texts[row], row) != row
    ]
    if duplicates:
        where = data.source_lines.of(*duplicates)
        log.warning(
            f"{data.source}: duplicates of an earlier text in {format_count(len(duplicates), 'row')} ({where})."
        )

    labels, earlier = data.labels, ((first[data.texts[row]], row) for row in duplicates)
    conflicts = {one: other for one, other in earlier if labels and labels[one] != labels[other]}
    if conflicts:
        log.warning(
            f"{data.source}: the same text has different labels in {format_count(len(conflicts), 'case')} "
            f"(as in {data.source_lines.of(*min(conflicts.items()))}). A model cannot get both right."
        )

    overlap, hashes = {}, text_hashes(data.texts if others else [])
    for name, other_file in others.items():
        seen = np.flatnonzero(np.isin(text_hashes(other_file.texts), hashes)).tolist()
        overlap[name] = len(seen)
        if seen:
            log.warning(
                f"{name}: {len(seen):,} of {other_file.counted} overlap with {data.source} "
                f"({other_file.source_lines.of(*seen)}). Scores on them will be too high."
            )
    return Repeats(len(duplicates) + data.repeats[0], len(conflicts) + data.repeats[1], overlap)
