import os
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.formats.conll import looks_like_conll, read_conll
from bertsmith.data.formats.readers import open_table
from bertsmith.data.formats.table import Request
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

CLEAN = "Anna\tB-PER\nsings\tO\n\nin\tO\nRome\tB-LOC\n"
SENTENCES = [(("Anna", "sings"), ("B-PER", "O")), (("in", "Rome"), ("O", "B-LOC"))]
WORDS = ["Anna", "#", "#tag", '"', '"hi', ",", "7", "=", "O", "word", "中", " ", "\u3000", "\u00a0", "a\u2028b"]
TAGS = ["O", "B-PER", "I-creative-work"]


def request(path="a.conll", **options):
    return Request(path, DataOptions(**options), frozenset(), frozenset(), pair=False, tagging=None)


def lines_of(content):
    return [line + "\n" for line in content.split("\n")]


def table_of(content, **options):
    return read_conll(enumerate(lines_of(content), 1), request(**options))


def sentences_of(table):
    tokens, tags = table.names.index("tokens"), table.names.index("tags")
    return [(cells[tokens].items, cells[tags].items) for _, cells in table.rows]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    sentences=st.lists(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(TAGS)), min_size=1), max_size=4),
    delimiter=st.sampled_from(["\t", "\t\t", " ", "   "]),
    middle=st.sampled_from([[], ["NN"], ["NN", "I-NP"]]),
    trailing=st.sampled_from(["", " ", "\t\t"]),
    separator=st.sampled_from([[""], ["", ""], ["\t"], [" "], ["", "-DOCSTART- -X- O", ""]]),
    comments=st.sampled_from([[], ["# text = Plan B"], ["# sent_id"], ["#comment", "# two words"]]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    ended=st.booleans(),
)
def test_dialects_round_trip(
    tmp_path_factory, sentences, delimiter, middle, trailing, separator, comments, newline, encoding, ended
):
    sentences = [[("Anna", "B-PER"), ("sings", "O")], *sentences]
    sentences = [[pair for pair in pairs if pair[0] != " " or "\t" in delimiter] or [("a", "O")] for pairs in sentences]
    lines = []
    for pairs in sentences:
        lines += [*separator, *comments, *(delimiter.join([word, *middle, tag]) + trailing for word, tag in pairs)]
    path = tmp_path_factory.getbasetemp() / "dialect.conll"
    path.write_bytes((newline.join(lines) + newline * ended).encode(encoding))
    with open_table(request(path)) as table:
        assert sentences_of(table) == [tuple(zip(*s, strict=True)) for s in sentences]
    assert looks_like_conll(lines, None)


@pytest.mark.parametrize(
    "content",
    [
        "token\ttag\n" + CLEAN,
        "WORD NER\n\n" + CLEAN.replace("\t", " "),
        "My data\n\nWord\tLabel\n" + CLEAN,
        "My data\n" + CLEAN.replace("\t", " "),
        "Exported in May\t\n" + CLEAN,
        '"Anna"\t"B-PER"\n"sings"\t"O"\n""\t""\n"in"\t"O"\n"Rome"\t"B-LOC"',
        "#\tweb\t[2009]\n1\tAnna\tB-PER\n2\tsings\tO\n\n#\tsource\t[2010]\n1-2\tin Rome\t_\n1\tin\tO\n2\tRome\tB-LOC",
        "token,tag\n" + CLEAN.replace("\t", ",").replace("\n\n", "\n,\n"),
        CLEAN.replace("\t", ";"),
        "# sent_id = 0\n1\tAnna\tB-PER\t-\tuser7\n2\tsings\tO\t-\t-\n\n1\tin\tO\t-\t-\n2\tRome\tB-LOC\t-\tuser7",
        "B-PER\tAnna\nO\tsings\n\nO\tin\nB-LOC\tRome",
        "id\ttoken\ttag\n0\tAnna\tB-PER\n1\tsings\tO\n\n0\tin\tO\n1\tRome\tB-LOC",
    ],
)
def test_headers_titles_quotes_and_indexes(content):
    assert sentences_of(table_of(content)) == SENTENCES
    assert looks_like_conll(lines_of(content), None)


@pytest.mark.parametrize(
    ("content", "words"),
    {
        '""""\tO\n","\tO\n"""a"\tO\n"b"\tO': ('"', ",", '"a', '"b"'),
        '"\tO\n""""\tO': ('"', '""""'),
        "New York\tB-LOC\n\tO\nis\tO": ("New York", "", "is"),
        "a O\n  O\nb O": ("a", " ", "b"),
        'a,O\n",",O\n,,O\n"""",O\n",O\nb,O\nc,O\nd,O': ("a", ",", ",", '"', '"', "b", "c", "d"),
        "Paris\tLOC\nis\tO\nE-mail\tO": ("Paris", "is", "E-mail"),
        "1\tO\n2\tO": ("1", "2"),
        "Paris place\n# O\n#Rome place": ("Paris", "#", "#Rome"),
    }.items(),
)
def test_odd_tokens(content, words):
    assert [tokens for tokens, _ in sentences_of(table_of(content))] == [words]


def test_names_and_numbers():
    table = table_of("-DOCSTART- -X- O O\n\nEU NNP I-NP I-ORG\n\n# note\nran VBD I-VP O")
    assert table.names == ["tokens", "2", "3", "tags"]
    assert table.sample == [(3, ["EU", "NNP", "I-NP", "I-ORG"]), (6, ["ran", "VBD", "I-VP", "O"])]
    assert table_of("word ner pos\nEU B-ORG NNP", label="NER").names == ["tokens", "ner", "tags"]


def test_a_last_column_of_nested_entities_is_not_the_tags():
    content = "1\tUni\tB-ORG\tO\n2\tBonn\tI-ORG\tB-LOC\n\n" + "1\tRom\tB-LOC\tO\n\n" * 5
    assert sentences_of(table_of(content))[0] == (("Uni", "Bonn"), ("B-ORG", "I-ORG"))


def test_tokens_alone():
    table = table_of("# text = Anna #1\nAnna\n#1\n\nRome")
    assert table.names == ["tokens"]
    assert [cells[0].items for _, cells in table.rows] == [("Anna", "#1"), ("Rome",)]


@pytest.mark.parametrize(("line", "found"), [("oops", 1), ("a\tb\tO", 3)])
def test_a_ragged_line_is_named(line, found):
    with pytest.raises(InputError, match=rf"a\.conll, line 6: expected 2 columns .* found {found} .* tabs"):
        list(table_of(CLEAN + line).rows)
    assert looks_like_conll(lines_of(CLEAN + line), None)


def test_an_empty_file_is_refused():
    with pytest.raises(InputError, match=r"a\.conll is empty"):
        table_of("\n \n")


def test_reading_is_lazy():
    lines = enumerate(lines_of("a\tO\n\n" * 1000), 1)
    assert len(list(islice(read_conll(lines, request()).rows, 300))) == 300
    assert next(lines)[0] < 610


def test_a_file_without_blank_lines_is_one_sentence():
    assert [len(tokens) for tokens, _ in sentences_of(table_of("a\tO\n" * 20_000))] == [20_000]


@pytest.mark.parametrize(
    ("content", "label", "expected"),
    [
        ("Anna PER\nsings O\n\nin O\nit O", None, True),
        ("Anna\tB-PER\tx\nsings\tO\ty", "2", True),
        ("word\tner\tpos\nAnna\tB-PER\tx\nsings\tO\ty", "ner", True),
        ("Anna\tB-PER\tx\nsings\tO\ty", None, True),
        ("1\tO\tmy order\n2\tB\tthe bill\n3\tO\tthat order", None, False),
        ("text\tlabel\ngood film\tpos\nbad\tneg", None, False),
        ("Anna NNP B-PER\nsings VBZ O", "2", True),
        ("Anna\tPROPN\nsings\tVERB\n\nRome\tPROPN", None, True),
        ("Anna\tPROPN\nsings\tVERB\nRome\tPROPN", None, False),
        ("shirt\tS\ncoat\tM\nhat\tL", None, False),
        ("my order\tO\nthe bill\tB\nthat order\tO", None, False),
        ("spam\tE-mail\nshop\tE-commerce", None, False),
        ("Good film\nBad film\n\nPlan B", None, False),
        ("text,label\ngood,pos\nbad,neg", None, False),
        ("one\ntwo", None, False),
        ("", None, False),
    ],
)
def test_recognition(content, label, expected):
    assert looks_like_conll(lines_of(content), label) is expected


@pytest.mark.skipif("BERTSMITH_DATA" not in os.environ, reason="BERTSMITH_DATA names no folder of public data")
@pytest.mark.parametrize(
    ("name", "sentences", "words"),
    [
        ("conll2003/eng.train", 14_041, 203_621),
        ("conll2003/eng.testa", 3_250, 51_362),
        ("conll2003/eng.testb", 3_453, 46_435),
        ("wnut17/wnut17train.conll", 3_394, 62_730),
        ("wnut17/emerging.dev.conll", 1_009, 15_733),
        ("wnut17/emerging.test.annotated", 1_287, 23_394),
        ("msra_ner/msra_test_bio", 3_442, 172_601),
    ],
)
def test_public_data(name, sentences, words):
    path = Path(os.environ["BERTSMITH_DATA"], name)
    with open_table(request(path)) as table:
        lengths = [len(tokens) for tokens, _ in sentences_of(table)]
    assert (len(lengths), sum(lengths)) == (sentences, words)
