import pytest

from bertsmith.data.examples import read_examples
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

ONE = Columns(("wording",), "team")
PAIR = Columns(("left", "right"), "team")


@pytest.fixture
def choose(tmp_path):
    def choose(header, kinds, known=None, require_labels=True, **options):
        """Each letter of `kinds` fills a column: with prose, classes or numbers that never repeat."""
        cells = {"p": "the text number {0}", "c": "class{1}", "n": "{0}"}
        row = ",".join(cells[kind] for kind in kinds)
        path = tmp_path / "a.csv"
        path.write_text("\n".join([header, *(row.format(i, i % 2) for i in range(12))]))
        columns = read_examples(path, DataOptions(**options), Schema(known), require_labels=require_labels).columns
        return (*columns.text, columns.label)

    return choose


@pytest.mark.parametrize(
    ("header", "kinds", "expected"),
    [
        ("Category , Sentence", "cp", ("Sentence", "Category")),
        (",comment,text,category,label", "nppcc", ("text", "label")),
        ("premise,hypothesis,label", "ppc", ("premise", "hypothesis", "label")),
        ("index,question,sentence,label", "nppc", ("question", "sentence", "label")),
        ("Quality,#1 ID,#2 ID,#1 String,#2 String", "cnnpp", ("#1 String", "#2 String", "Quality")),
        ("ticket,team,wording", "ncp", ("wording", "team")),
        ("user_id,text,team", "cpc", ("text", "team")),
    ],
)
def test_usual_names_or_the_only_sensible_choice(choose, header, kinds, expected):
    assert choose(header, kinds) == expected


def test_options_beat_known_columns_which_beat_usual_names(choose):
    table = ("text,label,Wording,team,notes,mood", "pcpcpc")
    assert choose(*table) == ("text", "label")
    assert choose(*table, ONE) == ("Wording", "team")
    assert choose(*table, ONE, text=" NOTES", label=6) == ("notes", "mood")
    assert choose(*table, text=[3, "text"]) == ("Wording", "text", "label")
    assert choose("text,label", "pc", ONE) == ("text", "label")
    assert choose("a,b,c", "ppc", PAIR) == ("a", "b", "c")


def test_without_a_header_positions_are_the_names(choose):
    assert choose("", "cp", no_header=True) == ("2", "1")
    assert choose("", "ccpp", Columns(("4",), "2"), no_header=True) == ("4", "2")
    assert choose(",text,label", "npc", Columns(("1",), "2")) == ("text", "label")


def test_a_question_as_header_is_accepted_by_name(choose):
    assert choose("What went wrong today?,team", "pc", text="what went wrong today?")[1] == "team"


def test_optional_labels_are_not_guessed_against_known_columns(choose):
    assert choose("text,channel", "pc", require_labels=False) == ("text", "channel")
    assert choose("text,channel", "pc", ONE, require_labels=False) == ("text", None)
    assert choose("id,text", "np", require_labels=False) == ("text", None)


@pytest.mark.parametrize(
    ("header", "kinds", "options", "message"),
    [
        ("claim,evidence,label", "ppc", {}, r"several columns could hold the text \('claim', 'evidence'\).*--text"),
        ("text,category,intent", "pcc", {}, r"could hold the label \('category', 'intent'\).*--label"),
        ("text,text,label", "ppc", {}, "several columns could hold the text"),
        ("text,text,label", "ppc", {"text": "text"}, "2 columns named 'text'"),
        ("text,serial", "pn", {}, "found no label column. Its columns are 'text', 'serial'"),
        ("text,label", "pc", {"text": "body"}, "no column 'body'. Give --text one of 'text', 'label'"),
        ("text,label", "pc", {"label": 0}, "no column '0'"),
        ("text,label", "pc", {"label": 3}, "no column '3'"),
        ("text,label", "pc", {"text": "text", "label": 1}, "--text and --label name the same column"),
        ("text,label", "pc", {"text": ["text", 1]}, "same column"),
        ("text,label", "pc", {"text": ["a", "b", "c"]}, "--text is given 3 times"),
        ("text,label", "pc", {"known": PAIR}, "training used a pair"),
        ("premise,hypothesis,label", "ppc", {"known": ONE}, "training used one text"),
    ],
)
def test_refusals(choose, header, kinds, options, message):
    with pytest.raises(InputError, match=message):
        choose(header, kinds, **options)
