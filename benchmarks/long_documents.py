"""The default `build` on long documents whose label one sentence decides, beside its own TF-IDF baseline.

A document is Wikipedia text with one customer's question from Banking77 at a random place. The label is its intent.
"""

import csv
import random
from pathlib import Path

from benchmarks.common import bertsmith, data, read, table
from benchmarks.kept import runs_folder

INTENTS = ("card_arrival", "exchange_rate", "request_refund", "change_pin")
WORDS = 1250  # about 1,500 tokens
DOCUMENTS = {"train": 300, "test": 200}
FILLER = {"train": "wikitext-2-raw/wiki.test.raw", "test": "wikitext-2-raw/wiki.valid.raw"}


def write_documents(folder: Path, part: str, count: int) -> Path:
    """Write a part of the set. The two parts share no question and no filler."""
    rng, words = random.Random(0), data(FILLER[part]).read_text("utf-8").split()
    questions = [row for row in read(f"banking77/{part}.csv") if row["category"].lower() in INTENTS]
    rng.shuffle(questions)
    rows = [("text", "label")]
    for number in range(count):
        question, start = questions[number % len(questions)], rng.randrange(len(words) - WORDS)
        text = words[start : start + WORDS]
        gaps = [0, *(at for at, word in enumerate(text, start=1) if word == ".")]
        text.insert(rng.choice(gaps), question["text"].strip())
        rows.append((" ".join(text), question["category"]))
    with (path := folder / f"{part}.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def run(scratch: Path) -> str:
    (folder := runs_folder(scratch) / "long-documents").mkdir(parents=True, exist_ok=True)
    training, test = (write_documents(folder, part, count) for part, count in DOCUMENTS.items())
    result = bertsmith("build", training, "--test", test, "--out", folder / "model").result
    scores = (
        result["baseline"]["test_score"],
        *(result[side]["test_metrics"]["accuracy"] for side in ("before", "after")),
    )
    headings = ["", "TF-IDF", "Fine-tuned", f"Default `build`: {result['method']}"]
    return table(headings, [["Test accuracy", *(f"{score:.1%}" for score in scores)]])
