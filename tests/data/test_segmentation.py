import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.segmentation import Segmentation
from bertsmith.data.words import FORMS, USUAL_FORMS, are_characters, learn_forms, split_words

quick = settings(derandomize=True, deadline=None, database=None)


def words(text, by_character=False, forms=USUAL_FORMS):
    return [text[start:end] for start, end in split_words(text, by_character=by_character, forms=forms)]


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "Smith.Then IBM.He 1990.In Smith.I Zoé.Élise Иван.Он": "Smith . Then IBM . He 1990 . In Smith . I "
        "Zoé . Élise Иван . Он",
        "Mr.Smith J.Smith the U.S.Then": "Mr. Smith J. Smith the U.S. Then",
        "ASP.NET Node.js Ph.D. Ann.Lee@x.org J.Lee@x.org": "ASP.NET Node.js Ph.D. Ann.Lee@x.org J.Lee@x.org",
    }.items(),
)
def test_a_stop_without_a_space_ends_a_word_but_not_an_address(text, expected):
    assert words(text) == expected.split()


@pytest.mark.parametrize(
    ("raw", "split"),
    [
        ("a New York-based firm", "a New York - based firm"),
        ("a New York-based firm won 6-4", "a New York-based firm won 6 - 4"),
        ("Ann's dog can't", "Ann's dog can't"),
        ("Ann's dog can't", "Ann ' s dog can ' t"),
        ("Ann's dog can't", "Ann 's dog ca n't"),
        ("l'Italie d'abord", "l' Italie d' abord"),
        ("Mr. Lee of the U.S. left", "Mr . Lee of the U . S . left"),
        ("ask @ann on #tags", "ask @ ann on # tags"),
        ("1,000.5 at 10:30", "1 , 000 . 5 at 10 : 30"),
        ("the AC/DC tour", "the AC/DC tour"),
        ("see http://a.org", "see http : / / a . org"),
        ("Paris, Rome (Italy).", "Paris, Rome (Italy)."),
    ],
)
def test_raw_text_is_split_as_the_training_file_was(raw, split):
    assert words(raw, forms=learn_forms([split.split()] * 5)) == split.split()


def test_a_dash_among_hyphens_changes_nothing():
    assert learn_forms([["a", "well-known", "firm", "-", "they", "say"]] * 5) == USUAL_FORMS


@quick
@given(st.text("aAn'ts.-@1,( \u0301\u200b中"), st.sets(st.sampled_from(list(FORMS))))
def test_any_forms_keep_every_character_but_spaces_once(text, forms):
    found = words(text, forms=tuple(sorted(forms)))
    assert all(found) and "".join(found) == text.replace(" ", "")


@quick
@given(st.text("éÉaA.-' が서울"), st.booleans())
def test_decomposed_text_has_the_same_words(text, by_character):
    found = words(unicodedata.normalize("NFD", text), by_character)
    assert [unicodedata.normalize("NFC", word) for word in found] == words(text, by_character)


def test_a_stray_word_leaves_a_file_one_of_characters():
    assert are_characters([list("在IBM的1998年")] * 50 + [["..."]])
    assert not are_characters([[*"在中国" * 50, "IBM"]])


@pytest.mark.parametrize(
    "marked",
    [
        "Ann left . | Bo came ! ? | Why",
        '" Go . " | Ann left . | " No , " he said',
        "( It rained . ) | Mr. Lee , J . Smith and Calif. firms",
        "1. Ann Lee 2. Bo Ek",
        "他 来 了 。 」 | 3 . 5 年",
    ],
)
def test_sentences_end_after_stops_and_what_closes_with_them(marked):
    parts = [part.split() for part in marked.split("|")]
    expected = {sum(map(len, parts[:count])) for count in range(1, len(parts))}
    assert Segmentation(48).sentence_starts(marked.replace("|", "").split()) == expected


def test_rows_that_end_without_a_stop_are_known_by_their_shapes():
    learnt = Segmentation.learn([["OSLO", "1996-08-30"], ["Ann", "Lee", "met", "Bo", "Ek", "."]] * 10)
    text = ["ROME", "2001-01-02", "Cy", "Orr", "saw", "Di", "Wu", "."] * 3
    assert learnt.sentence_starts(text) == {2, 8, 10, 16, 18}


def test_a_tagger_of_documents_reads_documents():
    document = ["Ann", "left", "early", "."] * 30
    learnt = Segmentation.learn([document] * 10)
    assert (learnt.window, learnt.sentence_starts(document)) == (120, set())
