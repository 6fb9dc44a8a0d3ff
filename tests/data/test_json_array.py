"""A .json array gives what the same objects give as JSON Lines, also where streaming JSON parsers differ."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import read_examples
from bertsmith.options import DataOptions

NUMBERS = ["1.10", "1.1", "1e5", "0.0000001", "-0", "123456789012345678901234567890"]


def read(path, content):
    path.write_text(content, encoding="utf-8")
    examples = read_examples(path, DataOptions(text="text", label="label", task="classification"))
    return examples.texts, examples.labels


def test_numbers_stay_as_typed_and_nan_is_an_empty_cell(tmp_path):
    objects = [f'{{"text": "a", "label": {label}}}' for label in [*NUMBERS, "NaN"]]
    assert read(tmp_path / "a.json", f"[{','.join(objects)}]")[1] == NUMBERS


def test_a_lone_surrogate_in_a_column_that_is_not_read_is_no_error(tmp_path):
    content = r'[{"text": "a", "label": "x", "user": "\ude00 \ud83d"}]'
    assert read(tmp_path / "a.json", content) == ([("a",)], ["x"])


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.tuples(st.text(), st.sampled_from([*NUMBERS, "true", '"x"'])), min_size=1), st.booleans())
def test_an_array_reads_like_json_lines(tmp_path_factory, rows, wrapped):
    folder = tmp_path_factory.getbasetemp()
    objects = [f'{{"text": {json.dumps("a" + text)}, "label": {label}}}' for text, label in rows]
    array = f"[{', '.join(objects)}]"
    content = f'{{"version": 1, "data": {array}}}' if wrapped else array
    assert read(folder / "a.json", content) == read(folder / "a.jsonl", "\n".join(objects))
