import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.data.formats.limits import MAX_CHARACTERS
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

CLEAN = [("Where is it, then?", "late"), ('The "Pay" café', "bug")]
BODY = '"Where is it, then?",late\n"The ""Pay"" café",bug\n'
SEMICOLONS = 'text;label\nWhere is it, then?;late\n"The ""Pay"" café";bug\n'


def read(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    examples = read_examples(path, DataOptions(**options))
    return [(*text, label) for text, label in zip(examples.texts, examples.labels, strict=True)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\n" + BODY),
        ("A.CSV", "text,label\n" + BODY.rstrip()),
        ("a.csv", ("\ufefftext,label\n" + BODY).replace("\n", "\r\n")),
        ("a.csv", ("text,label\n" + BODY).replace("\n", "\r")),
        ("a.csv", " TEXT , Label \n" + BODY),
        ("a.csv", "Tickets,\nExported on,Monday\n\ntext,label\n" + BODY),
        ("a.csv", "Tickets\n\nwording,team\n" + BODY),
        ("a.csv", "\n\ntext,label\n,\n" + BODY.replace("\n", "\n\n")),
        ("a.csv", ("text,label\n" + BODY).replace("\n", ",,\n")),
        ("a.csv", "text,label\n" + BODY.replace("\n", ",\n")),
        ("a.csv", "text,label,\n" + BODY),
        ("a.csv", SEMICOLONS),
        ("a.csv", SEMICOLONS.replace("text;label", "wording;team")),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.tsv", SEMICOLONS.replace(";", "\t")),
        ("a.tsv", 'text\tlabel\nWhere is it, then?\tlate\nThe "Pay" café\tbug\n'),
        ("a.tsv", '"text"\t"label"\n"Where is it, then?"\t"late"\n"The ""Pay"" café"\t"bug"\n'),
        ("a.jsonl", "\n\n".join(json.dumps({"text": text, "label": label}) for text, label in CLEAN)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_has_to_be_named(tmp_path, encoding):
    content = ("text,label\n" + BODY).encode(encoding)
    with pytest.raises(InputError, match=r"a\.csv.*--encoding"):
        read(tmp_path, "a.csv", content)
    assert read(tmp_path, "a.csv", content, encoding=encoding) == CLEAN


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding(tmp_path, encoding):
    with pytest.raises(InputError, match=f"--encoding {encoding} is not known"):
        read(tmp_path, "a.csv", "text,label\n", encoding=encoding)


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never closed', "plain", "plain too"],
        ['"Yes," he said.', '"Wholly quoted."', "plain"],
        ['"Opened here', "plain", 'and closed here"'],
        ['a 5" disk', '"Wholly quoted."'],
    ],
)
def test_bare_quotes_in_tsv_merge_no_rows(tmp_path, texts):
    text_first = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    text_last = "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)
    for content in (text_first, text_last):
        assert read(tmp_path, "a.tsv", content) == [(text, "x") for text in texts]


def test_tsv_quoting_is_recognized_however_late_it_starts(tmp_path):
    start = "text\tlabel\n" + "plain\tx\n" * 500
    assert read(tmp_path, "a.tsv", start + '"two\nlines"\ty\n')[500:] == [("two\nlines", "y")]
    assert read(tmp_path, "a.tsv", start + '"open\ty\nlast\tz\n')[500:] == [('"open', "y"), ("last", "z")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", " \n\n", "is empty"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", "text,label\n", "header but no rows"),
        ("a.csv", 'text,label\n"a\nb",x\nc, d,y\n', "line 4: expected 2 cells as on line 1, found 3"),
        ("a.csv", "text,label\na, b,x\nc, d,y\ne, f,x\n", "line 2: expected 2 cells"),
        ("a.csv", "text,label\na,x\nb, c,\n", "line 3: expected 2 cells"),
        ("a.tsv", "id\ttext\tlabel\n1\ta\tx\nb\n", "line 3: expected 3 cells as on line 1, found 1"),
        ("a.csv", "text,label\na,x\nb;y\n", "line 3: expected 2 cells.*Separate the cells with ','"),
        ("a.csv", "text;label\na;x\nb,y\n", "line 3: expected 2 cells.*Separate the cells with ';'"),
        ("a.csv", 'text,label\na,x\n"b,y\nc,x\n', "line 3: a quoted cell does not end"),
        ("a.csv", 'text,label\n"a,x\nb,y\n"c",x\n', "line 2: a quoted cell does not end"),
        ("a.csv", "Where is my card?,card\nIt is late,post\n", "line 1 looks like data.*--no-header"),
        ("a.csv", "hi,greeting\nhello,greeting\n", "line 1 looks like data"),
        ("a.csv", "why,question\ngo,order\nhow,question\n", "line 1 looks like data"),
        ("a.csv", "Go away now.,order\nwhy,question\n", "line 1 looks like data"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n{"text": \n', "line 3: invalid JSON"),
        ("a.jsonl", '["a", 1]\n', "line 1: not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": [[1], 2]}\n', "line 1: 'label' holds an object or nested lists"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "line 1: 'text' holds half of a surrogate pair"),
        ("a.docx", "Hello", r"not in a supported format.*\.csv, \.tsv, \.jsonl"),
        ("a.png", b"\x89PNG", "not in a supported format"),
        ("a.txt", "hello\n", "no labels"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv: No such file"):
        read_examples(tmp_path / "gone.csv", DataOptions())
    with pytest.raises(InputError, match="is a folder"):
        read_examples(tmp_path, DataOptions())


def test_a_doubtful_header_is_reported(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "hi,greeting\nplease go away,order\n") == [("please go away", "order")]
    assert "took line 1 as the header ('hi', 'greeting')" in caplog.text
    assert read(tmp_path, "a.csv", "text,label\na,x\n", no_header=True, text=1) == [("text", "label"), ("a", "x")]
    assert "line 1 looks like a header" in caplog.text


def test_size_limit(tmp_path):
    long = "a" * (MAX_CHARACTERS - 2)
    assert read(tmp_path, "a.csv", f"text,label\n{long},x\n") == [(long, "x")]
    with pytest.raises(InputError, match="line 2: more than 1,000,000 characters"):
        read(tmp_path, "a.csv", f"text,label\n{long}a,x\n")
    with pytest.raises(InputError, match="line 2: a quoted cell runs past 1,000,000"):
        read(tmp_path, "a.csv", f'text,label\n"{long}\nand more",x\n')


def test_json_values_stay_as_typed(tmp_path):
    content = '{"text": 1.50, "label": true, "meta": {}}\n{"Label": 7, "Text": "b"}\n{"text": "c", "label": NaN}\n'
    assert read(tmp_path, "a.jsonl", content) == [("1.50", "true"), ("b", "7")]


quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def tables(alphabet):
    cell = st.text(alphabet, min_size=1, max_size=8).map(str.strip).filter(bool)
    return st.lists(st.tuples(cell, st.sampled_from(["a", "b c", "NA", "007"])), min_size=1, max_size=6)


@quick
@given(
    tables("ab é語,;|\t\n\"'\\#\u2028"), st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
)
def test_delimited_round_trip(tmp_path_factory, rows, delimiter, quoting):
    # A TSV cell whose every line holds a tab can be read in two ways; the bare-quote test covers that.
    rows = [(text.replace("\t", " ") if delimiter == "\t" and "\n" in text else text, label) for text, label in rows]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *rows])
    assert read(tmp_path_factory.getbasetemp(), "a.tsv" if delimiter == "\t" else "a.csv", file.getvalue()) == rows


@quick
@given(tables('ab ,"'))
def test_bare_tsv_keeps_every_row(tmp_path_factory, rows):
    rows = [('a "b" c', "a"), *rows]
    content = "".join(f"{text}\t{label}\n" for text, label in [("text", "label"), *rows])
    assert read(tmp_path_factory.getbasetemp(), "a.tsv", content) == rows


@quick
@given(tables(st.characters(codec="utf-8")), st.booleans())
def test_json_lines_round_trip(tmp_path_factory, rows, escape):
    lines = [json.dumps({"text": text, "label": label}, ensure_ascii=escape) for text, label in rows]
    assert read(tmp_path_factory.getbasetemp(), "a.jsonl", "\n".join(lines)) == rows


def test_streaming_imports_nothing_heavy():
    code = "import sys, bertsmith.data.examples; print({'numpy', 'torch', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.skipif("BERTSMITH_DATA" not in os.environ, reason="BERTSMITH_DATA names no folder of public data")
@pytest.mark.parametrize(
    ("name", "rows"),
    {
        "banking77/train.csv": 10003,
        "banking77/test.csv": 3080,
        "glue/CoLA/train.tsv": 8551,
        "glue/CoLA/dev.tsv": 1043,
        "glue/MRPC/train.tsv": 3668,
        "glue/MRPC/dev.tsv": 408,
        "glue/QNLI/dev.tsv": 5463,
        "glue/RTE/train.tsv": 2490,
        "glue/SST-2/dev.tsv": 872,
        "glue/STS-B/train.tsv": 5749,
    }.items(),
)
def test_public_data(name, rows):
    path = Path(os.environ["BERTSMITH_DATA"], name)
    options = DataOptions(no_header=True, text=4, label=2) if "CoLA" in name else DataOptions()
    texts = read_examples(path, options).texts
    assert len(texts) == rows
    assert list(stream_texts(path, options)) == texts
