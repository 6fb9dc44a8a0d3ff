"""Read a BEIR folder: corpus.jsonl, queries.jsonl, and the judgments of each split in qrels/SPLIT.tsv."""

import logging
from array import array
from collections.abc import Container, Iterable, Iterator, Set
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from bertsmith.data.annotations.folders import TABLES
from bertsmith.data.formats.files import disk_path, extension
from bertsmith.data.formats.header import NoHeaderError, quote_names
from bertsmith.data.formats.readers import open_table
from bertsmith.data.formats.table import Request, Table, format_count
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.spellings import is_blank, without_zeros
from bertsmith.data.schema.text_cells import pick_cell
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.retrieval.cells import GRADES, column_named, filled_rows, header_names, label_cells, parse_grades
from bertsmith.retrieval.collection import Collection, Corpus, Faults, Judgment, group_by_query

log = logging.getLogger(__name__)

QRELS = "qrels"
QUERY_IDS = ("query_id", "qid")
DOCUMENT_IDS = ("corpus_id", "doc_id", "document_id", "pid")
TEXTS = ("text", "contents")
QRELS_GRADES = ("score", *GRADES)
POSITIONS = {3: (0, 1, 2), 4: (0, 2, 3)}  # of the two ids and the grade, by the number of columns. TREC has four.


def is_beir(path: Path) -> bool:
    """Tell whether a path is meant as a BEIR folder, or as the judgments of one of its splits."""
    return path.is_dir() or path.absolute().parent.name.lower() == QRELS


def has_beir_layout(path: Path) -> bool:
    """Tell whether a path can be nothing else: judgments lie in qrels, beside a corpus."""
    root = path if path.is_dir() else path.absolute().parent.parent
    return is_beir(path) and (root / QRELS).is_dir() and any(root.glob("[Cc]orpus.*"))


def read_beir(path: Path, encoding: str, *, training: bool) -> Collection:
    """Read a split. A folder means its train or test split. The corpus is checked, and stays on disk."""
    root = path if path.is_dir() else path.parent.resolve().parent
    corpus_file, queries_file = _find_table(root, "corpus"), _find_table(root, "queries")
    qrels = path
    if path.is_dir():
        qrels = _find_split(root, "train" if training else "test")
    options = DataOptions(encoding=encoding)
    corpus = _Entries(corpus_file, options, DOCUMENT_IDS)
    judgments, faults = _read_qrels(qrels, options)
    _, queries = _Entries(queries_file, options, QUERY_IDS).scan(_spellings(each.query for each in judgments))
    size, documents = corpus.scan(_spellings(each.document for each in judgments))

    usable = []
    for row, query, document, grade in judgments:
        each = Judgment(row, _as_spelt_in(queries, query), _as_spelt_in(documents, document), grade)
        if not queries.get(each.query):
            faults.leave_out(each.row, f"for a query that is missing or empty in {queries_file.name}")
        elif each.document not in documents and training:
            faults.leave_out(each.row, f"for a document that is not in {corpus_file.name}")
        else:
            usable.append(each)
            if each.document not in documents:  # kept, as in BEIR, so that scores compare with published ones
                faults.note(each.row, f"with a document that is not in {corpus_file.name}, and so is never found")
    if not any(each.document in documents for each in usable):
        raise faults.refusal("has no judgment that can be used", "Give it the ids of the queries and the corpus.")
    grades = group_by_query(usable, faults)
    faults.warn()
    log.info(f"{qrels}: {len(grades):,} judged queries, and {format_count(size, 'document')}")
    texts = {query: queries[query] for query in grades}
    reading = faults.reading(Columns((queries_file.name, corpus_file.name), qrels.name))
    return Collection(str(qrels), texts, grades, Corpus(size, corpus.documents), faults.left_out, reading=reading)


def for_validation(path: str | Path) -> str | Path:
    """Return what --eval means by a path: of a folder, the dev split. Its test split must choose nothing."""
    return _find_split(Path(path), "dev") if has_beir_layout(folder := disk_path(path)) and folder.is_dir() else path


def _find_split(root: Path, split: str) -> Path:
    return _find_table(root / QRELS, split, f"Give the file of the split that you mean, or add {split}.tsv.")


def _spellings(ids: Iterable[str]) -> set[str]:
    """Add 7 beside an id such as 7.0, which a data frame may have made of it."""
    return {spelling for name in set(ids) for spelling in (name, without_zeros(name))}


def _as_spelt_in(known: Container[str], name: str) -> str:
    return name if name in known else without_zeros(name)


def _find_table(folder: Path, stem: str, remedy: str = "") -> Path:
    """Return the table of this name, in whatever format. One that was unpacked may lie beside its .gz file."""
    tables = sorted(each for each in folder.glob("[!.]*") if extension(each) in TABLES)
    found = [each for each in tables if each.name.lower().removesuffix(".gz") == stem + extension(each)]
    if not found:
        others = f", only {quote_names(each.name for each in tables)}" if tables else ""
        layout = "A BEIR folder has corpus.jsonl, queries.jsonl, and judgments such as qrels/test.tsv."
        raise InputError(f"{folder} has no {stem} file{others}. {remedy if tables and remedy else layout}")
    if len(set(map(extension, found))) > 1:
        raise InputError(f"{folder} has several {stem} files ({quote_names(each.name for each in found)}). Keep one.")
    return found[0]


class _Entries:
    """The corpus or the queries: a table of ids and texts, which is read again for each pass."""

    def __init__(self, path: Path, options: DataOptions, id_names: tuple[str, ...]) -> None:
        self._ids, self._has_titles = ("_id", *id_names), id_names is DOCUMENT_IDS
        self._texts = TEXTS if self._has_titles else (*TEXTS, "query")
        self._request = Request(path, options, header_names(self._texts), header_names(("id", *self._ids)), pair=False)

    def documents(self) -> Iterator[tuple[str, str]]:
        return ((name, text) for _, name, text in self._rows())

    def scan(self, wanted: Set[str]) -> tuple[int, dict[str, str]]:
        """Refuse repeated ids. Return the number of entries, and the wanted ids that are there: queries with texts."""
        hashes, found = array("q"), {}  # the ids themselves would take ten times the memory
        for _, name, text in self._rows():
            hashes.append(hash(name))
            if name in wanted:
                found[name] = "" if self._has_titles else text
        ordered = np.frombuffer(hashes, np.int64)
        ordered.sort()
        if repeated := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
            self._refuse_repeats(repeated)
        return len(hashes), found

    def _refuse_repeats(self, hashes: Set[int]) -> None:
        first: dict[str, tuple[str, int]] = {}
        for place, name, _ in self._rows():
            if hash(name) in hashes and first.setdefault(name, place) is not place:
                (unit, number), earlier = place, first[name][1]
                raise InputError(
                    f"{self._request.source}, {unit} {number}: the id {quote_names([name])} is on {unit} {earlier} "
                    "too. Give each an id of its own."
                )

    def _rows(self) -> Iterator[tuple[tuple[str, int], str, str]]:
        """Yield each entry's place, id and text. A title and its text are joined by a space, as in BEIR."""
        with open_table(self._request) as table:
            ids, texts = column_named(table, self._ids), column_named(table, self._texts)
            if ids is None or texts is None:
                raise InputError(f"{table.source} has the columns {quote_names(table.names)}. It needs _id and text.")
            title = column_named(table, ["title"]) if self._has_titles else None
            fields = [texts] if title is None else [title, texts]
            for row in filled_rows(table):
                if not (name := pick_cell(table, row, ids).strip()):
                    raise InputError(f"{table.source}, {table.unit} {row[0]}: the id is empty. Give it one.")
                yield (table.unit, row[0]), name, " ".join([pick_cell(table, row, at) for at in fields]).strip()


def _read_qrels(path: Path, options: DataOptions) -> tuple[list[Judgment], Faults]:
    request = Request(path, options, header_names(QUERY_IDS + DOCUMENT_IDS), header_names(QRELS_GRADES), pair=True)
    with ExitStack() as stack:
        try:
            table = stack.enter_context(open_table(request))
        except NoHeaderError:
            table = stack.enter_context(open_table(replace(request, options=replace(options, no_header=True))))
        columns, faults, rows = _qrels_columns(table), Faults(table.source, table.unit), []
        for row in filled_rows(table):
            query, document, grade = (pick_cell(table, row, at).strip() for at in columns)
            if query and document and not is_blank(grade):
                rows.append((row[0], query, document, grade))
            else:
                faults.leave_out(row[0], "for an empty cell")
    grades = parse_grades(label_cells(table, columns[2], [row[0] for row in rows], [row[3] for row in rows]))
    return [Judgment(*row[:3], grade) for row, grade in zip(rows, grades, strict=True)], faults


def _qrels_columns(table: Table) -> tuple[int, int, int]:
    """Return the columns of the query's id, the document's id and the grade."""
    query, document, grade = (column_named(table, names) for names in (QUERY_IDS, DOCUMENT_IDS, QRELS_GRADES))
    if query is not None and document is not None and grade is not None:
        return query, document, grade
    if table.headerless and len(table.names) in POSITIONS:
        return POSITIONS[len(table.names)]
    raise InputError(
        f"{table.source} has the columns {quote_names(table.names)}. It needs query-id, corpus-id and score, "
        "with tabs between them."
    )
