"""Each line that is piped in gets one answer."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import stream_texts
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions


def piped(content, trained=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        known = Schema(trained and Columns((trained,), "label"))
        return [text for (text,) in stream_texts("-", DataOptions(**options), known)]


@pytest.mark.parametrize("trained", [None, "text", "review"])
@pytest.mark.parametrize("first", ["Great service, review", "Hello, question", "Call me; text", "One more thing, text"])
def test_a_text_that_holds_a_columns_name_is_no_header(first, trained):
    assert piped(f"{first}\nSlow, and rude\n", trained) == [first, "Slow, and rude"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("text\na\n", {}),
        ("id, text\n1, a\n", {}),
        ("date,review\n1,a\n", {}),
        ("Created at,Sent by,Message\n1,x,a\n", {}),
        ("Created at,review\n1,a\n", {"text": "review"}),
        ("review\na\n", {"trained": "review"}),
    ],
)
def test_headers(content, options):
    assert piped(content, **options) == ["a"]


@pytest.mark.parametrize("first", ["question", "Great service,review", "Thanks, text"])
def test_a_line_that_may_be_either_is_refused(first):
    with pytest.raises(InputError, match=r"may be a header or a text.*--text.*--no-header"):
        piped(f"{first}\nb\n")
    assert piped(f"{first}\nb\n", no_header=True) == [first, "b"]


def test_a_table_below_titles_is_not_answered_as_texts():
    with pytest.raises(InputError, match="line 3 is a header"):
        piped("Tickets of May\n\nid,text\n1,a\n")
    assert piped("a\nquestion, review\ntext\n") == ["a", "question, review", "text"]


def test_a_lone_cr_ends_no_row(tmp_path):
    content, expected = "a\rb\nc\r\r\nd\re", ["a b", "c", "d e"]
    (tmp_path / "a.txt").write_bytes(content.encode())
    assert piped(content) == [text for (text,) in stream_texts(tmp_path / "a.txt", DataOptions())] == expected
    assert piped("id,text\n1,a\rb\n") == ["a b"]


def test_lines_that_all_end_in_cr():
    assert piped("a\r\rb\r") == ["a", "", "b"]
    assert len(piped(f"{'a' * 999}\r" * 1500)) == 1500


def test_a_line_with_many_cr_has_the_usual_limit():
    with pytest.raises(InputError, match="line 2"):
        piped("a\n" + f"{'a' * 999}\r" * 1500)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(st.text("ab ,\r\x0b\x85\u2028"), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_as_many_answers_as_lines(lines, newline):
    assert piped("".join(line + newline for line in lines)) == [line.replace("\r", " ").strip() for line in lines]
