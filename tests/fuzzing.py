"""Feeds damaged files to the readers, under caps on memory and time: python -m tests.fuzzing ROUNDS SEED

A reader may accept a file or raise InputError. Anything else is printed, with the file's bytes, and the status is 1.
"""

import gzip
import io
import json
import logging
import random
import re
import resource
import signal
import sys
import traceback
import zipfile
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet

from bertsmith.compression.recipe.file import read_recipe
from bertsmith.data.examples import read_examples, stream_texts
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.pretraining.vocab.vectors import read_vectors
from bertsmith.pretraining.vocab.word_list import read_word_list
from bertsmith.retrieval.reading import read_search_data
from tests import exports

MOST_BYTES, MOST_SECONDS = 2 << 30, 10  # of processor time for one file, so that a busy machine changes nothing
DOCS = Path(__file__).parent.parent / "docs"
PIECES = [
    *(bytes([mark]) for mark in b"\"',;|\t\n\r\0\\[]{}:#-*& "),
    *(b"\n\n", b"\xef\xbb\xbf", b"\xff", b"\\ud800", b"\\u0000", "²".encode(), "\u2028".encode(), "٣".encode()),
    *(b"null", b"true", b"nan", b".inf", b"-1", b"0", b"1e999", b"9" * 20, b"9" * 5000, b"[]", b"{}", b"[" * 3000),
    *(b"B-", b"O", b"-DOCSTART-", b"sep=;\n", b"text", b"label", b"&a ", b"*a", b"!!binary ", b"2001-13-45"),
    *(b"start", b"labels", b"reject", b"__label__", b"1-2", b'""', b"[[]]", b"[{}]", "😀".encode()),
]
OPTIONS = [
    *[{}] * 6,
    *({"task": task} for task in ("classification", "regression", "multilabel", "tagging")),
    *({"layout": layout} for layout in ("yelp", "sst2", "trec")),
    {"no_header": True, "text": 1, "label": 2},
    {"text": (1, 2)},
    {"label": (2, 3)},
    {"encoding": "cp1252"},
    {"text": "data.text"},
]
SEARCH_OPTIONS = [*[{}] * 4, {"text": (1, 2)}, {"text": (1, 2, 3)}, {"no_header": True, "text": (1, 2), "label": 3}]
SEARCH_TABLES = {
    "graded.csv": b'query,passage,label\nwhat purrs,"a cat, mostly",2\nwhat purrs,a dog,0\nwhat hoots,an owl,1\n',
    "scored.tsv": b"sentence1\tsentence2\tscore\na cat\ta kitten\t4.5\na cat\tan owl\t0\n",
    "pairs.txt": b"what purrs\ta cat\nwhat hoots\tan owl\n",
    "triplets.jsonl": b'{"query": "what purrs", "pos": ["a cat"], "neg": ["a dog", "an owl"]}\n' * 2,
}
BEIR = {
    "beir/corpus.jsonl": b'{"_id": "a", "title": "Cats", "text": "They purr."}\n{"_id": 2, "text": "Owls hoot."}\n',
    "beir/queries.jsonl": b'{"_id": "1", "text": "what purrs"}\n{"_id": "q", "text": "what hoots"}\n',
    "beir/qrels/test.tsv": b"query-id\tcorpus-id\tscore\n1\ta\t2\n1\t2\t0\nq\t2\t1\n",
}


def _beir(path, _):
    """Read the folder of one damaged file, whose other files are whole."""
    root = next(folder for folder in path.parents if folder.name == "beir")
    for name, content in BEIR.items():
        if (file := root.parent / name) != path:
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(content)
    return list(read_search_data(root, DataOptions()).corpus)


def _table(path, draw):
    options = DataOptions(**draw.choice(OPTIONS))
    if draw.random() < 0.25:
        return list(stream_texts(path, options))
    return read_examples(path, options, require_labels=draw.random() < 0.5)


def _written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def samples():
    """By file name, the reader and contents that it accepts."""
    rows = [["text", "label", "score"], *([f'a "big", old cat {n}', "ab"[n % 2], n / 2] for n in range(4))]
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    tagged = [{"tokens": ["Ada", "ran"], "ner_tags": ["B-PER", "O"]}] * 3
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    csv = b'text,label,score\n"a ""big"", old\ncat",a,1\na small dog,b,0\nmy new fox,a,1\n'
    tables = {
        "a.csv": csv,
        "a.csv.gz": gzip.compress(csv, mtime=0),
        "a.tsv": b'text\tlabel\na "big" cat\t0.5\n"a dog"\t1.25\nmy new fox\t3\n',
        "several.csv": b"text;labels\na cat;a|b\na dog;['a', 'c']\na fox;b\n",
        "words.csv": b"Sentence #,word,tag\n1,Ada,B-PER\n,ran,O\n2,Rome,B-LOC\n",
        "a.json": json.dumps({"data": records}).encode(),
        "a.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "tagged.jsonl": "\n".join(map(json.dumps, tagged)).encode(),
        "a.label": b"LOC:city Where is Aspen ?\nHUM:ind Who was Ada ?\n",
        "a.conll": b"-DOCSTART- -X- O\n\n# id 1\nAda NNP B-PER\nKing NNP I-PER\nran VBD O\n\nRome NNP B-LOC\n. . O\n",
        "conll.txt": b"1\tAda\tS-PER\n2\tran\tO\n\n1\tNew\tB-LOC\n2\tYork\tE-LOC\n",
        "a.parquet": _written(lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)),
        "a.xlsx": _written(book.save),
        "at.txt": b"it is late again .@shipping\nmy card @home was charged .@billing\nI want a refund .@billing\n",
        "quotes.csv": b"shipping;'it is late; please help'\nlogin;I can't sign in\nshipping;'it''s crushed'\n",
        "spill.csv": b"v1,v2,,\nham,see you soon,,\nSPAM,Win now, call us,\nspam,free entry\n#N/A,who is this,,\n",
        "tickets.csv": b"subject,body,billing,login\nRefund,,1,0\n,I cannot sign in,0,1\nHelp,both went wrong,1,1\n",
        **{f"{name}-{kind}{Path(name).suffix}": content.encode() for kind, name, content in exports.samples()},
    }
    matrix = np.ones((2, 3), np.float32)
    vectors = {
        "glove.txt": b"the 0.1 -2 3e-1\n, 1 2 3\ncat 4 5 6\n",
        "a.vec": b"2 3\nthe 0.1 0.2 0.3\ncat 4 5 6\n",
        "a.npy": _written(lambda file: np.save(file, matrix)),
        "a.npz": _written(lambda file: np.savez(file, vectors=matrix, words=["the", "cat"])),
    }
    pages = (DOCS / "recipes.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(yaml|json)\n(.*?)```", pages, re.DOTALL)
    recipes = {f"recipe-{n}.{kind}": text.encode() for n, (kind, text) in enumerate(blocks)}
    groups = [
        (_table, tables),
        (lambda path, draw: read_search_data(path, DataOptions(**draw.choice(SEARCH_OPTIONS))), SEARCH_TABLES),
        (_beir, BEIR),
        (lambda path, _: read_vectors(path, None, "utf-8"), vectors),
        (lambda path, _: read_word_list(path, "utf-8"), {"vocabulary.csv": b'word,id\nthe,0\n",",1\ncat,2\n'}),
        (lambda path, _: read_recipe(path), recipes),
    ]
    return {name: (read, content) for read, files in groups for name, content in files.items()}


def damaged(content, draw):
    if content.startswith(b"PK") and draw.random() < 0.8:  # or a checksum would catch nearly every change
        return _damaged_inside(content, draw)
    parts = re.findall(rb"[A-Za-z_]+|[\d.]+|.", content, re.DOTALL)
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.randrange(len(parts) + 1)
        end = at + draw.choice([0, 1, 1, 1, 3, len(parts)])
        elsewhere = parts[draw.randrange(len(parts) + 1) :][: draw.choice([1, 8])]
        parts[at:end] = draw.choice([[], [draw.randbytes(1)], elsewhere, *[[draw.choice(PIECES)]] * 3])
    return b"".join(parts)


def _damaged_inside(content, draw):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        # A workbook's other parts hold its styles, and the time at which it was made.
        chosen = draw.choice([name for name in old.namelist() if re.search("sheet|Strings|workbook|npy", name)])
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), draw) if name == chosen else old.read(name))
    return file.getvalue()


class TooSlow(BaseException):
    """No reader's `except Exception` can take this for a damaged file."""


def _too_slow(*_):
    raise TooSlow


def main(rounds, seed):
    logging.disable()
    files, outcomes = samples(), Counter()
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, _too_slow)
    with TemporaryDirectory() as folder:
        for name, (read, content) in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            for turn in range(rounds):
                draw = random.Random(f"{seed} {name} {turn}")
                (path := Path(folder, name)).write_bytes(damaged(content, draw))
                signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
                try:
                    read(path, draw)
                    outcomes["accepted"] += 1
                except InputError:
                    outcomes["refused"] += 1
                except KeyboardInterrupt:
                    raise
                except BaseException:  # a panic in Rust is no Exception
                    outcomes["failed"] += 1
                    print(f"{name}, turn {turn}: {path.read_bytes()!r:.600}", file=sys.stderr)
                    traceback.print_exc(-3)
    print(json.dumps(outcomes))
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
