"""Tables that are read with no option: without a header, with other quotes, with 0/1 columns, with several fields."""

import csv
import io
import re
from collections import Counter
from itertools import chain
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

CASES = Path(__file__).parent / "cases"
ROWS = [(f"the text number {n}", ["ham", "spam"][n % 2]) for n in range(8)]
quick = settings(derandomize=True, max_examples=30, deadline=None, database=None)


def pairs(examples):
    return [(*text, label) for text, label in zip(examples.texts, examples.labels, strict=True)]


def lines(pattern, rows=ROWS):
    return "".join(pattern.format(*row, n=n) + "\n" for n, row in enumerate(rows))


def read_from(folder, content, name="a.csv", schema=None, **options):
    (folder / name).write_text(content, encoding="utf-8")
    return read_examples(folder / name, DataOptions(**options), schema)


@pytest.fixture
def read(tmp_path):
    return lambda *arguments, **options: read_from(tmp_path, *arguments, **options)


@pytest.mark.parametrize(
    ("name", "options", "row", "text"),
    [
        ("at_label.txt", {}, 0, "tracking shows nothing today ."),
        ("single_quotes.csv", {}, 0, "tracking shows nothing today; please help"),
        ("single_quotes.csv", {"no_header": True}, 3, "the parcel is late again; please help"),
        ("spill_columns.csv", {}, 5, "Hello there, my account is locked again, please call back"),
    ],
)
def test_cases_with_one_class(name, options, row, text, caplog):
    examples = read_examples(CASES / name, DataOptions(**options))
    assert Counter(examples.labels) == {"billing": 8, "login": 8, "shipping": 8}
    assert examples.texts[row] == (text,)
    assert ("joined to the text again (line 7)" in caplog.text) == name.startswith("spill")


@pytest.mark.parametrize("name", ["no_label_rows.csv", "onehot.csv"])
def test_cases_with_several_labels(name, caplog):
    examples = read_examples(CASES / name, DataOptions())
    assert (examples.task, len(examples.texts), examples.labels.count(())) == ("multilabel", 28, 4)
    assert Counter(chain(*examples.labels)) == {"billing": 11, "login": 9, "shipping": 15}
    assert not caplog.messages


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "collection"])
@pytest.mark.parametrize(
    "pattern",
    ["{0},{1}", "{1},{0}", "{0};{1}", "{1}\t{0}", "{0}@{1}", "{1}|{0}", '{1},"{0}"', "{1};'{0}'", "{n}\t{1}\t{0}"],
)
def test_no_header(read, name, pattern, caplog):
    assert pairs(read(lines(pattern), name)) == ROWS
    assert not caplog.messages


@pytest.mark.parametrize("delimiter", "@;|\t,")
@quick
@given(st.lists(st.text("ab ,;@|é'", max_size=8), min_size=6, max_size=9), st.booleans())
def test_a_text_may_hold_the_delimiter(tmp_path_factory, delimiter, middles, label_first):
    rows = [*ROWS, *((f"{n} some text {middle} x{n}", "ham") for n, middle in enumerate(middles))]
    content = lines(f"{{1}}{delimiter}{{0}}" if label_first else f"{{0}}{delimiter}{{1}}", rows)
    assert pairs(read_from(tmp_path_factory.getbasetemp(), content, "a.txt")) == rows


@pytest.mark.parametrize(("name", "title", "pattern"), [("a.tsv", "", "{1};{0}"), ("a.txt", "Messages\n", "{1}\t{0}")])
def test_no_header_in_an_untidy_file(read, name, title, pattern):
    assert pairs(read(title + lines(pattern, ROWS * 2), name)) == ROWS * 2


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("text", ["@airline {}", "{} @airline"])
@pytest.mark.parametrize("pattern", ["{1},{0}", "{0};{1}"])
def test_a_mention_is_no_label(read, name, text, pattern):
    rows = [(text.format(each), label) for each, label in ROWS]
    assert pairs(read(lines(pattern, rows), name)) == rows


def test_numbers_as_labels_without_a_header(read):
    assert read(lines("{1} {0}", [(text, n % 2) for n, (text, _) in enumerate(ROWS)]), "a.txt").labels == ["0", "1"] * 4
    scores = [n / 4 for n in range(1, 13)]
    assert read(lines("some text here {n}\t{0}", zip(scores)), "a.tsv").labels == scores


def test_the_first_class_may_recur_late(read):
    rows = [("a rare first text", "rare"), *ROWS * 40, ("a rare last text", "rare")]
    assert pairs(read(lines("{0},{1}", rows))) == rows


@pytest.mark.parametrize("header", ["sms,spam", "What went wrong today?,team"])
def test_a_row_that_may_be_either_is_refused(read, header):
    with pytest.raises(InputError, match=r"line 1 looks like data.*--no-header"):
        read(f"{header}\n" + lines("{0},{1}"))


@pytest.mark.parametrize(
    "pattern", ["Hello, this is text {n}", "please write to me{n}@example.com", "it is late; text number {n} is too"]
)
def test_prose_stays_a_text_a_line(read, pattern):
    with pytest.raises(InputError, match="no labels"):
        read(lines(pattern), "a.txt")


@pytest.mark.parametrize(("name", "pattern"), [("a.txt", "{0}@{1}"), ("a.csv", "{1},{0}"), ("a.txt", "{0}")])
def test_a_model_trained_without_a_header_finds_the_text(tmp_path, name, pattern):
    (tmp_path / name).write_text(lines(pattern))
    texts = stream_texts(tmp_path / name, DataOptions(), Schema(Columns(("1",), "2"), "classification"))
    assert list(texts) == [row[:1] for row in ROWS]


def test_a_models_layout_comes_before_inference(read):
    schema = Schema(Columns(("2",), "1"), "classification", ["1", "2"], "yelp")
    assert read("1,a good\\nplace to eat\n2,not a good place\n", schema=schema).texts[0] == ("a good\nplace to eat",)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@quick
@given(
    st.lists(st.text("ab ,;'é\n", min_size=1, max_size=8).map(str.strip).filter(bool), max_size=6),
    st.sampled_from(",;"),
)
def test_single_quotes_round_trip(tmp_path_factory, quoting, texts, delimiter):
    rows, file = [("one, two; three", "a"), *((text, "b") for text in texts)], io.StringIO()
    csv.writer(file, delimiter=delimiter, quotechar="'", quoting=quoting).writerows([("text", "label"), *rows])
    assert pairs(read_from(tmp_path_factory.getbasetemp(), file.getvalue())) == rows


def test_apostrophes(read):
    content = "label;text\na;'I can't; sorry'\nb;'it\\'s; late'\na;the users' page\nb;say 'hi'\n"
    assert [text for (text,) in read(content).texts] == ["I can't; sorry", "it's; late", "the users' page", "say 'hi'"]
    assert read("text,label\n'tis so,a\n'Quoted',b\n\"a, b\",a\n").texts == [("'tis so",), ("'Quoted'",), ("a, b",)]


def test_a_row_may_omit_its_empty_last_cells(read, caplog):
    assert pairs(read("text,label,note\na,x\nb,y,unsure\nc,x\n")) == [("a", "x"), ("b", "y"), ("c", "x")]
    assert "line 2: the row ends early" in caplog.text
    assert read("text\tlabels\nwell, thanks\na\tx|y\nb\tx\nc\ty\n", "a.tsv").labels == [(), ("x", "y"), ("x",), ("y",)]


@pytest.mark.parametrize(
    ("content", "last", "warning"),
    [
        ("text,label,,\n" + lines("{0},{1},,") + "one, two, three,ham\n", "one, two, three", "joined.*line 10"),
        ("label,text,Unnamed: 2\n" + lines("{1},{0},") + "ham,one, two\n", "one, two", "joined.*line 10"),
        (lines("{1},{0},,") + "ham,one, two,\n", "one, two", "joined.*line 9"),
        ("text,,label\n" + lines("{0},,{1}") + "one,two,ham\n", "one", "not used.*line 10"),
        ("text,label,\n" + lines("{0},{1},") + "one,ham,ask Ann\n", "one", "not used.*line 10"),
    ],
)
def test_unnamed_columns_are_never_dropped_silently(read, caplog, content, last, warning):
    assert pairs(read(content)) == [*ROWS, (last, "ham")]
    assert re.search(warning, caplog.text)


def test_merged_label_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in [
        [],
        [None, "text", "label"],
        *([None, text, label] for text, label in zip("abcde", ["x", None, "y", None, None], strict=True)),
    ]:
        book.active.append(row)
    book.active.merge_cells("C3:C4")
    book.active.merge_cells("C5:C6")
    book.save(tmp_path / "a.xlsx")
    assert pairs(read_examples(tmp_path / "a.xlsx", DataOptions())) == [("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("text,a,b\nx,1,0\ny,TRUE,1.0\nz,0,0\n", [("a",), ("a", "b"), ()]),
        ("text,a,b,c\nx,1,,\ny,1,1,\n" + "z,,,\n" * 200 + "w,,,1\n", [("a",), ("a", "b"), *[()] * 200, ("c",)]),
        ("wording,question,quality\nx y z,1,0\ny z x,0,1\n", [("question",), ("quality",)]),
        ("text,label,urgent,vip\nx,a,1,0\ny,b,0,1\n", ["a", "b"]),
    ],
)
def test_a_column_for_each_label(read, content, labels):
    assert read(content).labels == labels


def test_a_stray_value_among_flags_is_named(read):
    with pytest.raises(InputError, match="line 18: 'd' holds 'n/a'"):
        read("text,a,b,c,d\n" + lines("{0},1,0,1,0") * 2 + "last,1,0,0,n/a\n")


def test_flags_beside_a_column_of_classes_decide_nothing(read):
    with pytest.raises(InputError, match="several columns could hold the label"):
        read("text,team,urgent,vip\n" + lines("{0},{1},1,0"))


def test_one_hot_columns_as_single_classes(read):
    content = "text,a,b\nx,1,0\ny,0,1\n"
    trained = read(content, task="classification")
    assert (
        trained.labels == read(content, schema=Schema(trained.columns, trained.task, ["a", "b"])).labels == ["a", "b"]
    )


@pytest.mark.parametrize(
    ("header", "kinds", "text"),
    [
        ("body,subject,label", "ppc", ["subject+body"]),
        ("Ticket Subject,Ticket Description,category", "opc", ["Ticket Subject+Ticket Description"]),
        ("Summary,Description,Comment,team", "pppc", ["Summary+Description"]),
        ("title,description,body,label", "pppc", ["title+description+body"]),
        ("product_title,review_headline,review_body,stars", "pppc", ["review_headline+review_body"]),
        ("title,text,subject,label", "ppcc", ["title+text"]),
        ("title,comment,label", "ppc", ["title+comment"]),
        ("text,subject", "pc", ["text"]),
        ("text,description,label", "pcc", ["text"]),
        ("subject,body,answer,label", "pppc", ["subject+body"]),
        ("title,premise,hypothesis,label", "pppc", ["premise", "hypothesis"]),
        ("title,question,answer,label", "pppc", ["question", "answer"]),
        ("question,answer,category", "ppc", ["question"]),
        ("question,answer,label", "pdc", ["question"]),
        ("question,answer,label", "ppn", ["question"]),
        ("text,title,label", "pdc", ["text"]),
        ("message,details,category", "pdc", ["message"]),
        ("subject,body,summary,label", "ppdc", ["subject+body"]),
    ],
)
def test_which_fields_are_joined(read, header, kinds, text):
    # Prose, the class, its description, other classes, and many classes.
    cells = {
        "p": "{0}",
        "c": "{1}",
        "d": "this one is filed under {1} by the people at the desk",
        "o": "{2}",
        "n": "{n}",
    }
    rows = [(*row, "ab"[n < 4]) for n, row in enumerate(ROWS)]
    assert list(read(f"{header}\n" + lines(",".join(map(cells.get, kinds)), rows)).columns.text) == text


def test_the_description_of_one_of_many_classes_is_not_joined(read, caplog):
    rows = [(f"the text number {n}", f"class {n % 70}") for n in range(100)]
    assert pairs(read("text,label,description\n" + lines("{0},{1},all about {1}", rows))) == rows
    assert "'description' is not used" in caplog.text


def test_a_title_and_a_body_without_a_header(read):
    body = "and a body that goes on for a good deal longer than its title does {n}"
    assert read(lines("{1},{0}," + body)).columns == Columns(("2+3",), "1")
    for pair in ("{1},{0}?," + body, "{1},{0},another text number {n}"):
        with pytest.raises(InputError, match="several columns could hold the text"):
            read(lines(pair))


def test_colas_columns(read):
    rows = [(text, n % 2, "" if n % 2 else "*", "ab"[n < 4]) for n, (text, _) in enumerate(ROWS)]
    assert read(lines("{3}\t{1}\t{2}\t{0}", rows), "a.tsv").columns == Columns(("4",), "2")
    with pytest.raises(InputError, match="several columns could hold the label"):
        read(lines("{3}\t{1}\t{0}", rows), "a.tsv")


@pytest.mark.parametrize(("pattern", "text"), [("{0};Thanks", "{0};Thanks"), ("2 {0}", "2 {0}"), ("{0};{1}", "{0}")])
def test_prediction_splits_off_only_the_models_labels(tmp_path, pattern, text):
    (tmp_path / "a.txt").write_text(lines(pattern))
    schema = Schema(Columns(("1",), "2"), "classification", ["ham", "spam"])
    assert list(stream_texts(tmp_path / "a.txt", DataOptions(), schema)) == [(text.format(*row),) for row in ROWS]


def test_apostrophes_in_unquoted_cells_are_no_quotes(read):
    rows = [("'' good '' or '' bad ''", "ham"), ("'s a fine film", "spam"), *ROWS, ("it is the boys'", "ham")]
    assert pairs(read("text\tlabel\n" + lines("{0}\t{1}", rows), "a.tsv")) == rows


def test_either_field_may_be_empty(read):
    content = "subject,body,label\nHelp,,a\n,it is late,b\nRefund,I paid twice,a\n,,b\nsubject,body,label\n"
    joined = read(content)
    assert (joined.texts, joined.left_out) == ([("Help",), ("it is late",), ("Refund\n\nI paid twice",)], 2)
    assert read(content, text="2+1").texts[2] == ("I paid twice\n\nRefund",)
    assert read(content, text=["subject", "body"]).texts == [
        ("Help", ""),
        ("", "it is late"),
        ("Refund", "I paid twice"),
    ]
    assert read(content, schema=Schema(Columns(("body",), "label"))).texts == [("it is late",), ("I paid twice",)]


def test_a_file_with_only_some_of_the_trained_fields(read, caplog):
    schema = Schema(Columns(("subject+details",), "label"))
    assert read("text,label\nx,a\n", schema=schema).texts == [("x",)]
    assert not caplog.messages
    assert read("details,notes,label\nx,y,a\n", schema=schema).texts == [("x",)]
    assert "only a part of the text that training used ('subject+details')" in caplog.text


def test_a_tagger_reads_one_column(tmp_path):
    (tmp_path / "a.csv").write_text("title,text\nNews,Ann is in Rome\n")
    assert list(stream_texts(tmp_path / "a.csv", DataOptions(), Schema(task="tagging"))) == [("Ann is in Rome",)]


NAMES = ["", "id", "subject", "title", "text", "body", "description", "comment", "label", "quality", "x", "a b c d"]
CELLS = ["the text number {n}", "class{0}", "{0}", "{n}", "{n}.5", "", "\"['a', 'b']\"", "a|b{0}", "#N/A"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(CELLS)), min_size=1, max_size=5),
    st.booleans(),
    st.sampled_from([None, Columns(("subject+body",), "label"), Columns(("2",), "1")]),
)
def test_training_and_prediction_read_the_same_texts(tmp_path_factory, columns, header, known):
    names, cells = (",".join(each) for each in zip(*columns, strict=True))
    folder, rows = tmp_path_factory.getbasetemp(), lines(cells, [[n % 2] for n in range(12)])
    try:
        examples = read_from(folder, f"{names}\n" * header + rows, schema=Schema(known))
    except InputError:
        return
    if examples.task != "tagging" and "#N/A" not in cells:
        streamed = stream_texts(folder / "a.csv", DataOptions(), Schema(examples.columns, examples.task))
        assert set(examples.texts) <= set(streamed)
