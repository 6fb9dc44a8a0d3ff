"""What the defaults ship: its test score beside the teacher's, and its speed from text to answer beside the peers'."""

import csv
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import BATCH_SIZE, SST2_MODEL, bertsmith, table
from benchmarks.default_sets import SETS, write_set
from benchmarks.kept import Figures, finished_run, kept, runs_folder

AVERAGED = ("Banking77", "TREC", "AG News", "IMDB", "SmSA", "GoEmotions")
NAMES = (*AVERAGED, "SST-2", "CoNLL-2003", "MRPC", "STS-B")
WITH_PEERS = ("Banking77", "TREC", "AG News", "IMDB", "SmSA", "SST-2")
BUILD = "On Banking77, `build` takes {seconds:,.0f} s and {gigabytes:.2f} GB of memory."
SST2_FLAGS = "--speedup", 12, "--minutes", 15
TURNS = 5
TURN_SECONDS = 3  # of transformers
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment


def run(scratch: Path) -> str:
    root, shipped, peers = runs_folder(scratch), {}, {}
    # First, while this process is small: on Linux a child's peak memory starts from its parent's.
    build = kept(root / "Banking77/build.json", partial(measure_build, root / "Banking77"))
    for name in NAMES:
        folder = root / name.replace(" ", "")
        if measured := kept(folder / "figures.json", partial(measure_set, name, folder)):
            shipped[name] = measured
        if name in WITH_PEERS and measured:
            peers[name] = kept(folder / "peers.json", partial(_measure_peers, name, root))
    tables = [_sets_table(shipped), _peers_table(shipped, peers), build and BUILD.format(**build)]
    return "\n\n".join(filter(None, tables))


def measure_build(folder: Path) -> Figures:
    """Time `build`, whose model then serves as the set's."""
    training, test = write_set("Banking77", folder)
    built = bertsmith("build", training, "--test", test, "--out", folder / "small", "--overwrite")
    return {"seconds": built.seconds, "gigabytes": built.peak_bytes / 1e9}


def measure_set(name: str, folder: Path) -> Figures:
    training, test = write_set(name, folder)
    teacher, small, classes, flags = str(folder / "teacher"), folder / "small", (), ()
    if name == "SST-2":
        (folder / "classes.txt").write_text("NEGATIVE\nPOSITIVE\n")
        teacher, classes, flags = SST2_MODEL, ("--classes", folder / "classes.txt"), SST2_FLAGS
    else:
        finished_run(Path(teacher), "finetune", training, "--test", test)
    result = finished_run(small, "compress", teacher, training, "--test", test, *classes, *flags)
    metric = result["drop_metric"]
    teacher_score, score = (result[side]["test_metrics"][metric] for side in ("before", "after"))
    return {
        "method": result["method"],
        "deferred": result["deferred"],
        "bytes": (small / "model.onnx").stat().st_size,
        "metric": metric,
        "teacher_score": teacher_score,
        "score": score,
        **measure_speed(teacher, small, _read_texts(test), tagging=name == "CoNLL-2003"),
    }


def _read_texts(path: Path) -> list[list[str]]:
    """Read each row's one or two texts from a CSV file, or each sentence's words from a CoNLL file."""
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return [row[:-1] for row in csv.reader(file)][1:]
        blocks = (lines for is_blank, lines in groupby(file, str.isspace) if not is_blank)
        sentences = ([line.split()[0] for line in lines] for lines in blocks)
        return [words for words in sentences if words != ["-DOCSTART-"]]


def measure_speed(teacher: str, small: Path, rows: list[list[str]], *, tagging: bool) -> Figures:
    """Time `predict` on all rows, in turns with transformers on an even sample of its length-sorted batches."""
    import torch
    import transformers

    from bertsmith import load

    kind = transformers.AutoModelForTokenClassification if tagging else transformers.AutoModelForSequenceClassification
    model, tokenizer = kind.from_pretrained(teacher).eval(), transformers.AutoTokenizer.from_pretrained(teacher)

    def tokenize(batch: list[list[str]], **settings: Any) -> Any:
        columns = [batch] if tagging else map(list, zip(*batch, strict=True))
        return tokenizer(*columns, truncation=True, is_split_into_words=tagging, **settings)

    @torch.inference_mode()
    def run_stock(batches: list[list[list[str]]]) -> None:
        for batch in batches:
            model(**tokenize(batch, padding=True, return_tensors="pt")).logits.argmax(-1).tolist()

    order = np.argsort([-len(ids) for ids in tokenize(rows).input_ids], kind="stable")
    batches = [[rows[row] for row in each] for each in np.split(order, range(BATCH_SIZE, len(rows), BATCH_SIZE))]
    batch_seconds = min(_seconds(partial(run_stock, [batches[len(batches) // 2]])) for _ in range(2))
    count = min(len(batches), max(2, round(TURN_SECONDS / batch_seconds)))
    sample = [batches[int((index + 0.5) * len(batches) / count)] for index in range(count)]
    texts = [row if tagging or len(row) > 1 else row[0] for row in rows]

    stock, shipped = [], []
    for _ in range(TURNS):
        stock.append(sum(map(len, sample)) / _seconds(partial(run_stock, sample)))
        # Loaded anew, so that nothing that an earlier turn has cached helps.
        shipped.append(len(texts) / _seconds(partial(load(small).predict, texts)))
    return {
        "transformers_per_second": statistics.median(stock),
        "texts_per_second": statistics.median(shipped),
        "speedup": float(np.median(np.divide(shipped, stock))),
    }


def _seconds(work: Callable[[], object]) -> float:
    time.sleep(PAUSE_SECONDS)
    return timeit.timeit(work, "gc.enable()", number=1)  # a user's program collects garbage too


def _measure_peers(name: str, root: Path) -> Figures:
    from benchmarks.linear_peers import measure_peers

    return measure_peers(*SETS[name](), root)


def _sets_table(shipped: dict[str, Figures]) -> str:
    def drop(figures: Figures) -> float:
        return 100 * (figures["teacher_score"] - figures["score"])

    rows = [
        [
            name,
            each["method"],
            f"{each['deferred']:.0%}" if each["method"] == "cascade" else "",
            f"{each['bytes'] / 1e6:.1f}",
            f"`{each['metric']}`",
            *(f"{100 * each[key]:.2f}" for key in ("teacher_score", "score")),
            f"{drop(each):.2f}",
            *(f"{each[key]:,.0f}" for key in ("transformers_per_second", "texts_per_second")),
            f"{each['speedup']:.1f}x",
        ]
        for name, each in shipped.items()
    ]
    if set(AVERAGED) <= set(shipped):
        mean_drop = statistics.mean(drop(shipped[name]) for name in AVERAGED)
        speedup = statistics.geometric_mean(shipped[name]["speedup"] for name in AVERAGED)
        mean = ["Mean of the above (geometric for speed)", *[""] * 6, f"{mean_drop:.2f}", "", "", f"{speedup:.1f}x"]
        rows.insert(len(AVERAGED), mean)
    headings = ["", "Method", "Deferred", "model.onnx, MB", "Metric", "Teacher", "Shipped", "Drop"]
    return table([*headings, "transformers, texts/s", "Shipped, texts/s", "Speed"], rows) if rows else ""


def _peers_table(shipped: dict[str, Figures], peers: dict[str, Figures]) -> str:
    sets = {name: {"bertsmith": shipped[name], **each} for name, each in peers.items() if each}
    rows = [
        [name, *(f"{100 * each['score']:.1f} at {each['texts_per_second']:,.0f}/s" for each in models.values())]
        for name, models in sets.items()
    ]
    return table(["Test accuracy and texts a second", *next(iter(sets.values()))], rows) if rows else ""
