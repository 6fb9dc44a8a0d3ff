"""A whole `build` on Banking77, checked with plain onnxruntime; and how soon `predict` answers."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.common import MINILM, bertsmith, data, read, spread, table, verdict

FLAGS = "--speedup", 4.4


def run(scratch: Path) -> str:
    out = scratch / "model"
    built = bertsmith("build", data("banking77/train.csv"), "--test", data("banking77/test.csv"), "--out", out, *FLAGS)
    sides = [
        [
            name,
            *(f"{side[key]['accuracy']:.2%}" for key in ("metrics", "test_metrics")),
            f"{side['bytes'] / 1e6:.1f}",
            f"{side['examples_per_second']:.0f}",
            f"{side['latency_ms']:.2f}",
        ]
        for name, side in (("Before", built.result["before"]), ("After", built.result["after"]))
    ]

    rows = read("banking77/test.csv")
    texts, labels = [row["text"].strip() for row in rows], np.array([row["category"] for row in rows])
    runner, names = peers.plain_onnxruntime(out), peers.label_names(out)
    batched = peers.answers(runner, texts, peers.sorted_batches(texts, MINILM))
    alone = peers.answers(runner, texts, list(np.arange(len(texts))[:, None]))
    plain, single = (np.mean(names[logits.argmax(1)] == labels) for logits in (batched, alone))
    reported = built.result["after"]["test_metrics"]["accuracy"]
    first_answer = np.median([_first_answer(out) for _ in range(5)])
    stock = peers.stock_from_hub(MINILM)  # its random head takes the same time as a trained one
    theirs, ours = peers.race([stock, runner], texts, peers.sorted_batches(texts, MINILM)[2::4])
    checks = [
        [
            "Ratio to stock transformers",
            spread(theirs / ours),
            verdict("4, at 91.5%", np.median(theirs / ours) >= 4 and plain >= 0.915),
        ],
        ["Whole run", f"{built.seconds:.0f} s, {built.peak_bytes / 1e9:.1f} GB", ""],
        [
            "Test accuracy in plain `onnxruntime`, sorted batches",
            f"{plain:.2%}",
            verdict("as reported", plain == reported),
        ],
        ["The same, one row at a time", f"{single:.2%}", ""],
        [
            "Rows whose label differs between the two",
            f"{np.sum(batched.argmax(1) != alone.argmax(1))} of {len(texts):,}",
            "",
        ],
        ["Largest difference in a logit", f"{np.abs(batched - alone).max():.2g}", ""],
        ["`predict`: from start to the first answer", f"{first_answer:.2f} s", verdict("2 s", first_answer <= 2)],
    ]
    return "\n\n".join(
        [
            table(["", "Held-out accuracy", "Test accuracy", "model.onnx, MB", "Examples/s", "Latency, ms"], sides),
            table(["", "Measured", "Target"], checks),
        ]
    )


def _first_answer(folder: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "bertsmith", "predict", str(folder), "-"]
    subprocess.run(command, input=b"My card has not arrived.\n", check=True, capture_output=True)
    return time.perf_counter() - started
