"""What the short default run gives up, beside three whole epochs from a larger probe."""

from pathlib import Path
from unittest import mock

import bertsmith
from benchmarks.common import data, table
from bertsmith.tasks import probe

LARGER_PROBE = 160_000
SETS = {
    "Banking77": ("banking77/train.csv", "banking77/test.csv", None),
    "STS-B": ("glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", "stsb"),
    "CoNLL-2003": ("conll2003/eng.train", "conll2003/eng.testa", None),
    "MRPC": ("glue/MRPC/train.tsv", "glue/MRPC/dev.tsv", "mrpc"),
}


def run(scratch: Path) -> str:
    rows = []
    for name, (training, test, layout) in SETS.items():
        options = {"data": data(training), "test": data(test), "layout": layout, "out": scratch, "overwrite": True}
        short = bertsmith.finetune(**options)
        with mock.patch.object(probe, "MOST_TOKENS", LARGER_PROBE):
            long = bertsmith.finetune(**options, epochs=3)
        metric = next(iter(short.metrics))
        cells = [cell for each in (short, long) for cell in (f"{100 * each.test_metrics[metric]:.2f}", each.steps)]
        rows.append([name, f"`{metric}`", *cells])
    return table(["", "Metric", "Defaults", "Steps", "3 epochs, larger probe", "Steps"], rows)
