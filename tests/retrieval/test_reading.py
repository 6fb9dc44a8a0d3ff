"""BEIR folders, and tables of pairs, triplets, scored pairs and graded passages."""

import csv
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import read_examples
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.retrieval.collection import Collection, ScoredPairs, Triplets
from bertsmith.retrieval.reading import read_search_data

HEADER = "query-id\tcorpus-id\tscore\n"
CORPUS = [
    {"_id": "d1", "title": "Cats", "text": "They purr. ", "metadata": {"url": "x"}},
    {"_id": "d2", "title": "", "text": "Dogs bark."},
    {"_id": 3, "text": "Owls hoot."},
]
QUERIES = [{"_id": "1", "text": "what purrs"}, {"_id": 2, "text": "what hoots"}, {"_id": "3", "text": ""}]
TEXTS = st.text("ab é銀,;\t\"'\n", max_size=6).map(lambda middle: f"a{middle}z")


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


def beir(folder, test=HEADER + "1\td1\t2\n1\td2\t0\n", corpus=CORPUS, queries=QUERIES):
    write(folder / "corpus.jsonl.gz", json_lines(corpus))
    write(folder / "queries.jsonl", json_lines(queries))
    write(folder / "qrels/train.tsv", HEADER + "2\t3\t1\n")
    write(folder / "qrels/test.tsv", test)
    return folder


def read(path, training=False, **options):
    return read_search_data(path, DataOptions(**options), training=training)


def test_a_folder_means_its_test_or_train_split_and_a_file_names_one(tmp_path, monkeypatch):
    data = read(beir(tmp_path))
    assert (data.queries, data.judgments) == ({"1": "what purrs"}, {"1": {"d1": 2, "d2": 0}})
    documents = [("d1", "Cats They purr."), ("d2", "Dogs bark."), ("3", "Owls hoot.")]
    assert (data.corpus.size, list(data.corpus), list(data.corpus)) == (3, documents, documents)
    assert read(tmp_path, training=True).judgments == read(tmp_path / "qrels/train.tsv").judgments == {"2": {"3": 1}}
    monkeypatch.chdir(tmp_path / "qrels")
    assert read("test.tsv", training=True).judgments == data.judgments


@pytest.mark.parametrize(
    "qrels",
    [
        "1\td1\t2\n1\td2\t0\n",
        HEADER + "1.0\td1\t2.0\n1.0\td2\t0.0\n",
        "1\t0\td1\t2\n1\t0\td2\t0\n",
        "\ufeffScore\tQuery ID\tdoc_id\r\n2.0\t1\td1\r\n\r\n0\t1\t d2\r\n",
        "query-id,corpus-id,score\n1,d1,2\nquery-id,corpus-id,score\n1,d2,0\n",
    ],
)
def test_judgments_as_people_save_them(tmp_path, qrels):
    assert read(beir(tmp_path, qrels)).judgments == {"1": {"d1": 2, "d2": 0}}


def test_a_title_that_first_comes_late_is_read(tmp_path):
    corpus = [*({"_id": f"n{n}", "text": "filler"} for n in range(300)), *CORPUS]
    assert dict(read(beir(tmp_path, corpus=corpus)).corpus)["d1"] == "Cats They purr."


def test_faulty_judgments_are_counted_with_their_lines(tmp_path, caplog):
    qrels = HEADER + "1\td1\t1\n1\tgone\t1\n9\td1\t1\n3\td1\t1\n2\td2\t0\n1\td1\t3\n1\td2\t\n"
    data = read(beir(tmp_path, qrels))
    assert (data.judgments, data.left_out) == ({"1": {"d1": 3, "gone": 1}}, 4)
    for warning in [
        "1 row with a document that is not in corpus.jsonl.gz, and so is never found (line 3)",
        "2 rows left out for a query that is missing or empty in queries.jsonl (lines 4, 5)",
        "1 row left out for a query that has no positive (line 6)",
        "the higher one counts (line 7)",
        "1 row left out for an empty cell (line 8)",
    ]:
        assert warning in caplog.text
    data = read(tmp_path / "qrels/test.tsv", training=True)
    assert (data.judgments, data.left_out) == ({"1": {"d1": 3}}, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corpus": [*CORPUS, {"_id": "d2", "text": "again"}]}, r"corpus.jsonl.gz, line 4: the id 'd2' is on line 2"),
        ({"queries": [*QUERIES, {"_id": 1, "text": "again"}]}, r"queries.jsonl, line 4: the id '1' is on line 1"),
        ({"corpus": [*CORPUS, {"text": "nameless"}]}, "line 4: the id is empty"),
        ({"corpus": [{"_id": "d1", "body": "x"}]}, "It needs _id and text"),
        ({"corpus": [{"_id": "d1", "text": {"a": 1}}]}, "line 1: 'text' holds an object"),
        ({"test": HEADER + "1\td1\t0.5\n"}, r"line 2: 'score' holds '0.5', which is no whole number"),
        ({"test": HEADER + "1\td1\t0\n"}, r"no query with a positive.*line 2"),
        ({"test": HEADER + "d1\t1\t1\n"}, r"no judgment that can be used.*line 2"),
        ({"test": HEADER + "1\tx\t1\n"}, r"no judgment that can be used.*not in corpus"),
        ({"test": HEADER}, "no judgment that can be used"),
        ({"test": "query-id\tcorpus-id\n1\td1\n"}, "It needs query-id, corpus-id and score"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read(beir(tmp_path, **change))


def test_missing_and_ambiguous_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"no corpus file\. A BEIR folder has"):
        read(tmp_path)
    (beir(tmp_path) / "qrels/test.tsv").rename(tmp_path / "qrels/dev.tsv")
    with pytest.raises(InputError, match=r"no test file, only 'dev\.tsv', 'train\.tsv'"):
        read(tmp_path)
    write(tmp_path / "corpus.jsonl", json_lines(CORPUS))
    assert read(tmp_path, training=True).corpus.size == 3
    write(tmp_path / "corpus.csv", "id,text\n3,Owls hoot.\n")
    with pytest.raises(InputError, match="several corpus files"):
        read(tmp_path, training=True)


def test_a_beir_folder_is_not_taken_for_folders_of_classes(tmp_path):
    for file in list((beir(tmp_path) / "qrels").iterdir()):
        file.rename(file.with_suffix(".txt"))
    with pytest.raises(InputError, match="is a BEIR folder"):
        read_examples(tmp_path, DataOptions())


def test_passages_are_grouped_by_query_and_a_repeat_is_no_negative(tmp_path, caplog):
    rows = "q,a,1\nr,a,0\nq,b,0\nr,c,yes\nq,a,0\nlost,d,0\nq,,1\nq,e,\nq,q,1\n,,\n"
    data = read(write(tmp_path / "a.csv", "Query,passage,label\n" + rows))
    assert (type(data), data.judgments) == (Collection, {"q": {"a": 1, "b": 0}, "r": {"a": 0, "c": 1}})
    assert (list(dict(data.corpus)), data.left_out) == (["a", "b", "c", "d"], 4)
    for ending in ["counts (line 6)", "positive (line 7)", "text (line 8)", "label (line 9)", "passage (line 10)"]:
        assert ending in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "id,anchor,positive\n1,q,a\n2,r,b\n", {}),
        ("a.tsv", "answer\tquestion\na\tq\nb\tr\n", {}),
        ("a.txt", "q\ta\nr\tb\n", {}),
        ("a.csv", "title,body,year\nq,a,2020\nr,b,2021\n", {"text": ("title", "body")}),
        ("a.csv", "q,a\nr,b\n", {"text": (1, 2), "no_header": True}),
    ],
)
def test_pairs(tmp_path, name, content, options):
    data = read(write(tmp_path / name, content), **options)
    assert (type(data), data.judgments) == (Collection, {"q": {"a": 1}, "r": {"b": 1}})


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "anchor,positive,negative\nq,a,x\nq,a,y\nq,a,a\nr,b,\n", {}),
        ("a.csv", "query,answer,negative_1,negative_2\nq,a,x,y\nr,b,,\n", {}),
        ("a.csv", "query,pos,neg\nq,['a'],\"['x', 'y']\"\nr,['b'],[]\n", {}),
        ("a.jsonl", json_lines([{"query": "q", "pos": ["a"], "neg": ["x", "y"]}, {"query": "r", "pos": "b"}]), {}),
        ("a.csv", "q,a,x\nq,a,y\nr,b,\n", {"text": (1, 2, 3), "no_header": True}),
    ],
)
def test_triplets(tmp_path, name, content, options):
    data = read(write(tmp_path / name, content), **options)
    assert (type(data), data.rows) == (Triplets, [("q", "a", "x"), ("q", "a", "y")])
    assert data.judgments == {"q": {"a": 1, "x": 0, "y": 0}, "r": {"b": 1}}


@pytest.mark.parametrize(
    ("content", "options", "scores", "has_queries"),
    [
        ("sentence1;sentence2;score\na;b;4,5\na;c;0\n", {}, [4.5, 0], False),
        ("question1,question2,is_duplicate\na,b,1\na,c,0\n", {}, [1, 0], False),
        ("query,passage,score\na,b,0.9\na,c,-2\n", {}, [0.9, -2], True),
        ("x,y,z\na,b,0.5\na,c,1\n", {"text": ("x", "y"), "label": "z"}, [0.5, 1], False),
    ],
)
def test_scored_pairs(tmp_path, content, options, scores, has_queries):
    data = read(write(tmp_path / "a.csv", content), **options)
    assert (type(data), data.pairs) == (ScoredPairs, [("a", "b"), ("a", "c")])
    assert (data.scores.tolist(), data.has_queries) == (scores, has_queries)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label\na cat,animal\n", {}, "Name them query and passage"),
        ("premise,hypothesis,label\na,b,2\n", {}, "Name them query and passage"),
        ("query,passage,clicked\nq,a,1\nq,b,0\n", {}, "'clicked' could be one"),
        ("query,passage,label\nq,a,1\nq,b,maybe\n", {}, "line 3: 'label' holds 'maybe'"),
        ("query,passage,label\nq,a,0\n", {}, "no query with a positive"),
        ("query,passage,passage\nq,a,b\n", {}, "2 columns named 'passage'"),
        ("query,passage\nq,\n", {}, r"no row that can be used.*line 2"),
        ("sentence1,sentence2,score\na,b,1\nc,d,1\n", {}, "the same score in every row"),
        ("query,passage\nq,a\n", {"text": "query"}, "Give --text twice"),
        ("query,pos,neg,n\nq,a,b,1\n", {"label": "n"}, "no negatives beside them"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.csv", content), **options)


def write_rows(path, header, rows):
    if path.suffix == ".jsonl":
        return write(path, json_lines(dict(zip(header, row, strict=True)) for row in rows))
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, *rows])
    return path


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXTS, TEXTS, st.integers(0, 3)), max_size=8), st.sampled_from([".csv", ".jsonl"]))
def test_a_table_and_a_folder_give_back_the_judgments_that_were_written(tmp_path_factory, rows, suffix):
    rows = [("q", "d", 1), *((f"q {query}", f"d {text}", grade) for query, text, grade in rows)]
    expected = {}
    for query, text, grade in sorted(rows, key=lambda row: row[2]):
        expected.setdefault(query, {})[text] = grade
    expected = {query: grades for query, grades in expected.items() if any(grades.values())}
    folder = tmp_path_factory.mktemp("written")
    assert read(write_rows(folder / f"a{suffix}", ["query", "passage", "label"], rows)).judgments == expected

    (folder / "qrels").mkdir()
    write_rows(folder / f"qrels/test{suffix}", HEADER.split(), rows)
    for at, name in enumerate(["queries", "corpus"]):
        write_rows(folder / f"{name}{suffix}", ["_id", "text"], dict.fromkeys((row[at], row[at]) for row in rows))
    assert read(folder).judgments == expected
