"""Annotation tools' exports give the texts and classes that were annotated."""

import json
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertsmith
from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.tasks.base import task_class
from tests import exports
from tests.exports import annotation, flat, jsonl, question, task

quick = settings(derandomize=True, max_examples=12, deadline=None, database=None)
TEXT = st.lists(st.sampled_from(["late", "café,", '"Pay"', "😀", "[1]", "{a}", "中文", "#", "it's"]), min_size=1)
CLASSES = st.sets(st.sampled_from(["billing", "login", "Zürich"]), min_size=1).map(sorted)


@pytest.fixture
def read(tmp_path):
    def texts_and_labels(name, content, **options):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        examples = read_examples(tmp_path / name, DataOptions(**options))
        return [(*text, label) for text, label in zip(examples.texts, examples.labels, strict=True)]

    return texts_and_labels


@pytest.mark.parametrize(
    ("name", "kind", "rows", "left_out", "classes"),
    [
        ("labelstudio_choices.csv", "multilabel", None, 0, {"billing", "login", "shipping", "returns"}),
        ("labelstudio_choices_topic.csv", "multilabel", 24, 0, {"billing", "login", "shipping"}),
        ("labelstudio_full.json", "classification", 12, 0, {"billing", "login", "shipping"}),
        ("prodigy_reject.jsonl", "classification", 12, 12, None),
        ("prodigy_spans.jsonl", "tagging", 9, 3, {"PER": 9, "ORG": 9, "LOC": 9}),
        ("doccano_spans.jsonl", "tagging", 12, 0, {"PER": 12, "ORG": 12, "LOC": 12}),
        ("spacy_cats.jsonl", "multilabel", 24, 0, {"billing", "login", "shipping"}),
        ("fasttext.txt", "multilabel", 24, 0, {"billing", "login", "shipping"}),
        ("nlu.yml", "classification", 12, 0, {"billing": 4, "login": 4, "shipping": 4}),
        ("treebank.conllu", "tagging", 12, 0, {"PROPN": 48, "VERB": 12, "ADP": 12, "PUNCT": 12}),
        ("annotator_column.iob2", "tagging", None, 0, {"LOC"}),
    ],
)
def test_whole_files(name, kind, rows, left_out, classes):
    examples = read_examples(Path(__file__).parent / "cases" / name, DataOptions())
    counts = Counter(task_class(kind).classes(examples))
    assert (examples.task, len(examples.texts), examples.left_out) == (kind, rows or len(examples.texts), left_out)
    assert classes in (None, counts, set(counts))


@pytest.mark.parametrize("name", exports.CLASSES)
@quick
@given(st.lists(st.tuples(TEXT, CLASSES), max_size=4))
def test_classes_round_trip(tmp_path_factory, name, drawn):
    rows = [("my card was charged", ["billing"]), ("it will not open", ["login"])]
    rows += [(f"{' '.join(words)} no. {number}", classes) for number, (words, classes) in enumerate(drawn)]
    (path := tmp_path_factory.getbasetemp() / name).write_text(exports.CLASSES[name](rows), encoding="utf-8")
    examples, several = read_examples(path, DataOptions()), any(len(classes) > 1 for _, classes in rows)
    assert examples.texts == [(text,) for text, _ in rows]
    assert examples.labels == [tuple(classes) if several else classes[0] for _, classes in rows]
    texts = stream_texts(path, DataOptions(), Schema(examples.columns, examples.task))
    assert list(dict.fromkeys(texts)) == examples.texts


def choose(*names, **more):
    return annotation({"choices": list(names)}, **more)


def test_label_studio_gives_one_answer_for_each_task(read, tmp_path, caplog):
    tasks = [
        task("cancelled", choose("x", was_cancelled=True), choose("a")),
        task("majority", choose("b"), choose("b"), choose("x")),
        task("latest", choose("a", updated_at="2024-02"), choose("x", updated_at="2024-01")),
        task("truth", choose("b", ground_truth=True), choose("x"), choose("x")),
        task("skipped", choose("x", was_cancelled=True)),
        task("predicted", predictions=[choose("x")]),
        task("no answer", annotation(), data={"text": "no answer", "kind": "x"}),
    ]
    assert read("a.json", tasks) == [("cancelled", "a"), ("majority", "b"), ("latest", "a"), ("truth", "b")]
    assert "2 rows without a label: skipped or not annotated in Label Studio (records 5, 6)" in caplog.text
    assert "left out 1 row with an empty text or label (record 7)" in caplog.text
    assert "disagree on 2 texts (records 2, 3)" in caplog.text
    assert len(list(stream_texts(tmp_path / "a.json", DataOptions()))) == len(tasks)
    assert read("a.json", tasks, text="data.text") == read("a.json", tasks)
    assert read("a.json", tasks[0]) == [("cancelled", "a")]


def test_label_studios_flat_rows_are_merged_by_task(read):
    rows = [flat(0, "it is late", name, annotation_id=n) for n, name in enumerate("aab", 1)]
    rows += [flat(1, "it is gone", "b"), flat(2, "it is new", None, annotation_id=None, annotator=None)]
    assert read("a.json", rows) == [("it is late", "a"), ("it is gone", "b")]


def test_label_studios_controls(read):
    def answers(text, mood, stars):
        values = {"mood": {"choices": [mood]}, "area": {"taxonomy": [["a", mood]]}, "n": {"rating": stars}}
        result = [annotation(value, name=name)["result"][0] for name, value in values.items()]
        return task(text, {"result": [*result, {"type": "relation", "from_id": "a"}]})

    tasks = [answers("one", "Yes, partly", 1), answers("two", "Yes", 5)]
    with pytest.raises(InputError, match=r"annotations in 'mood', 'area', 'n'\. Choose one with --label"):
        read("a.json", tasks)
    assert read("a.json", tasks, label="Mood") == [("one", "Yes, partly"), ("two", "Yes")]
    assert read("a.json", tasks, label="area")[1] == ("two", "a > Yes")
    assert read("a.json", tasks, label="n", task="regression") == [("one", 1), ("two", 5)]


def test_an_export_with_nothing_annotated_says_so(read):
    with pytest.raises(InputError, match="only 1 row without a label: skipped"):
        read("a.json", [task("a", choose("x", was_cancelled=True))])


def test_prodigys_rejections_of_a_single_label_are_the_other_class(read):
    rows = [question(n, answer, answer, label="SPAM") for n, answer in enumerate(["accept", "reject", "ignore"])]
    typed = [*rows[:2], question(2, "a", "Accept ", label="SPAM"), question(3, "b", "maybe", label="SPAM")]
    assert read("a.jsonl", jsonl(typed))[1:] == [("reject", "not SPAM"), ("a", "SPAM")]
    assert read("a.jsonl", jsonl(rows)) == [("accept", "SPAM"), ("reject", "not SPAM")]
    assert [label for _, label in read("a.jsonl", jsonl(rows), label="answer")] == ["accept", "reject", "ignore"]


def test_prodigys_options(read):
    more = {"options": [{"id": 0, "text": "sad"}, {"id": 1, "text": "glad"}]}
    rows = [question(n, f"t{n}", accept=ids, **more) for n, ids in enumerate([[1], [0], []])]
    assert read("a.jsonl", jsonl(rows)) == [("t0", "glad"), ("t1", "sad")]
    rows = [row | {"config": {"choice_style": "multiple"}} for row in rows]
    assert read("a.jsonl", jsonl(rows)) == [("t0", ("glad",)), ("t1", ("sad",)), ("t2", ())]


def test_spacys_cats(read):
    assert read("a.json", [["a", {"cats": {"X": True}}], ["b", {"cats": {"X": 0}}]]) == [("a", "X"), ("b", "not X")]
    rows = [["a", {"cats": {"X": 0.9, "Y": 0.1}}], ["b", {"cats": {"X": 0, "Y": 0}}], ["c", {"cats": {}}], None]
    assert read("a.json", rows) == [("a", ("X",)), ("b", ())]


def test_doccanos_unannotated_rows_and_a_class_with_a_hash(read):
    content = "ID,Text,Label,Comments\n1,one,C#,\n2,two,,\n3,three,Java,\n"
    assert read("a.csv", content) == [("one", "C#"), ("three", "Java")]
    assert read("a.csv", content + "4,four,Go#Java,", text=2, label=3)[-1] == ("four", ("Go", "Java"))


def test_a_hash_after_a_space_is_part_of_a_name(read):
    assert read("a.csv", "id,text,label,comments\n1,one,line #1,\n2,two,line #2,\n")[0] == ("one", "line #1")


@pytest.mark.parametrize(("unmarked", "kept"), [(3, 23), (40, 20)])
def test_doccanos_texts_that_nobody_has_reached(read, unmarked, kept):
    marks = [[[0, 4, "LOC"]] * (n % 2) for n in range(20)] + [[]] * unmarked
    rows = [{"id": n, "text": f"Rome {n}", "label": each} for n, each in enumerate(marks)]
    assert len(read("a.jsonl", jsonl(row | {"Comments": []} for row in rows))) == kept
    assert len(read("a.jsonl", jsonl(rows))) == len(rows)


@pytest.mark.parametrize(
    ("label", "others"),
    [
        ("label", {"meta": {"choices": ["x", "y"]}}),
        ("label", {"cats": {"x": 0.3, "y": 0.7}}),
        ("sentiment", {"id": 1, "entities": ["x", "y"], "comments": 3}),
        ("rating", {"entities": [{"start": 0, "end": 3, "type": "url"}]}),
    ],
)
def test_an_ordinary_file_is_no_export(read, label, others):
    rows = [("one", "1"), ("two", "2")]
    assert read("a.jsonl", jsonl({"text": text, label: name} | others for text, name in rows)) == rows


def test_rasa(read):
    content = """nlu:
- intent: no
  examples: |
    - not to [Rome](city)
    # a comment
    - never: [NYC]{"entity": "city", "value": "New York"} [sic]
- synonym: New York
  examples: |
    - NYC
- intent: faq/price
  examples:
  - text: |
      how much?
    metadata: {mood: calm}
"""
    assert read("nlu.yml", content) == [("not to Rome", "no"), ("never: NYC [sic]", "no"), ("how much?", "faq/price")]
    assert read("nlu.yml", content, task="tagging")[0] == ("not", "to", "Rome", ("O", "O", "B-city"))
    examples = [{"text": "to Rome", "intent": "go", "entities": [{"start": 3, "end": 7, "entity": "city"}]}]
    assert read("a.json", {"rasa_nlu_data": {"common_examples": examples}}) == [("to Rome", "go")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yml", "intents: [a]", "no examples of intents"),
        ("a.yml", "nlu:\n- intent: [", "line 2: invalid YAML"),
        ("a.yml", "nlu:\n- intent: a\n  examples: |\n    - a\n    - [b]{c}", "line 5: an entity is marked wrongly"),
        ("a.yml", "nlu:\n- &a {intent: a, examples: '- a'}\n- *a", "expected new examples"),
        ("a.conllu", exports.TREEBANK + "1\tAda\tPROPN", "line 15 is not CoNLL-U"),
        ("a.csv", 'text,label\na,"{""choices"": [""x""]}"\nb,"{""choices"": ["', "line 3: 'label' holds invalid JSON"),
        ("a.json", '{"a": {"1": 1}, "b": {"2": 1}, "c": {"3": 1}}', "one JSON object"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["a.conllu", "a.conll", "a.txt", "en-ud-train"])
def test_conllu(read, name):
    first = ("Ada", "King", "ca", "n't", ".")
    upos = [(*first, ("PROPN", "PROPN", "AUX", "PART", "PUNCT")), ("#", "10 000", ("SYM", "NUM"))]
    for options in {}, {"task": "tagging"}, {"label": 4}, {"label": "UPOS"}:
        assert read(name, exports.TREEBANK, **options) == upos
    assert read(name, exports.TREEBANK, label="xpos")[0] == (*first, ("NNP", "NNP", "MD", "RB", "."))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize("index", [[7, 3, 5], ["a", "b", "c"]])
def test_frames(read, orient, index):
    frame = pd.DataFrame({"text": ["a/b é", "c", "d"], "label": [1, None, 0]}, index)
    assert read("a.json", frame.to_json(orient=orient)) == [("a/b é", "1"), ("d", "0")]


def test_a_frame_may_have_more_rows_than_a_table_may_have_columns(read):
    assert len(read("a.json", pd.DataFrame({"text": ["a", "b"] * 8200, "label": [0, 1] * 8200}).to_json())) == 16_400


def test_nested_keys(read, tmp_path):
    rows = [{"post": {"body": f"t{n}"}, "meta": {"tags": [name]}} for n, name in enumerate("ab")]
    options = {"text": "post.body", "label": "meta.tags.0"}
    assert read("a.jsonl", jsonl(rows), **options) == read("a.csv", exports.table(rows), **options)
    assert read("a.jsonl", jsonl(rows), **options) == [("t0", "a"), ("t1", "b")]
    schema = Schema(read_examples(tmp_path / "a.jsonl", DataOptions(**options)).columns)
    assert list(stream_texts(tmp_path / "a.jsonl", DataOptions(), schema)) == [("t0",), ("t1",)]
    with pytest.raises(InputError, match=r"no column 'post\.title'"):
        read("a.jsonl", jsonl(rows), text="post.title")


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", jsonl), ("a.json", json.dumps)])
def test_a_key_that_first_comes_late(read, name, write, caplog):
    early = [{"text": f"t{n}", "score": n % 2} for n in range(250)]
    assert read(name, write([*early, {"text": "a", "label": "x"}])) == [("a", "x")]
    assert "To keep it" not in caplog.text
    early = [{"text": f"t{n}", "label": []} for n in range(250)]
    assert read(name, write([*early, {"text": "a", "label": [[0, 1, "X"]]}]))[-2:] == [
        ("t249", ("O",)),
        ("a", ("B-X",)),
    ]


def test_a_folder_for_each_class(tmp_path, tuned):
    files = {
        "pos/2.txt": "\ufeffcat\ndog",
        "pos/old/1": "owl",
        "neg/1.txt": "red",
        "neg/.DS_Store": "\0",
        "unsup/1": "fig",
    }
    for name, content in (files | {"README": "about"}).items():
        (path := tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    examples = read_examples(tmp_path / "train", DataOptions())
    assert (examples.texts, examples.labels) == ([("red",), ("cat\ndog",), ("owl",)], ["neg", "pos", "pos"])
    assert len(bertsmith.predict(tuned, tmp_path / "train")) == 4
    assert list(stream_texts(tmp_path / "train/neg", DataOptions())) == [("red",)]
    with pytest.raises(InputError, match="a folder of splits"):
        read_examples(tmp_path, DataOptions())
    (tmp_path / "train/neg/2.txt").write_bytes("é".encode("cp1252"))
    with pytest.raises(InputError, match=r"2\.txt is not utf-8"):
        read_examples(tmp_path / "train", DataOptions())
