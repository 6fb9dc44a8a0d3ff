import io
import logging
from types import SimpleNamespace

import pytest

from bertsmith.data.examples import Examples, read_examples, stream_texts
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

PAIR = Columns(("left", "right"), "label")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return name

    return write


class Pipe(io.RawIOBase):
    """Hands over one line for each read, as a slow writer would."""

    def __init__(self, content):
        self.waiting = content.encode().splitlines(keepends=True)

    def readable(self):
        return True

    def readinto(self, buffer):
        line = self.waiting.pop(0) if self.waiting else b""
        buffer[: len(line)] = line
        return len(line)


def pipe(monkeypatch, content):
    raw = Pipe(content)
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BufferedReader(raw)))
    return raw


def test_cells_are_text_and_the_choice_is_stated(write, caplog):
    caplog.set_level(logging.INFO)
    path = write("a.csv", "text,label\nNA, None \n007,007\na,1.0\nb,1\nc,1.10\n")
    texts = [("NA",), ("007",), ("a",), ("b",), ("c",)]
    expected = Examples("a.csv", Columns(("text",), "label"), texts, ["None", "007", "1", "1", "1.10"])
    assert read_examples(path, DataOptions()) == expected
    assert caplog.messages == ["a.csv: text from 'text', labels from 'label'."]


def test_incomplete_rows_are_left_out_and_reported(write, caplog):
    path = write("a.csv", 'text,label\n"a\nb",x\n ,y\nc,\n\ufefftext,label\nd,y\n')
    examples = read_examples(path, DataOptions())
    assert (examples.texts, examples.labels) == ([("a\nb",), ("d",)], ["x", "y"])
    assert caplog.messages == [
        "a.csv: left out 2 rows with an empty text or label (lines 4, 5).",
        "a.csv: left out 1 row with the header again (line 6).",
    ]


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "a\n\nb\n"), ("a.csv", "text\na\nb\n"), ("a.csv", "text,label\na,\nb,\n")]
)
def test_labels_can_be_optional(write, name, content):
    examples = read_examples(write(name, content), DataOptions(), require_labels=False)
    assert (examples.texts, examples.labels, examples.columns.label) == ([("a",), ("b",)], None, None)
    with pytest.raises(InputError, match="label"):
        read_examples(name, DataOptions())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a\n\nb\n"),
        ("a.csv", "text\na\n\nb\n"),
        ("a.csv", "id,text\n1,a\n2,\n\n3,b\n"),
        ("a.csv", "id,text\n1,a\n,\n3,b\n"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n\n{"text": "b"}\n'),
        ("a.jsonl", '{"text": "a"}\n{}\n{"text": "b"}\n'),
    ],
)
def test_streaming_answers_empty_rows(write, name, content):
    assert list(stream_texts(write(name, content), DataOptions())) == [("a",), ("",), ("b",)]


def test_an_empty_first_row_is_answered(write):
    path = write("a.csv", ",\n2,b\n")
    assert list(stream_texts(path, DataOptions(no_header=True, text=2))) == [("",), ("b",)]


def test_streaming_is_lazy(write):
    texts = stream_texts(write("a.csv", "text,label\n" + "a,x\n" * 1000 + "a,ragged,row\n"), DataOptions())
    assert next(texts) == ("a",)
    with pytest.raises(InputError, match="line 1002"):
        list(texts)


@pytest.mark.parametrize(
    ("content", "options", "known", "expected"),
    [
        ('Hello, there\n\n"text\n', {}, None, [("Hello, there",), ("",), ('"text',)]),
        ("{braces} first\nb\n", {}, None, [("{braces} first",), ("b",)]),
        ("label\nb\n", {}, None, [("label",), ("b",)]),
        ("a\tb\n\nc\td\n", {}, PAIR, [("a", "b"), ("", ""), ("c", "d")]),
        ('{"id": 1, "text": "a"}\n{"text": "b"}\n', {}, None, [("a",), ("b",)]),
        ('{"right": "b", "left": "a"}\n', {}, PAIR, [("a", "b")]),
        ('\ufeffid,Text\r\n1,"a, b"\r\n2,c\r\n', {}, None, [("a, b",), ("c",)]),
        ("sep=;\nid;text\n1;a\n2;b\n", {}, None, [("a",), ("b",)]),
        ('id\ttext\n1\t"open\n2\tb\n', {}, None, [('"open',), ("b",)]),
        ("id;wording\n1;a\n2;b\n", {"text": "wording"}, None, [("a",), ("b",)]),
        ("right,left\nb,a\n", {}, PAIR, [("a", "b")]),
        ("1\ta, b, c\n2\td\n", {"no_header": True, "text": 2}, None, [("a, b, c",), ("d",)]),
        ("", {}, None, []),
    ],
)
def test_standard_input_is_answered_line_by_line(monkeypatch, content, options, known, expected):
    raw = pipe(monkeypatch, content)
    texts = stream_texts("-", DataOptions(**options), Schema(known))
    for answered, text in enumerate(expected, 1):
        assert next(texts) == text
        assert len(raw.waiting) == len(expected) - answered
    assert list(texts) == []
    assert not raw.closed


def test_a_pair_needs_its_tab(monkeypatch):
    pipe(monkeypatch, "a\tb\nc\n")
    with pytest.raises(InputError, match="standard input, line 2: expected a pair"):
        list(stream_texts("-", DataOptions(), Schema(PAIR)))
