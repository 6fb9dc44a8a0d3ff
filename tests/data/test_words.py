import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.words import split_words


def words(text, by_character=False):
    return [text[start:end] for start, end in split_words(text, by_character=by_character)]


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        '"Hello, Jean-Paul!"': '" Hello , Jean-Paul ! "',
        "The U.S. and U.S.-based AT&T.": "The U.S. and U.S.-based AT&T .",
        "Mr. J. Smith of Acme Corp. left...": "Mr. J. Smith of Acme Corp. left ...",
        "$1,000.50 (3.5%) at 10:30": "$ 1,000.50 ( 3.5 % ) at 10:30",
        "@user: #tag a.b+c@d.org.": "@user : #tag a.b+c@d.org .",
        "(https://a.org/b?c=1,2).": "( https://a.org/b?c=1,2 ) .",
        "O'Brien's dogs' don't, ANNA\u2019S": "O'Brien 's dogs ' do n't , ANNA \u2019S",
        "Paris,Rome/Oslo(Bonn)\u2014Bern--Graz": "Paris , Rome / Oslo ( Bonn ) \u2014 Bern -- Graz",
        "在IBM的東京タワー。2024年": "在 IBM 的 東 京 タ ワ ー 。 2024 年",
        "Jose\u0301 か\u3099き हिन्दी 서울": "Jose\u0301 か\u3099 き हिन्दी 서울",
        "a\u00a0b\u3000c\n": "a b c",
    }.items(),
)
def test_words(text, expected):
    assert words(text) == expected.split(" ")


def test_characters():
    assert words("在 IBM。", by_character=True) == list("在IBM。")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.text("an't.s-@1, \u0301中"), st.booleans())
def test_words_hold_every_character_but_spaces_once(text, by_character):
    found = words(text, by_character)
    assert all(found)
    assert "".join(found) == "".join(text.split())


@pytest.mark.parametrize("unit", ["a.", "www.", "http://", "a-", "n't", "1,", "@", "\u0301"])
def test_repeats_take_linear_time(unit):
    start = time.process_time()
    assert words(unit * 100_000)
    assert time.process_time() - start < 3
