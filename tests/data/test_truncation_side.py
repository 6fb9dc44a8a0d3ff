"""A tokenizer that cuts the start of a row goes on doing so."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import bertsmith
from bertsmith.data.tokens import limit_length, tokenize
from tests import tiny


def words(count):
    return " ".join(tiny.WORDS[4 + index % 37] for index in range(count))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=2), st.integers(5, 24), st.sampled_from(["left", "right"]))
def test_rows_are_cut_where_transformers_cuts_them(counts, limit, side):
    text, oracle, tokenizer = (
        tuple(map(words, counts)),
        tiny.tokenizer("bert"),
        tiny.tokenizer("bert").backend_tokenizer,
    )
    oracle.truncation_side = side
    tokenizer.enable_truncation(512, direction=side)
    limit_length(tokenizer, limit, pair=True)
    found, expected = tokenize(tokenizer, [text]), oracle(*text, truncation=True, max_length=limit)
    assert (found.ids.tolist(), found.token_type_ids.tolist()) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_a_loaded_model_reads_the_end_of_a_long_text(exported, tmp_path, backend):
    folder = shutil.copytree(exported, tmp_path / "left")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(64, direction="left")
    tokenizer.save(str(folder / "tokenizer.json"))
    (answer,) = bertsmith.load(folder, backend=backend, max_length=6).predict(["cat dog " * 50 + "the red old blue"])
    assert answer.label == "colour"
