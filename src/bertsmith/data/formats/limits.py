"""Limits on what a data file may hold, whatever its format. The manual states them too."""

from bertsmith.errors import InputError

MAX_CHARACTERS = 1_000_000  # of a line and of a cell
MAX_COLUMNS = 16_384  # as in Excel
MAX_WORDS = 1_000_000  # of a word list, and of the word vectors that are kept
# Text compresses 3 to 20 times and a zip bomb 1,000 times or more, so a ratio tells them apart where no size would.
MAX_RATIO = 200
FREE_BYTES = 256_000_000  # a small file may be as repetitive as it likes


def check_width(width: int, source: str) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{source} has more than {MAX_COLUMNS:,} columns. Keep those with the text and the label.")


def too_long_error(where: str) -> InputError:
    return InputError(f"{where}: more than {MAX_CHARACTERS:,} characters. Shorten it.")


def allowed_bytes(packed: int) -> int:
    """Return the largest uncompressed size that is allowed for a file of `packed` bytes."""
    return max(FREE_BYTES, MAX_RATIO * packed)


def check_unpacked(unpacked: int, packed: int, source: str) -> None:
    """Refuse a file that expands like a zip bomb."""
    if unpacked > allowed_bytes(packed):
        raise InputError(
            f"{source} unpacks to more than {FREE_BYTES // 10**6} MB and {MAX_RATIO} times its size, as a zip bomb "
            "does. If you trust it, save it as CSV or JSON Lines, not compressed."
        )
