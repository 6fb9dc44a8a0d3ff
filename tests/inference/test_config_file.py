import json

import pytest

import bertsmith

FILES = {
    "a.yaml": "Text: 2\n--max-length: 010\noverwrite: yes\nno_header: false\npooling:\n",
    "a.toml": "text = [2]\nmax_length = 10\noverwrite = true\nno-header = false\n",
    "a.json": json.dumps({"text": 2, "max_length": 10, "overwrite": True, "no_header": False, "pooling": None}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_what_the_keywords_give(encoder, tmp_path, name):
    data, config, out = tmp_path / "a.csv", tmp_path / name, tmp_path / "a.npy"
    data.write_text("text,other\ncat," + "my old fox " * 5)
    config.write_text(FILES[name], encoding="utf-8-sig", newline="\r\n")
    bertsmith.embed(encoder, data, out=out, text=2, max_length=10)
    expected = out.read_bytes()
    out.write_bytes(b"")
    bertsmith.embed(encoder, data, out=out, config=config)
    assert out.read_bytes() == expected


def test_a_repeated_option_is_refused(table, tmp_path):
    (tmp_path / "a.yaml").write_text("seed: 1\nseed: 2")
    with pytest.raises(bertsmith.InputError, match="gives seed twice"):
        bertsmith.check(table, config=tmp_path / "a.yaml")
