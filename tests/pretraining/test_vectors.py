import gzip
import io
import pickle
import shlex
import sys
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bertsmith.errors import InputError
from bertsmith.pretraining.vocab import vector_lines
from bertsmith.pretraining.vocab.vectors import read_vectors

STACK = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")

    def read(content, index=None, wanted=None, name="my vectors"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_vectors(folder / name, index, "utf-8", wanted)

    return read


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(content, name="a.npy", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def header(*shape):
    return saved(np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": shape})


@pytest.mark.parametrize("counts", ["", "4 2\r\n"])
def test_text_with_or_without_counts(read, counts):
    text = f"\ufeff{counts}. . . 1 2 \r\n\r\n7\t3\t4e0\r\n\u00a0 5 6\r\nat a@b.c  7  -8"
    for found in read(text), read(gzip.compress(text.encode()), name="a.vec.gz"):
        assert found.words == [". . .", "7", "\u00a0", "at a@b.c"]
        assert found.matrix.tolist() == [[1, 2], [3, 4], [5, 6], [7, -8]] and found.matrix.dtype == np.float32
    found = read(text, wanted=["7", "other"])
    assert (found.words, found.matrix.tolist()) == (["7"], [[3, 4]])


def test_a_wrong_count_is_mentioned(read, caplog):
    assert read("3 2\na 1 2\n").words == ["a"]
    assert "has 1 vectors, although line 1 says 3" in caplog.text


def test_only_kept_words_count_towards_the_limit(read, monkeypatch):
    monkeypatch.setattr(vector_lines, "MAX_WORDS", 1)
    assert read("2 2\na 1 2\nb 3 4", wanted=["b"]).words == ["b"]
    with pytest.raises(InputError, match="more than 1 vectors"):
        read("a 1 2\nb 3 4")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("stack", [STACK, np.asfortranarray(STACK), STACK.astype(">f8"), STACK.astype(np.int8)])
def test_one_matrix_of_a_stack(read, save, stack):
    for index in (0, 1):
        found = read(saved(save, stack), index)
        assert found.words is None and found.matrix.dtype == np.float32
        np.testing.assert_array_equal(found.matrix, STACK[index])
    np.testing.assert_array_equal(read(gzip.compress(saved(save, stack[1].T)), name="a.gz").matrix, STACK[1].T)


def test_an_archive_of_matrices_and_words(read):
    content = saved(np.savez, late=STACK[0], early=STACK[1], words=["a", "é", "long", "d"], years=[1, 2])
    found = read(content, 1, wanted={"long", "é"})
    assert (found.words, found.matrix.tolist()) == (["é", "long"], STACK[1, 1:3].tolist())


@pytest.mark.parametrize(
    ("content", "index", "message"),
    [
        ("a 1 2\nb 1\n", None, "line 2: expected a word and 2 numbers, going by line 1, but found 1"),
        ("2 2\na 1 2\nb 1 2 3\n", None, "line 3: .* but found 3"),
        ("a 1 2\nb 1 x\n", None, "line 2: expected a number .* found 'x'"),
        ("a 0,5 2\n", None, "line 1: expected a number .* found '0,5'"),
        ("a 1 2\n\nb 1 1e39\n", None, "line 3: a number is not finite"),
        ("a,1,2\n", None, "does not start with a vector"),
        ("", None, "does not start with a vector"),
        ("5 2\n", None, "no vectors"),
        ("0.5 1 2\n-0.25 3 4\n", None, "has no words, only numbers"),
        (saved(np.savetxt, STACK[0]), None, "has no words, only numbers"),
        ("2000000 2\na 1 2\n", None, "more than 1,000,000 vectors"),
        (b"\xe9 1 2\n", None, "--encoding"),
        ("a 1 2\n", 0, "Leave out --vectors-index"),
        (b"1 3\nthe " + STACK[0, 0].tobytes(), None, "binary word2vec"),
        ((793712314).to_bytes(4, "little") + bytes(20), None, "fastText's .vec"),
        (saved(np.save, STACK[0]), 0, "Leave out --vectors-index"),
        (saved(np.save, STACK), None, "--vectors-index, from 0 to 1"),
        (saved(np.save, STACK), 2, "--vectors-index, from 0 to 1"),
        (saved(np.savez, a=STACK[0], b=STACK[1]), None, "the matrices 'a', 'b'"),
        (saved(np.savez, a=STACK[0], words=["x"]), None, "a word for each of the 4 rows"),
        (saved(np.save, STACK[0, 0]), None, r"holds 'float32 \[3\]'"),
        (saved(np.save, [[1.0], [np.nan]]), None, r"row 1 \(from 0\)"),
        (saved(np.save, STACK)[:-1], 0, "damaged or incomplete"),
        (zipped("a 1 2", "glove.txt"), None, "Unpack it"),
        (zipped(saved(np.save, STACK[0]), method=zipfile.ZIP_BZIP2), None, "Unpack it"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_faults(read, content, index, message):
    with pytest.raises(InputError, match=message):
        read(content, index)


def test_codes_of_diagnoses_are_words(read):
    assert read("401.9 1 2\n250.00 3 4").words == ["401.9", "250.00"]


def test_memory_goes_only_to_the_matrix_that_is_there_and_wanted(read):
    bomb = bytearray(zipped(header(10**6, 1000)))
    entry = bomb.rindex(b"PK\x01\x02")
    bomb[entry + 24 : entry + 28] = (4 * 10**9 + 128).to_bytes(4, "little")  # the unpacked size
    stack = saved(np.savez_compressed, np.zeros((400, 1000, 50), np.int16))
    tracemalloc.start()
    try:
        for content, message in [
            (header(10**6, 1000), "cannot hold the shape"),
            (zipped(header(10**6, 1000)), "cannot hold the shape"),
            (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged"),
            (bytes(bomb), "zip bomb"),
        ]:
            with pytest.raises(InputError, match=message):
                read(content)
        assert read(stack, 1).matrix.shape == (1000, 50)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        *(pickle.dumps(each, protocol) for protocol in (0, 1, 2, 5) for each in (STACK[1], list(STACK[1]))),
        *(pickle.dumps(dict(zip("abcd", STACK[1], strict=True)), protocol) for protocol in (0, 2, 5)),
        saved(np.save, STACK[1].astype(object)),
        saved(np.savez, vectors=STACK[1], words=np.array(list("abcd"), object)),
        saved(lambda file: torch.save(torch.nn.Parameter(torch.tensor(STACK[1])), file)),
    ],
    ids=lambda _: "pickle",
)
def test_a_pickle_is_refused_with_a_line_that_converts_it(read, content, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds a pickle") as refusal:
        read(content, name="my vectors.npy")
    code, path = shlex.split(str(refusal.value).partition("python -c ")[2])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", path])
    exec(code, {})
    np.testing.assert_array_equal(read_vectors(next(tmp_path.iterdir()), None, "utf-8").matrix, STACK[1])


def test_a_pickle_is_not_run(read, tmp_path):
    with pytest.raises(InputError, match="holds a pickle"):
        read(f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR.")
    assert not (tmp_path / "made").exists()
    with pytest.raises(InputError, match="save_word2vec_format"):
        read(b"\x80\x02cgensim.models.word2vec\nWord2Vec\n")


@seeded
@given(
    arrays(np.float32, (3, 2), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)),
    st.lists(st.text('c1.("é\u00a0\x85', min_size=1), min_size=3, max_size=3),
    st.sampled_from(["", "3 2\n"]),
)
def test_text_is_read_back(read, matrix, words, counts):
    found = read(counts + "".join(f"{word} {x} {y}\n" for word, (x, y) in zip(words, matrix, strict=True)))
    assert (found.words, found.matrix.tolist()) == (words, matrix.tolist())


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(
        [
            (b"2 2\na 1 2\nb 3.5 4\n", None),
            (saved(np.save, STACK), 1),
            (saved(np.savez, STACK, list("abcd")), 1),
            (saved(np.savez_compressed, STACK[0]), None),
        ]
    ),
    st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 255)), min_size=1, max_size=3),
)
def test_any_damage_gives_vectors_or_a_message(read, sample, changes):
    content = bytearray(sample[0])
    for place, byte in changes:
        content[place % len(content)] = byte
    with suppress(InputError):
        matrix = read(bytes(content), sample[1]).matrix
        assert matrix.ndim == 2 and np.isfinite(matrix).all()
