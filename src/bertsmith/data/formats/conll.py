"""Read CoNLL-style files: a token a line, in columns, and a blank line between sentences."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from bertsmith.data.formats.delimited import parse
from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.header import MAX_TITLE_LINES, fold, quote_names
from bertsmith.data.formats.table import ListCell, Request, Table, positions
from bertsmith.data.schema.tags import are_parts_of_speech
from bertsmith.errors import InputError
from bertsmith.flags import as_list

log = logging.getLogger(__name__)

TAG = re.compile(r"[Oo]|[BIESLUM]|(?i:[BIESLUM])[-_]\S.*")
QUOTED = re.compile(r'"([^"]*(?:""[^"]*)*)"')
SENTENCE_BREAK = re.compile(r'\s*$|""(?:\t"")+\s*$|\s*"?-DOCSTART-')  # the second is a blank row with every cell quoted
SUBINDEX = re.compile(r"\d+[-.]\d+")  # CoNLL-U's lines for contractions and elided words
HEADER_NAMES = {"token", "tokens", "word", "words", "char", "form", "text", "id", "pos", "chunk"}
HEADER_NAMES |= {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "entity"}


def looks_like_conll(lines: Sequence[str], label: str | None) -> bool:
    """Tell whether a file's first lines have a token each, and tags in some column, or in `label`."""
    blocks = list(_blocks(_csv_to_tabs(list(enumerate(lines, 1)), enumerate(lines, 1))))
    if not blocks or (dialect := _Dialect(blocks)).width < 2:
        return False
    names = {fold(name): index for index, name in chain(enumerate(positions(dialect.width)), enumerate(dialect.header))}
    rows = [cells for block in blocks for _, cells in dialect.rows(block)]
    words = [cells for cells in rows if len(cells) == dialect.width and " " not in cells[dialect.tokens].strip()]
    columns = {dialect.tags, names.get(fold(label or ""), dialect.tags)}
    return any(_are_tags([cells[at] for cells in words], len(rows), in_sentences=len(blocks) > 1) for at in columns)


def _are_tags(tags: Sequence[str], lines: int, *, in_sentences: bool) -> bool:
    outside = tags.count("O") + tags.count("o")
    # The IO scheme and parts of speech have no prefixes to know them by.
    if in_sentences and (outside > lines / 2 or (are_parts_of_speech(tags) and len(tags) >= 0.75 * lines)):
        return True
    # Classes may be called S, M and L, or E-mail.
    has_entity_tags = outside or any(tag.upper().startswith(("B-", "I-", "B_", "I_", "S-", "U-")) for tag in tags)
    return bool(has_entity_tags) and sum(map(_is_tag, tags)) >= 0.75 * lines


def read_conll(lines: Iterator[Line], request: Request) -> Table:
    """Read each sentence as one row, whose cells list the values of a column."""
    source = request.source
    head, blocks = request.peek(_blocks(_csv_to_tabs(*request.peek(lines))))
    if not head:
        raise InputError(f"{source} is empty. Give a file with one token a line and a blank line between sentences.")
    dialect = _Dialect(head)
    if dialect.titles:
        log.warning(f"{source}: took line {dialect.titles[-1]} for a title, and left it out with any lines above it.")
    names = positions(dialect.width)
    names[dialect.tags] = "tags"
    names[dialect.tokens] = "tokens"
    requested = {fold(str(name)) for name in (*as_list(request.options.text), request.options.label) if name}
    for index, name in enumerate(dialect.header):
        if fold(name) in requested:
            names[index] = name
    sentences = (_sentence_row(rows, dialect, source) for block in blocks if (rows := dialect.rows(block)))
    return Table(source, names, *request.peek(sentences))


def _csv_to_tabs(head: list[Line], lines: Iterable[Line]) -> Iterable[Line]:
    """Replace the delimiters by tabs, if a spreadsheet saved the file as CSV."""
    for delimiter in ",;":
        texts = [text for _, text in head if text.strip(f'{delimiter}" \n') and not text.startswith("#")]
        parts = (text.strip(f"{delimiter} \n").rpartition(delimiter) for text in texts)
        if 2 * sum(bool(word) and _is_tag(tag.strip('" ')) and "\t" not in tag for word, _, tag in parts) > len(texts):
            return ((number, _line_to_tabs(text, delimiter)) for number, text in lines)
    return lines


def _line_to_tabs(text: str, delimiter: str) -> str:
    if text.startswith((delimiter * 2, f'"{delimiter}')) and text.count('"') < 2 and text.strip(f"{delimiter} \n"):
        return text[0] + text[1:].replace(delimiter, "\t")  # a token that should have been quoted
    return "\t".join(next(parse([text.removesuffix("\n")], delimiter, strict=False)))


def _blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Group the lines between sentence separators."""
    groups = groupby(lines, lambda line: bool(SENTENCE_BREAK.match(line[1])))
    return (list(block) for separator, block in groups if not separator)


def _sentence_row(rows: list[Row], dialect: "_Dialect", source: str) -> Row:
    for number, cells in rows:
        if len(cells) != dialect.width:
            raise InputError(
                f"{source}, line {number}: expected {dialect.width} column{'s' * (dialect.width > 1)} like the other "
                f"lines, found {len(cells)} ({quote_names(cells, 5)}). Give each token a line of its own "
                "with every column, separated by "
                f"{'tabs' if dialect.tabs else 'spaces (or by tabs throughout, if tokens hold spaces)'}."
            )
    return rows[0][0], [ListCell(column) for column in zip(*(cells for _, cells in rows), strict=True)]


def _is_tag(cell: str) -> bool:
    return bool(TAG.fullmatch(cell))


def _find_tag_column(rows: Sequence[list[str]]) -> int:
    """Return the last column that holds the tags of entities, or else -1.

    Some corpora put the tag first, as MIT's do, and some put an annotator or nested entities after it.
    """
    columns = list(zip(*rows, strict=True))
    tagged = [at for at, column in enumerate(columns) if 2 * sum(map(_is_tag, column)) > len(rows)]
    types = {at: Counter(tag[2:] for tag in columns[at] if len(tag) > 2 and _is_tag(tag)) for at in tagged}
    last = len(columns) - 1
    best = max((at for at in tagged if types[at] or at in (0, last)), default=last)
    # GermEval's last column has only the few entities that lie inside those of the column before it.
    if best in types and (outer := types.get(best - 1)) and types[best] and types[best].keys() <= outer.keys():
        best -= 4 * types[best].total() < outer.total()
    return -1 if best == last else best


class _Dialect:
    """A file's separator, quoting, columns and header, inferred from its first blocks of lines."""

    def __init__(self, blocks: Sequence[list[Line]]) -> None:
        lines = list(chain.from_iterable(blocks))
        texts = [text.rstrip() for _, text in lines if not text.startswith("#")]
        texts = texts or [text.rstrip() for _, text in lines]
        self.tabs = 2 * sum("\t" in text for text in texts) >= len(texts)
        split = [[cell for cell in self._split(text) if cell] for text in texts]
        # On a tie the later lines win, since titles come first, and lines with tags win before those.
        widths = Counter(len(cells) for cells in reversed(split))
        widths.update(len(cells) for cells in split if any(map(_is_tag, cells[1:])))
        self.width = widths.most_common(1)[0][0]
        self.quotes = all(QUOTED.fullmatch(cell) for cells in split for cell in cells if '"' in cell)
        sample = [cells for text in texts if len(cells := self._cells(text)) == self.width]
        self.tags = _find_tag_column(sample)
        self.tokens = int(self.tags == 0)
        self.last_cells = {cells[-1] for cells in sample}
        last = sum(_is_tag(cells[-1]) for cells in sample)
        self.prefixed = 2 * last > len(sample) and any(len(cell) > 1 and _is_tag(cell) for cell in self.last_cells)
        self.start, self.header, self.titles = self._find_preamble(lines)
        self.tokens = self.tokens or int(self._is_indexed(blocks))

    def rows(self, block: list[Line]) -> list[Row]:
        """Split a block's lines into cells, without titles, header and comments."""
        rows = ((number, self._cells(text)) for number, text in block if number >= self.start)
        return [(number, cells) for number, cells in rows if not self._is_comment(cells)]

    def _split(self, text: str) -> list[str]:
        if self.tabs:
            return [cell.strip(" ") or cell for cell in text.rstrip().split("\t")]
        return [cell for cell in text.rstrip().replace("\t", " ").split(" ") if cell]

    def _cells(self, text: str) -> list[str]:
        cells = self._split(text)
        if len(cells) > self.width:  # columns aligned by runs of tabs
            cells = [cell for cell in cells if cell]
        elif len(cells) == self.width - 1 and text.startswith(" ") and _is_tag(cells[-1]):
            cells = [" ", *cells]
        return self._unquote(cells) if self.quotes and '"' in text else cells

    def _unquote(self, cells: list[str]) -> list[str]:
        """Remove the quotes that a spreadsheet added, to every cell or where needed. Other quotes belong to a token."""
        every = len(cells) > 1 and QUOTED.fullmatch(cells[-1])
        return [
            match[1].replace('""', '"')
            if (match := QUOTED.fullmatch(cell)) and (every or re.search('[",; ]', match[1]))
            else cell
            for cell in cells
        ]

    def _is_comment(self, cells: list[str]) -> bool:
        """Tell whether a line has no token. One that starts with # has one only if it is shaped like the others."""
        if self.tokens:
            return cells[0].startswith("#") or bool(SUBINDEX.fullmatch(cells[0]))
        if not cells[0].startswith("#"):
            return False
        return not self._is_word(cells) or cells[2:3] == ["="] or not (self.tabs or self._ends_in_tag(cells))

    def _ends_in_tag(self, cells: list[str]) -> bool:
        return self.width == 1 or cells[-1] in self.last_cells or _is_tag(cells[-1]) or cells[-1].isupper()

    def _is_word(self, cells: list[str]) -> bool:
        return len(cells) == self.width and (not self.prefixed or any(map(_is_tag, cells[1:])))

    def _find_preamble(self, lines: list[Line]) -> tuple[int, list[str], list[int]]:
        """Return the number of the first line with a token, the header's cells, and the titles' line numbers."""
        header: list[str] = []
        titles: list[int] = []
        for number, text in lines:
            cells = self._cells(text)
            named = sum(fold(cell) in HEADER_NAMES for cell in cells)
            if len(cells) == self.width and named > (not self.prefixed) and not any(map(_is_tag, cells[1:])):
                header = cells
            elif self._is_comment(cells):
                continue
            elif (
                header
                or self._is_word(cells)
                or any(map(_is_tag, cells[1:] or cells))
                or len(titles) == MAX_TITLE_LINES
            ):
                return number, header, titles
            else:
                titles.append(number)
        return lines[-1][0] + 1, header, titles

    def _is_indexed(self, blocks: Sequence[list[Line]]) -> bool:
        """Tell whether the first column numbers the tokens of each sentence."""
        sentences = [
            [
                cells[0]
                for _, cells in self.rows(block)
                if not (cells[0].startswith("#") or SUBINDEX.fullmatch(cells[0]))
            ]
            for block in blocks
        ]
        consecutive = all(
            firsts in (positions(len(firsts)), [str(index) for index in range(len(firsts))]) for firsts in sentences
        )
        return consecutive and any(sentences) and self.width > 1 + all(map(_is_tag, self.last_cells - set(self.header)))
