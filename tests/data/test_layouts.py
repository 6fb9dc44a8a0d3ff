from typing import get_args

import pytest

from bertsmith.choices import LayoutName
from bertsmith.data.cuts import random_cuts
from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.data.schema.layouts import LAYOUTS
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

ZHANG = '"3","A title","One\\ntwo, ""three"""\n'
BODY = 'One\ntwo, "three"'
FILES = [
    ("cola", "a.tsv", 'gj04\t0\t*\t"Who is?', ['"Who is?'], "0"),
    ("sst2", "a.tsv", "sentence\tlabel\nfine \t1\n", ["fine"], "1"),
    ("mrpc", "a.tsv", "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\ta\tb\n", ["a", "b"], "1"),
    ("stsb", "a.tsv", "index\tyear\tsentence1\tsentence2\tscore\n0\t2012\ta\tb\t5.000\n", ["a", "b"], 5.0),
    ("qqp", "a.tsv", "id\tquestion1\tquestion2\tis_duplicate\n1\ta\tb\t0\n", ["a", "b"], "0"),
    (
        "mnli",
        "a.tsv",
        "sentence1\tsentence2\tlabel1\tgold_label\na\tb\tneutral\tentailment\n",
        ["a", "b"],
        "entailment",
    ),
    ("qnli", "a.tsv", "index\tquestion\tsentence\tlabel\n0\ta\tb\tentailment\n", ["a", "b"], "entailment"),
    ("rte", "a.tsv", "index\tsentence1\tsentence2\tlabel\n0\ta\tb\tentailment\n", ["a", "b"], "entailment"),
    ("ag-news", "a.csv", ZHANG, [f"A title - {BODY}"], "3"),
    ("ag-news", "a.csv", "Class Index,Title,Description\n" + ZHANG, [f"A title - {BODY}"], "3"),
    ("ag-news-pair", "a.csv", ZHANG, ["A title", BODY], "3"),
    ("dbpedia", "a.csv", ZHANG, [f"A title {BODY}"], "3"),
    ("sogou", "a.tsv", "3\tzhong\tguo\\nren\n", ["zhong guo\nren"], "3"),
    ("yelp", "a.csv", '"5","Good\\nfood"\n', ["Good\nfood"], "5"),
    ("imdb", "a.tsv", "1\tC:\\new, old\n", ["C:\\new, old"], "1"),
    ("imdb", "a.csv", ",text,label\n0,Fine,1\n", ["Fine"], "1"),
    ("yahoo", "a.csv", '"5","Why?","","So\\nit is"\n', ["Why?", "So\nit is"], "5"),
    ("trec", "a.txt", "LOC:city Where is it ?\n", ["Where is it ?"], "LOC"),
    ("trec", "a.tsv", "LOC\tWhere is it ?\n", ["Where is it ?"], "LOC"),
]


def test_every_layout_is_offered_and_tested():
    assert set(get_args(LayoutName)) == set(LAYOUTS) == {layout for layout, *_ in FILES}


@pytest.mark.parametrize(("layout", "name", "content", "text", "label"), FILES)
def test_a_layout_finds_its_columns(tmp_path, layout, name, content, text, label):
    (tmp_path / name).write_text(content, encoding="utf-8")
    examples = read_examples(tmp_path / name, DataOptions(layout=layout))
    assert (examples.texts, examples.labels) == ([tuple(text)], [label])
    assert list(stream_texts(tmp_path / name, DataOptions(layout=layout))) == examples.texts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "yelp"}, "3 columns, and --layout yelp has 2"),
        ({"layout": "rte"}, "line 1 looks like data"),
        ({"layout": "dbpedia", "label": 2}, "sets the columns"),
    ],
)
def test_a_layout_that_does_not_fit(tmp_path, options, message):
    (tmp_path / "a.csv").write_text(ZHANG)
    with pytest.raises(InputError, match=message):
        read_examples(tmp_path / "a.csv", DataOptions(**options))


def test_cuts_fall_between_words_and_repeat():
    text = ("one two  three four",)
    assert set(random_cuts(text, 40, seed=0)) == {
        ("one", "two  three four"),
        ("one two", "three four"),
        ("one two  three", "four"),
    }
    assert (
        list(random_cuts(text, 9, seed=0)) == list(random_cuts(text, 9, seed=0)) != list(random_cuts(text, 9, seed=1))
    )
    assert list(random_cuts(("whole",), 2)) == [("whole",)] * 2
