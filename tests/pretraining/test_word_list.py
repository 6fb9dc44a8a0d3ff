import csv
import gzip
import io
import json
from contextlib import suppress

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.errors import InputError
from bertsmith.pretraining.vocab import word_list
from bertsmith.pretraining.vocab.word_list import read_word_list

WORDS = ["the", ",", '"', "null", "#", "12", "1,000", ";", "|", "id", "word", "new york", "é", "\u00a0", "a", "b"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")

    def read(content, name="a.csv", encoding="utf-8"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_word_list(folder / name, encoding)

    return read


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t| ")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("header", [[], [("word", "id")], [("Wort", "Nr")]])
def test_quoted_or_bare_in_either_order(read, delimiter, order, header):
    rows = [row[::order] for row in header + [(word, str(n)) for n, word in enumerate(WORDS)][::-1]]
    assert read(as_csv(rows, delimiter=delimiter)) == WORDS
    assert read(as_csv(rows, delimiter=delimiter, quoting=csv.QUOTE_ALL)) == WORDS
    assert read("\n".join(map(delimiter.join, rows)), "vocab") == WORDS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("\ufeffWords of,2024\r\n\r\nword,id\r\na,0\r\n,\r\n\r\nb,1\r\n", ["a", "b"]),
        ("sep=;\nMy list\na;0;\nb;1;\n", ["a", "b"]),
        (",word,id,count\n0,b,1,7\n1,a,0,9\n", ["a", "b"]),
        ("a   0\nb   1.0\n", ["a", "b"]),
        ("a, 0\nb, 1\n", ["a", "b"]),
        ('"\t0\n"a"\t1\na\t2\n', ['"', '"a"', "a"]),
        ("401,1\n250,0\n", ["250", "401"]),
        ("1,401\n0,250\n", ["250", "401"]),
        ("id,word\n0,1\n1,2\n2,0\n", ["1", "2", "0"]),
    ],
)
def test_lists_as_people_save_them(read, content, expected):
    assert read(content) == expected


def test_other_formats(read):
    records = [{"id": n, "token": word} for n, word in enumerate(WORDS)]
    assert read(json.dumps(records), "a.json") == read("\n".join(map(json.dumps, records)), "a.jsonl") == WORDS
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    assert read(file.getvalue(), "a.parquet") == WORDS
    book = openpyxl.Workbook()
    for row in [["Title"], [], *([None, word, n] for n, word in enumerate(WORDS))]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    assert read(file.getvalue(), "a.xlsx") == WORDS
    assert read(gzip.compress("é\t0\n".encode("utf-16")), "a.tsv.gz", "utf-16") == ["é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,0\nb,1\nb,2\n", "line 3: the word 'b' is on line 2 too"),
        ("a,0\nb,1\nc,1\n", "line 3: the id 1 is on line 2 too"),
        ("0,1\na,0\nb,1\n", "If line 1 is a header"),
        ("a,0\nd,5\nc,3\n", "line 3: the id is 3, but no word has the id 1"),
        ("b,2\na,1\n", "line 2: the lowest id is 1.*--code-offset 1"),
        ("a,O\nb,1\n", "If line 1 is no header"),
        ('"two\nlines",0\nb,1\n', "line 1: a quote is left open"),
        ("a,0\nb,-1\n", "line 2: the id is -1"),
        ("a,0\nb,1000000\n", "line 2: .*999,999 at most"),
        ("a,0\nb,1.5\nc,2\n", "line 2: expected a whole number as the id, found '1.5'"),
        ("a,0\n,1\nc,2\n", "line 2: the word is missing"),
        ("0,1\n1,2\n2,0\n", "either column"),
        ("0,a,0\n1,b,1\n", "expected two columns, found 3"),
        ("a\nb\n12\n", "does not start with a table of words and ids"),
        ("", "does not start with a table of words and ids"),
    ],
)
def test_faults_name_their_row(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(("count", "indent"), [(5, None), (5, 2), (20_000, None)])
def test_a_dict_in_json_is_told_the_layout(read, count, indent):
    with pytest.raises(InputError, match="A word list in JSON is written"):
        read(json.dumps({f"w{n}": n for n in range(count)}, indent=indent), "a.json")


def test_a_long_list_is_refused_before_its_end(read, monkeypatch):
    monkeypatch.setattr(word_list, "MAX_WORDS", 50)
    with pytest.raises(InputError, match="more than 50 words"):
        read("".join(f"w{n},{n}\n" for n in range(100)) + "\0")


@seeded
@given(
    st.lists(st.text("ab1,;|\"'#-.é", min_size=1, max_size=4), min_size=1, max_size=12, unique=True),
    st.sampled_from(",;\t"),
    st.randoms(use_true_random=False),
)
def test_what_the_csv_module_writes_is_read_back(read, words, delimiter, random):
    rows = random.sample([(word, n) for n, word in enumerate(words)], len(words))
    assert read(as_csv([("word", "id"), *rows], delimiter=delimiter)) == words


@seeded
@given(st.lists(st.sampled_from([*'a01-.,;\t "\n\r\0²\x1c', "word,id\n", "a,0\n", "9" * 30])).map("".join))
def test_any_text_gives_words_or_a_message(read, content):
    with suppress(InputError):
        words = read(content)
        assert words and all(words) and len(set(words)) == len(words)
