"""From lines of text to sentences."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

from sentencex import segment

from bertsmith.data.lines import Line

# The library's time is quadratic in text without spaces, and it ends no sentence between two quotation marks,
# however far apart. So it is given this many characters at a time, and no sentence is longer.
WINDOW = 4000
LANGUAGE = "en"  # chooses the abbreviations; the full stops of all scripts are known

Sentence = tuple[int, str]  # the number of its line, or of its paragraph's first, and its text


def one_a_line(lines: Iterable[Line]) -> Iterator[Sentence]:
    return ((number, text) for number, line in lines if (text := line.strip()))


def split_sentences(lines: Iterable[Line]) -> Iterator[Sentence]:
    """A blank line ends a sentence, and a line break does not. Runs of white space become one space."""
    for block in blocks(lines):
        number, first = next(block)
        for sentence in _split(chain([first], (line for _, line in block))):
            if text := sentence.strip():
                yield number, text


def blocks(lines: Iterable[Line]) -> Iterator[Iterator[Line]]:
    """The runs of lines that are not blank. Each must be read before the next is taken."""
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
