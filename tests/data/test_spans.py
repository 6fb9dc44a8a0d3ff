"""Character spans become the tags of the words that they cover, and parts of speech stay one to a word."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bertsmith
from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.data.schema.columns import Columns
from bertsmith.data.schema.opening import Schema
from bertsmith.data.schema.tags import are_word_tags, spans
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from tests import exports, tiny

quick = settings(derandomize=True, max_examples=12, deadline=None, database=None)
WORDS = st.lists(st.sampled_from(["Ada", "Zürich", "😀", "saw", "1984", "中"]), min_size=1, max_size=3)
PHRASES = st.lists(st.tuples(WORDS, st.sampled_from([None, "PER", "work of art"])), min_size=1, max_size=5)
WRITERS = exports.SPANS | {"nlu.yml": lambda rows: exports.rasa((exports.marked(*row), "a") for row in rows)}


def entities(examples):
    both = zip(examples.texts, examples.labels, strict=True)
    return [[(" ".join(words[start:end]), kind) for kind, start, end in spans(tags)] for words, tags in both]


@pytest.fixture
def read(tmp_path):
    def read_entities(*rows):
        (tmp_path / "a.jsonl").write_text(exports.jsonl({"text": text, "label": marks} for text, marks in rows))
        return entities(read_examples(tmp_path / "a.jsonl", DataOptions()))

    return read_entities


def join(phrases, length=len):
    text, marks = "", []
    for words, kind in phrases:
        marks += [[length(text), length(text + " ".join(words)), kind]] if kind else []
        text += " ".join(words) + " "
    return text.strip(), marks


@pytest.mark.parametrize("name", WRITERS)
@quick
@given(st.lists(PHRASES, max_size=3))
def test_spans_round_trip(tmp_path_factory, name, drawn):
    drawn = [[(["Ada", "King"], "PER"), (["ran"], None)], *drawn]
    rows = list(map(join, drawn))
    (path := tmp_path_factory.getbasetemp() / name).write_text(WRITERS[name](rows), encoding="utf-8")
    examples = read_examples(path, DataOptions(task="tagging" if name == "nlu.yml" else None))
    assert entities(examples) == [[(" ".join(words), kind) for words, kind in row if kind] for row in drawn]
    for columns in examples.columns, Columns(("tokens",), "tags"):
        assert list(stream_texts(path, DataOptions(), Schema(columns, "tagging"))) == [(text,) for text, _ in rows]


@settings(quick, max_examples=100)
@given(st.lists(PHRASES, max_size=3))
def test_offsets_in_utf16_units(tmp_path_factory, drawn):
    drawn = [[(["😀"], None), (["Ada"], "PER")], *drawn]
    rows = [join(phrases, lambda text: len(text.encode("utf-16-le")) // 2) for phrases in drawn]
    (path := tmp_path_factory.getbasetemp() / "units.jsonl").write_text(exports.SPANS["doccano.jsonl"](rows))
    expected = [[(" ".join(words), kind) for words, kind in row if kind] for row in drawn]
    assert entities(read_examples(path, DataOptions())) == expected


def test_a_row_that_fits_both_counts_is_read_as_the_others(read):
    unclear = ("😀北京很大", [[2, 4, "LOC"]])
    assert read(unclear, ("😀 in Oslo", [[6, 10, "LOC"]])) == [[("北 京", "LOC")], [("Oslo", "LOC")]]
    assert read(unclear) == [[("京 很", "LOC")]]


def test_a_span_follows_its_own_text(read):
    assert read(("a\nb\nin Oslo now", [{"start": 9, "end": 13, "text": "Oslo", "labels": ["LOC"]}])) == [
        [("Oslo", "LOC")]
    ]


def test_spans_that_do_not_fit_the_words_are_counted(read, caplog):
    rows = [
        ("Berliners met  Ada ", [[0, 6, "LOC"], [14, 19, "PER"], [15, 18, "PER"]]),
        ("the Bank of Rome", [[12, 16, "LOC"], [4, 16, "ORG"], [3, 4, "X"]]),
        ("one two six", [[4, 11, "B"], [0, 7, "A"]]),
        ("short", [[0, 9, "X"]]),
    ]
    assert read(*rows) == [[("Berliners", "LOC"), ("Ada", "PER")], [("Bank of Rome", "ORG")], [("one two", "A")]]
    assert "widened 1 of 8 spans that cut a word to whole words (line 1)" in caplog.text
    assert "left out 2 of 8 spans that overlap a longer or earlier one (lines 2, 3)" in caplog.text
    assert "left out 1 of 8 spans that cover no word (line 2)" in caplog.text
    assert "a span lies outside the text (line 4)" in caplog.text


def test_offsets_that_fit_nowhere_are_refused(read):
    with pytest.raises(InputError, match="11 of 11 spans start or end inside a word"):
        read(*[("Rome is old", [[0, 3, "LOC"]])] * 11)
    with pytest.raises(InputError, match="line 2: 'label' holds something other than spans"):
        read(("Rome", [[0, 4, "LOC"]]), ("Oslo", [[0, "LOC"]]))


def test_tokenized_text_is_split_at_spaces(read):
    assert read(("see a/b :-) now , then .", [[4, 11, "X"]])) == [[("a/b :-)", "X")]]


def test_spans_in_parquet_and_in_memory(tmp_path, encoder):
    records = [{"text": f"in Oslo {n}", "spans": [{"start": 3, "end": 7, "label": "LOC"}]} for n in range(2)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert entities(read_examples(tmp_path / "a.parquet", DataOptions())) == [[("Oslo", "LOC")]] * 2
    assert bertsmith.check(records, model=encoder).labels == {"LOC": 2}


def test_lists_of_words_and_tags_outrank_spans(tmp_path):
    record = {"text": "a b", "tokens": ["a", "b"], "ner_tags": ["O", "B-X"], "spans": [[0, 1, "Y"]]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_examples(tmp_path / "a.jsonl", DataOptions()).labels == [("O", "B-X")]


def test_prodigys_single_spans_are_joined(tmp_path):
    marks = {"accept": [[0, 3, "PER"], [8, 12, "LOC"]], "reject": [[4, 7, "ORG"]]}
    rows = [
        exports.question(0, "Ada saw Rome", answer, spans=exports.objects([span]), _view_id="ner")
        for answer in marks
        for span in marks[answer]
    ]
    (tmp_path / "a.jsonl").write_text(exports.jsonl(rows))
    assert entities(read_examples(tmp_path / "a.jsonl", DataOptions())) == [[("Ada", "PER"), ("Rome", "LOC")]]


def test_a_tagger_learns_spans_that_end_inside_hyphenated_words(encoder, tmp_path):
    pets = tiny.TOPICS["animal"]
    rows = [
        (f" {a} {pet}-{b}", [[len(a) + 2, len(a + pet) + 2, "PET"]])
        for pet in pets
        for a, b in zip(tiny.FILLERS, tiny.FILLERS[1:], strict=False)
    ]
    (data := tmp_path / "a.json").write_text(exports.SPANS["label-studio.json"](rows))
    (one := tmp_path / "one.jsonl").write_text(exports.SPANS["prodigy.jsonl"](rows[:1]))
    result = bertsmith.finetune(data, out=tmp_path / "out", model=encoder, eval=one, steps=40, lr=3e-3)
    assert result.metrics["f1"] == bertsmith.evaluate(tmp_path / "out", one).metrics["f1"] == 1
    predicted = bertsmith.predict(tmp_path / "out", data)
    assert [[[e.start, e.end, e.label] for e in each.entities] for each in predicted] == [marks for _, marks in rows]


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        (["PROPN PROPN PROPN VERB"], True),
        (["RD S E S V"], True),
        (["PER PER O LOC"], False),
        (["author author author title title"], False),
        (["B M E S"], False),
        (["B-NOUN I-NOUN B-VERB"], False),
    ],
)
def test_which_tags_belong_to_one_word(sentences, expected):
    assert are_word_tags([tags.split() for tags in sentences]) is expected


def test_parts_of_speech_never_merge(encoder, tmp_path):
    def tag(word):
        return "ADJ" if word in tiny.FILLERS else "NOUN"

    texts = [text for text, _ in tiny.rows(60)]
    lines = (
        f"{n}\t{word}\t_\t{tag(word)}" + "\t_" * 6 + "\n" * (1 + (n == len(text.split())))
        for text in texts
        for n, word in enumerate(text.split(), 1)
    )
    (data := tmp_path / "a.conllu").write_text("".join(lines))
    bertsmith.finetune(data, out=tmp_path / "out", model=encoder, steps=40, lr=3e-3)
    (found,) = bertsmith.predict(tmp_path / "out", ["big old cat dog"])
    assert [(each.text, each.label) for each in found.entities] == [
        (word, tag(word)) for word in ["big", "old", "cat", "dog"]
    ]

    other = tiny.save(
        tmp_path / "other", kind=transformers.AutoModelForTokenClassification, id2label={0: "ADJ", 1: "NOUN"}
    )
    words = [each for found in bertsmith.predict(other, data) for each in found.entities]
    assert [each.text for each in words] == " ".join(texts).split()
    accuracy = sum(each.label == tag(each.text) for each in words) / len(words)
    assert bertsmith.evaluate(other, data).metrics["f1"] == pytest.approx(accuracy)
