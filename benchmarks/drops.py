"""Whether the interval that `build --max-drop 1` states holds on a test file."""

from pathlib import Path
from typing import Any

from benchmarks.common import bertsmith, data, table, verdict

MODEL = "google/bert_uncased_L-2_H-128_A-2"
SETS = {
    "Banking77": ("banking77/train.csv", "banking77/test.csv"),
    "TREC": ("trec/train_5500.label", "trec/TREC_10.label", "--layout", "trec"),
    "STS-B": ("glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", "--layout", "stsb"),
}


def _drop_on_test(result: dict[str, Any]) -> list[str]:
    """In points: the stated interval, the drop on the test file, and the verdict."""
    before, after = (100 * result[side]["test_metrics"][result["drop_metric"]] for side in ("before", "after"))
    low, high = (100 * end for end in result["drop_interval"])
    return [f"{low:.2f} to {high:.2f}", f"{before - after:.2f}", verdict("within", low <= before - after <= high)]


def run(scratch: Path) -> str:
    rows = []
    for name, (training, test, *flags) in SETS.items():
        files = data(training), "--test", data(test), "--out", scratch / name
        result = bertsmith("build", *files, "--model", MODEL, *flags).result
        rows.append([name, f"{result['speedup']:.2f}", *_drop_on_test(result)])
    return table(["", "Speedup", "Stated interval", "Drop on the test file", "Target"], rows)
