"""What the short default run gives up, beside three whole epochs from a larger probe."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import bertsmith
from benchmarks.common import data, table
from bertsmith.finetuning import probe

LARGER_PROBE = 160_000
SETS = {
    "CoNLL-2003": ("conll2003/eng.train", "conll2003/eng.testa", None),
    "STS-B": ("glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", "stsb"),
    "Banking77": ("banking77/train.csv", "banking77/test.csv", None),
    "TREC": ("trec/train_5500.label", "trec/TREC_10.label", "trec"),
}


def run(scratch: Path) -> str:
    """Nothing is timed, so each core takes runs of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), context, max_tasks_per_child=1) as pool:
        runs = {name: [pool.submit(_tune, name, long, scratch) for long in (False, True)] for name in SETS}
    rows = []
    for name, pair in runs.items():
        results = [each.result() for each in pair]
        metric = next(iter(results[0].metrics))
        cells = [cell for each in results for cell in (f"{100 * each.test_metrics[metric]:.2f}", f"{each.steps:,}")]
        rows.append([name, f"`{metric}`", *cells])
    return table(["", "Metric", "Defaults", "Steps", "3 epochs, larger probe", "Steps"], rows)


def _tune(name: str, long: bool, scratch: Path) -> bertsmith.FinetuneResult:
    torch.set_num_threads(1)
    training, test, layout = SETS[name]
    if long:
        probe.MOST_TOKENS = LARGER_PROBE
    out = scratch / f"{name}-{long}"
    return bertsmith.finetune(data(training), test=data(test), layout=layout, out=out, epochs=3 if long else None)
