"""Time and memory of `check` and `predict` on a million short rows, and on a tenth of them."""

import csv
import random
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.common import Run, bertsmith, data, read, table, verdict

TINY_MODEL = "google/bert_uncased_L-2_H-128_A-2"
SIZES = (10, 100_000, 1_000_000)  # the first shows what starting up takes
ROUNDS = 3


def run(scratch: Path) -> str:
    files = {size: _write(scratch / f"{size}.csv", size) for size in SIZES}
    checks = [_check(file, size) for size, file in files.items()]
    tuned, model = scratch / "tuned", scratch / "int8"
    bertsmith("finetune", data("banking77/test.csv"), "--model", TINY_MODEL, "--steps", 0, "--out", tuned)
    bertsmith("export", tuned, "--out", model, "--int8")
    predictions = [_predict(model, file, size) for size, file in files.items()]

    sizes = [
        [f"{size:,}", *(cell for each in runs for cell in (f"{each.seconds:.1f}", f"{each.peak_bytes / 1e6:,.0f}"))]
        for size, *runs in zip(SIZES, checks, predictions, strict=True)
    ]
    start_up, tenth, million = (check.seconds for check in checks)
    slowdown = (million - start_up) / (10 * (tenth - start_up))
    gigabytes, growth = checks[-1].peak_bytes / 1e9, predictions[-1].peak_bytes / predictions[-2].peak_bytes
    targets = [
        ["`check`: time for a million", f"{million:.1f} s", verdict("60 s", million < 60)],
        ["`check`: peak memory for a million", f"{gigabytes:.2f} GB", verdict("2 GB", gigabytes < 2)],
        ["`check`: time, over ten times the tenth's", f"{slowdown:.2f}", verdict("1.25", slowdown <= 1.25)],
        ["`predict`: peak memory, over the tenth's", f"{growth:.2f}", verdict("1.1", growth <= 1.1)],
    ]
    return "\n\n".join(
        [
            table(["Rows", "`check`, s", "`check`, MB", "`predict`, s", "`predict`, MB"], sizes),
            table(["", "Measured", "Target"], targets),
        ]
    )


def _check(file: Path, size: int) -> Run:
    """The run of median time."""
    runs = sorted((bertsmith("check", file) for _ in range(ROUNDS)), key=lambda each: each.seconds)
    assert all(each.result["examples"] == size for each in runs)
    return runs[ROUNDS // 2]


def _predict(model: Path, file: Path, size: int) -> Run:
    answers = file.with_name(f"answers-{file.name}")
    predicted = bertsmith("predict", model, file, "--out", answers, as_json=False)
    with answers.open("rb") as lines:
        assert sum(1 for _ in lines) == 1 + size
    return predicted


def _write(file: Path, size: int) -> Path:
    """Row by row: on Linux a child's peak memory starts from its parent's."""
    with file.open("w", encoding="utf-8", newline="") as lines:
        writer = csv.writer(lines)
        writer.writerow(["text", "label"])
        writer.writerows(islice(_rows(), size))
    return file


def _rows() -> Iterator[tuple[str, str]]:
    """Banking77's words, as frequent as there. No two texts end in the same two words, so all are distinct."""
    source = read("banking77/train.csv")
    words = [word for row in source for word in re.findall("[a-z]+", row["text"].lower())]
    vocabulary, labels = sorted(set(words)), sorted({row["category"] for row in source})
    rng = random.Random(0)
    for last in vocabulary:
        for second_last in vocabulary:
            yield " ".join([*rng.choices(words, k=rng.randint(4, 16)), second_last, last]), rng.choice(labels)
