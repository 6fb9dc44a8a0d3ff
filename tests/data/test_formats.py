"""JSON, Parquet, xlsx, TREC and gzip, and which reader a file gets."""

import csv
import datetime
import gzip
import io
import json
import os
import random
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.formats import limits
from bertsmith.data.formats.json import array as json_array
from bertsmith.data.formats.readers import open_table
from bertsmith.data.formats.table import ListCell, Request, UnusableCell
from bertsmith.data.formats.text_tables import read_headerless, read_trec
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

TABLE = [["text", "label"], ["Where is it, then?", "late"], ['The "Pay" café', "bug"]]
quick = settings(derandomize=True, max_examples=25, deadline=None, database=None)


def request(path, tagging=False, labelled=True, **options):
    names = frozenset({"text", "question"}), frozenset({"label"})
    return Request(path, DataOptions(**options), *names, pair=False, tagging=tagging, labelled=labelled)


def numbered(folder, name, content, reader=None, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_table(request(path, **options), reader) as table:
        return table.names, list(table.rows)


def read(*arguments, **options):
    names, rows = numbered(*arguments, **options)
    return [names, *(cells for _, cells in rows)]


def records(table):
    return [dict(zip(table[0], row, strict=True)) for row in table[1:]]


def delimited(table, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows(table)
    return file.getvalue().encode()


def parquet(columns, metadata=None, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), file, **options)
    return file.getvalue()


def workbook(edit=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if edit:
        edit(book)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def archive(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in parts.items():
            packed.writestr(name, content)
    return file.getvalue()


WRITERS = {
    "csv": delimited,
    "tsv": lambda table: delimited(table, "\t"),
    "txt": lambda table: delimited(table, "\t"),
    "jsonl": lambda table: "\n".join(map(json.dumps, records(table))).encode(),
    "json": lambda table: json.dumps(records(table), indent=1, ensure_ascii=False).encode(),
    "parquet": lambda table: parquet({name: cells for name, *cells in zip(*table, strict=True)}, row_group_size=2),
    "xlsx": lambda table: workbook(data=table),
}
cell = st.text("ab é語😀,;|\n\"'\\#<&[}", min_size=1, max_size=8).map(str.strip).filter(bool)


@pytest.mark.parametrize("kind", WRITERS)
@quick
@given(st.lists(st.tuples(cell, st.sampled_from(["a", "NA", "007", "1.0"])).map(list), min_size=1, max_size=6))
def test_round_trip(tmp_path_factory, kind, rows):
    table = [TABLE[0], *rows]
    content = WRITERS[kind](table)
    assert read(tmp_path_factory.getbasetemp(), f"a.{kind}", content) == table
    assert read(tmp_path_factory.getbasetemp(), f"a.{kind}.gz".upper(), gzip.compress(content)) == table


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff\r\n" + json.dumps(records(TABLE)),
        WRITERS["jsonl"](TABLE),
        json.dumps({"version": 1.5e-7, "classes": ["a"], "meta": {"a": [{}]}, "data": records(TABLE), "rows": 123456}),
    ],
)
@pytest.mark.parametrize("chunk", [1, 3, 7, 1000])
def test_shapes_of_json_whatever_the_window(tmp_path, monkeypatch, content, chunk):
    monkeypatch.setattr(json_array, "CHUNK", chunk)
    assert read(tmp_path, "a.json", content) == TABLE


def test_one_line_of_json_lines(tmp_path):
    assert read(tmp_path, "a.json", WRITERS["jsonl"](TABLE[:2])) == TABLE[:2]


def test_a_json_array_is_one_long_line_and_is_not_held(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"text": "word " * 200}] * 5000))
    tracemalloc.start()
    with open_table(request(path)) as table:
        rows = sum(1 for _ in table.rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 5000
    assert peak < path.stat().st_size / 4


def kinds(cells):
    return [
        cell.items if isinstance(cell, ListCell) else type(cell) if isinstance(cell, UnusableCell) else cell
        for cell in cells
    ]


def test_json_lists(tmp_path):
    content = '[{"a": ["x y", 1.50, true, null], "b": [], "c": [["x"]], "d": [{}], "e": {}, "f": ["\\ud83d"]}]'
    assert kinds(read(tmp_path, "a.json", content)[1]) == [("x y", "1.50", "true", ""), (), *[UnusableCell] * 4]


def test_parquet_values(tmp_path):
    moment = datetime.datetime(2024, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
    cases = [
        (pa.array([2**60 + 1, None]), str(2**60 + 1)),
        (pa.array([0.1, float("nan")], pa.float32()), "0.1"),
        (pa.array([1.5, None], pa.float16()), "1.5"),
        (pa.array([True, None]), "true"),
        (pa.array([Decimal("1.50"), None]), "1.50"),
        (pa.array([moment.date(), None]), "2024-01-02"),
        (pa.array([moment, None], pa.timestamp("ms", "Europe/Paris")), "2024-01-02 03:04:05.000"),
        (pa.array(["nan", None]).dictionary_encode(), "nan"),
        (pa.array([None, None]), ""),
        (pa.array([["a", None], None]), ("a", "")),
        (pa.array([[1, 2], None], pa.large_list(pa.int8())), ("1", "2")),
        (pa.array([[], None]), ()),
        (pa.array([[[1]], None]), UnusableCell),
        (pa.array([{"a": 1}, None]), UnusableCell),
        (pa.array([b"\xff", None]), UnusableCell),
        (pa.array([[b"\xff"], None]), UnusableCell),
    ]
    _, first, second = read(tmp_path, "a.parquet", parquet({str(at): case[0] for at, case in enumerate(cases)}))
    assert kinds(first) == [expected for _, expected in cases]
    assert kinds(second) == [""] * len(cases)


def test_parquet_lists_in_several_batches(tmp_path):
    _, rows = numbered(tmp_path, "a.parquet", parquet({"tags": [[1, 0], [], [-1, 1]] * 500, "label": [1, 0, 1] * 500}))
    assert [kinds(cells) for _, cells in rows] == [[("1", "0"), "1"], [(), "0"], [("-1", "1"), "1"]] * 500
    assert [number for number, _ in rows] == list(range(1, 1501))


def test_parquet_named_for_its_inner_compression(tmp_path):
    assert read(tmp_path, "a.parquet.gz", parquet({"text": ["a"]}, compression="gzip")) == [["text"], ["a"]]


@pytest.mark.parametrize("header", [["text", "label"], ["wording", "team"]])
@pytest.mark.parametrize("title", [[], [None, "Tickets"]])
def test_a_table_anywhere_on_its_sheet(tmp_path, header, title):
    rows = [[], title, [], *([None, None, *row] for row in [header, TABLE[1], [], TABLE[2]])]
    assert numbered(tmp_path, "a.xlsx", workbook(data=rows)) == (header, [(5, TABLE[1]), (6, ["", ""]), (7, TABLE[2])])


def test_sheet_values(tmp_path):
    values = [
        1.0,
        0.1 + 0.2,
        1234567890123456,
        "007",
        True,
        datetime.date(2024, 1, 2),
        datetime.datetime(2024, 1, 2, 3, 4),
    ]
    expected = ["1", "0.3", "1234567890123456", "007", "true", "2024-01-02", "2024-01-02 03:04:00"]
    assert read(tmp_path, "a.xlsx", workbook(data=[values]), no_header=True)[1] == expected


def test_the_sheet_with_the_table_is_taken_and_named(tmp_path, caplog):
    notes, classes = [["Read me"], ["Exported on Monday"]], [["label", "meaning"], ["bug", "It is broken"]]
    assert read(tmp_path, "a.xlsx", workbook(notes=notes, classes=classes, data=TABLE, empty=[])) == TABLE
    assert "reading the sheet 'data', and not 'notes', 'classes'" in caplog.text
    assert read(tmp_path, "a.xlsx", workbook(notes=notes, data=[["wording", "team"], *TABLE[1:]]))[1:] == TABLE[1:]
    hidden = workbook(lambda book: setattr(book["old"], "sheet_state", "hidden"), data=TABLE, old=TABLE[:2])
    assert read(tmp_path, "a.xlsx", hidden) == TABLE


def test_a_far_cell_counts_only_if_it_has_a_value(tmp_path):
    formatted = workbook(lambda book: setattr(book["data"]["XFD1048576"], "number_format", "0.0"), data=TABLE)
    assert read(tmp_path, "a.xlsx", formatted) == TABLE
    with pytest.raises(InputError, match="7 values reach to row 1,048,576 and column 16,384"):
        read(tmp_path, "a.xlsx", workbook(lambda book: book["data"].cell(1048576, 16384, "x"), data=TABLE))


LONG = "a" * (limits.MAX_CHARACTERS + 1)
WIDE = [f"c{index}" for index in range(limits.MAX_COLUMNS + 1)]
REFUSALS = [
    ("a.json", " \n", "is empty"),
    ("a.json", "[ ]", "is an empty array"),
    ("a.json", '[{"text": "a"},\n{"text": }]', "line 2: invalid JSON"),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: invalid JSON .the file ends too soon"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: invalid JSON .more follows"),
    ("a.json", '[{"text": "a"}, "b"]', "record 2: not a JSON object"),
    ("a.json", '{"text": ["a"], "label": [1]}', "one JSON object, with the keys 'text', 'label'"),
    ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "keys 'train', 'test'"),
    ("a.json", "[" * 200_000, "nested too deeply"),
    ("a.json", '[{"text": "é"}]'.encode("cp1252"), "--encoding"),
    ("a.json", json.dumps([{"text": "a"}, {"text": LONG}]), "record 2: more than 1,000,000"),
    ("a.json", json.dumps([dict.fromkeys(WIDE)]), "more than 16,384 columns"),
    ("a.jsonl", json.dumps(records(TABLE)), r"end its name with \.json"),
    ("a.csv", ",".join(WIDE), "more than 16,384 columns"),
    ("a.csv", workbook(data=TABLE), r"Excel workbook.*\.xlsx"),
    ("a.csv", gzip.compress(b"text"), r"gzip.*add \.gz"),
    ("a.json", parquet({"text": ["a"]}), "is a Parquet file"),
    ("a.csv.gz", "text,label\n", r"not a \.gz file"),
    ("a.csv.gz", "", "is empty"),
    ("a.csv.gz", gzip.compress(delimited(TABLE))[:-9], "damaged or incomplete gzip"),
    ("a.zip", archive({"a.csv": "text"}), "zip archive"),
    ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", r"old \.xls.*Save it as \.xlsx"),
    ("a.xlsx", "text,label\n", r"not a \.xlsx file"),
    ("a.xlsx", archive({"a.csv": "text"}), r"zip archive, but no \.xlsx"),
    ("a.xlsx", workbook(data=TABLE)[:-100], "damaged or incomplete xlsx"),
    ("a.xlsx", workbook(data=[]), "is empty"),
    ("a.xlsx", workbook(data=[[], *TABLE[1:]]), "row 2 looks like data"),
    ("a.xlsx", workbook(train=TABLE, test=TABLE), "several sheets .'train', 'test'"),
    ("a.parquet", "text,label\n", r"not a \.parquet file"),
    ("a.parquet", parquet({"text": ["a"]})[:-20], "damaged or incomplete Parquet"),
    ("a.parquet", parquet({"text": ["a", LONG]}), "row 2: more than 1,000,000"),
    ("a.label", "LOC:city Where ?\nWho ?\n", "line 2 has no label"),
    ("a.testb", "EU B-ORG\nrejects O\n", "not in a supported format"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz"])
def test_a_changed_byte_never_gives_a_traceback(tmp_path, name):
    content = WRITERS[name.split(".")[1]](TABLE)
    content = gzip.compress(content) if name.endswith(".gz") else content
    chance, messages = random.Random(0), []
    for _ in range(100):
        changed = bytearray(content)
        changed[chance.randrange(len(changed))] ^= 1 << chance.randrange(8)
        try:
            read(tmp_path, name, bytes(changed))
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(name in message for message in messages)


def test_bombs_are_refused_and_large_files_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 100_000)
    shared = {
        "xl/workbook.xml": "<workbook/>",
        "xl/sharedStrings.xml": f"<sst><si><t>{'a' * 30_000}</t></si></sst>",
        "xl/worksheets/sheet1.xml": "<worksheet>" + '<row><c t="s"><v>0</v></c></row>' * 100 + "</worksheet>",
    }
    for name, content in [
        ("a.csv.gz", gzip.compress(b"text,label\n" * 500_000)),
        ("a.xlsx", archive({"xl/workbook.xml": " " * 5_000_000})),
        ("a.xlsx", archive(shared)),
        ("a.parquet", parquet({"text": ["a" * 1000] * 5000}, compression="zstd")),
        ("a.parquet", parquet({"text": [[0] * 1_000_000]}, compression="zstd")),
    ]:
        with pytest.raises(InputError, match="zip bomb"):
            read(tmp_path, name, content)
    table = [TABLE[0], *([f"{index**5} words " * 10, "a"] for index in range(1000))]
    for kind in ("csv", "xlsx", "parquet"):
        assert read(tmp_path, f"a.{kind}.gz", gzip.compress(WRITERS[kind](table))) == table


TREC = "LOC:city Where is Aspen ?\n\nNUM:date When is 10:30 ?\n"
QUESTIONS = [["text", "label"], ["Where is Aspen ?", "LOC"], ["When is 10:30 ?", "NUM"]]


@pytest.mark.parametrize("name", ["a.label", "a.txt", "train_5500"])
def test_trec(tmp_path, name):
    assert read(tmp_path, name, TREC) == QUESTIONS


def test_a_reader_overrides_the_extension_of_text_only(tmp_path):
    assert read(tmp_path, "a.csv", "LOC\tWhere is Aspen ?\nNUM:date\tWhen is 10:30 ?\n", read_trec) == QUESTIONS
    assert read(tmp_path, "a.jsonl", WRITERS["jsonl"](QUESTIONS), read_trec) == QUESTIONS


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
@pytest.mark.parametrize("content", ['1\t"Yes, it is\n2\tNo, not\n', '"1","""Yes, it is"\n"2","No, not"\n'])
def test_headerless_rows_whatever_the_extension(tmp_path, name, content):
    assert read(tmp_path, name, content, read_headerless) == [["1", "2"], ["1", '"Yes, it is'], ["2", "No, not"]]


@pytest.mark.parametrize(
    ("content", "labelled"), [(TREC, False), ("text\tlabel\na\tb\n", False), ("well, question\nyes, no\n", True)]
)
def test_a_txt_file_stays_one_text_a_line(tmp_path, content, labelled):
    assert read(tmp_path, "a.txt", content, labelled=labelled)[1:] == [[line] for line in content.splitlines()]


@pytest.mark.parametrize(
    ("name", "tagging", "tag"),
    [
        ("a.conll", False, "B-ORG"),
        ("a.tsv", None, "B-ORG"),
        ("a.txt", None, "B-ORG"),
        ("eng.testb", None, "B-ORG"),
        ("a.txt", True, "NOUN"),
        ("train", True, "NOUN"),
    ],
)
def test_conll_is_recognized(tmp_path, name, tagging, tag):
    table = read(tmp_path, name, f"EU\t{tag}\nBonn\t{tag}\n", tagging=tagging)
    assert [kinds(row) for row in table[1:]] == [[("EU", "Bonn"), (tag, tag)]]


@pytest.mark.skipif("BERTSMITH_DATA" not in os.environ, reason="BERTSMITH_DATA names no folder of public data")
@pytest.mark.parametrize(
    ("name", "reader", "rows"),
    [
        ("trec/train_5500.label", None, 5452),
        ("trec/TREC_10.label", None, 500),
        ("ag_news_csv/test.csv", read_headerless, 7600),
        ("zhang_samples/dbpedia/train.csv", read_headerless, 14),
        ("goemotions/train.tsv", read_headerless, 43410),
        ("imdb/imdb_small.csv", None, 3000),
        ("conll2003/eng.testb", None, 3453),
        ("wnut17/emerging.test.annotated", None, 1287),
        ("msra_ner/msra_test_bio", None, 3442),
    ],
)
def test_public_data(name, reader, rows):
    with open_table(request(Path(os.environ["BERTSMITH_DATA"], name), tagging=None), reader) as table:
        assert sum(1 for _ in table.rows) == rows
