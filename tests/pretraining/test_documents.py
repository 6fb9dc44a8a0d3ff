import gzip
import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.formats import files as lines
from bertsmith.errors import InputError
from bertsmith.options import CorpusOptions
from bertsmith.pretraining.corpus.documents import WINDOW, documents, split_sentences
from bertsmith.pretraining.corpus.files import corpus_files
from tests import tiny

TEXT = "A heading\n \t\nDr. Lee came\nhome. She slept.\n\n\nThe end.\n"


def read(*locations, **options):
    found = documents(corpus_files(locations), CorpusOptions(**options))
    return [[text for _, text in document.sentences] for document in found]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [["A heading"], ["Dr. Lee came home.", "She slept."], ["The end."]]),
        ({"documents": "files"}, [["A heading", "Dr. Lee came home.", "She slept.", "The end."]]),
        ({"documents": "lines"}, [["A heading"], ["Dr. Lee came"], ["home.", "She slept."], ["The end."]]),
        ({"sentences": "lines"}, [["A heading"], ["Dr. Lee came", "home. She slept."], ["The end."]]),
    ],
)
@pytest.mark.parametrize(("name", "saved"), [("a.dat", TEXT), ("a.txt.gz", "\ufeff" + TEXT.replace("\n", "\r\n"))])
def test_documents_and_sentences_of_a_named_file(tmp_path, name, saved, options, expected):
    assert read(write(tmp_path / name, saved), **options) == expected


def test_a_folder_is_walked_in_order(tmp_path, caplog):
    files = {"b.md": "Two.\n\nMore.", "a/z": "One.", "c.CSV": "text\nThree.\nFour.", ".git/x": "No.", "~$d.xlsx": "No."}
    for name, text in (files | {"empty.jsonl": "", "e.png": b"\x89PNG\0", "a/f.pdf": "No."}).items():
        write(tmp_path / name, text)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read(tmp_path) == [["One."], ["Two.", "More."], ["Three."], ["Four."]]
    assert len(caplog.messages) == 1 and "2 files of unknown type" in caplog.text and "e.png" in caplog.text
    assert read(tmp_path, documents="blocks")[1:3] == [["Two."], ["More."]]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet", "a.xlsx"])
def test_a_row_is_a_document(tmp_path, name, caplog):
    path, rows = tmp_path / name, [("It rains. We\r\nstay.\r\n\r\nBye", "x"), (" ", "y"), ("Sun.", "x")]
    records = [{"text": text, "category": label} for text, label in rows]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [("Weather",), (), ("text", "category"), *rows]:
            book.active.append(row)
        book.save(path)
    elif "json" in name:
        write(path, json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    else:
        tiny.write_table(path, rows, ("text", "category"))
    assert read(path) == [["It rains.", "We stay.", "Bye"], ["Sun."]]
    assert "left out 1 row" in caplog.text


def test_two_columns_are_two_paragraphs(tmp_path):
    path = write(tmp_path / "a.csv", "title,story\nRain,It fell\ntitle,story\nSun,It shone\n")
    assert read(path, text=["title", "story"]) == [["Rain", "It fell"], ["Sun", "It shone"]]


def test_the_column_of_coded_notes_is_found(tmp_path, caplog):
    path = write(tmp_path / "notes.csv", "pid,timestamp,NOTE_TEXT\n1,2020-01-01 10:00,4 5\n1,2020-01-02 10:00,7\n")
    assert read(path, sentences="lines") == [["4 5"], ["7"]]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "is not utf-8 text.*--encoding"),
        (b"fine\n\0", "line 2 has a NUL"),
        (b"a\n" + b"word " * 200_001, "line 2: more than 1,000,000 characters"),
    ],
    ids=["encoding", "binary", "long"],
)
def test_bad_text_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.txt", content), sentences="lines")


@pytest.mark.parametrize("most", range(9, 24))
def test_a_line_of_any_length_is_read_whole(tmp_path, monkeypatch, most):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", most)
    path = write(tmp_path / "a.txt", "One two three. Four five six seven. \nEight nine ten.\n")
    assert read(path) == [["One two three.", "Four five six seven.", "Eight nine ten."]]
    assert read(path, documents="lines") == [["One two three.", "Four five six seven."], ["Eight nine ten."]]
    assert "".join(read(write(path, "语" * 50))[0]).replace(" ", "") == "语" * 50


def test_a_stray_table_in_a_folder_can_be_moved_out(tmp_path):
    write(tmp_path / "classes.json", '["a", "b"]')
    with pytest.raises(InputError, match=r"classes\.json, record 1.*move it out of the folder"):
        read(tmp_path)


def test_bad_locations_are_refused(tmp_path):
    for location, message in [("-", "standard input"), (tmp_path / "no", "no file or folder"), (tmp_path, "no text f")]:
        with pytest.raises(InputError, match=message):
            corpus_files([location])


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.tuples(st.text("aB1 .?\"'(。é😀\t", max_size=12), st.sampled_from([1, 700])), max_size=5))
def test_splitting_loses_no_text(repeats):
    given = [text * times for text, times in repeats]
    found = [text for _, text in split_sentences(enumerate(given))]
    assert "".join("".join(found).split()) == "".join("".join(given).split())
    assert all(0 < len(text) <= WINDOW for text in found)


def test_the_edge_of_a_window_ends_no_sentence_and_no_word():
    sentences = [f"Dr. Lee saw patient {number} today." for number in range(1000)]
    assert [text for _, text in split_sentences([(1, " ".join(sentences))])] == sentences
    assert {word for _, text in split_sentences([(1, "abcdef " * 3000)]) for word in text.split()} == {"abcdef"}


def test_a_document_is_never_held_whole(tmp_path):
    path = write(tmp_path / "a.txt", ("no full stop " * 10 + "\n") * 20_000)
    tracemalloc.start()
    try:
        found = documents(corpus_files([path]), CorpusOptions())
        sizes = [sum(len(text) for _, text in document.sentences) for document in found]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(sizes) == 1 and peak < sizes[0] / 10
