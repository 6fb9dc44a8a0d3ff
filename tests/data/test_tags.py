import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from bertsmith.data.schema.tags import parse_tag, spans, spans_to_tags

quick = settings(derandomize=True, deadline=None, database=None)
TYPES = ["PER", "creative-work"]
TAGS = ["O", *(prefix + kind for prefix in "BIES" for kind in ["", "-PER", "-creative-work"])]
SCHEMES = {"BIO": "BIIB", "IOB1": "IIII", "IOE2": "IIEE", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES"}


@st.composite
def sentences(draw):
    found, length = [], 0
    for kind, size in draw(st.lists(st.tuples(st.sampled_from([None, *TYPES]), st.integers(1, 4)))):
        found += [(kind, length, length + size)] if kind else []
        length += size
    return found, length


@quick
@given(st.lists(st.sampled_from(TAGS), max_size=30))
def test_any_sequence_means_what_it_does_to_seqeval(tags):
    assert spans(tags) == [(kind, first, last + 1) for kind, first, last in get_entities(tags)]


@pytest.mark.parametrize("scheme", SCHEMES)
@quick
@given(sentences())
def test_every_scheme_means_the_same_entities(scheme, sentence):
    entities, length = sentence
    first, inner, last, single = SCHEMES[scheme]
    tags = ["O"] * length
    for kind, start, end in entities:
        prefixes = [single] if end - start == 1 else [first, *inner * (end - start - 2), last]
        if scheme == "IOB1" and start and tags[start - 1].endswith(kind):
            prefixes[0] = "B"
        tags[start:end] = [f"{prefix}-{kind}" for prefix in prefixes]
    assert spans(tags) == entities


@quick
@given(sentences(), st.booleans())
def test_written_tags_read_back(sentence, ends):
    assert spans(spans_to_tags(*sentence, ends=ends)) == sentence[0]


def test_written_tags():
    entities = [("A", 0, 3), ("A", 3, 4)]
    assert spans_to_tags(entities, 5) == ["B-A", "I-A", "I-A", "B-A", "O"]
    assert spans_to_tags(entities, 5, ends=True) == ["B-A", "I-A", "E-A", "S-A", "O"]


@pytest.mark.parametrize(
    ("tag", "meaning"),
    {
        "o": ("O", ""),
        "b-per": ("B", "per"),
        "B_PER": ("B", "PER"),
        "U-work_of-art": ("S", "work_of-art"),
        "ORG": ("I", "ORG"),
        "LOC": ("I", "LOC"),
        "B": ("B", "_"),
    }.items(),
)
def test_spellings(tag, meaning):
    assert parse_tag(tag) == meaning
