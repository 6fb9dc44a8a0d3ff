"""What the defaults ship: its test score beside the teacher's, and its speed from text to answer beside the peers'.

With BERTSMITH_RUNS, each set's models and figures are kept in a folder of its name there, and a later run uses what is
finished. BERTSMITH_SETS, such as "TREC,AG News" or "build", measures only those, and times them again. The tables hold
all figures that are there.
"""

import csv
import json
import os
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

Figures = dict[str, Any]

AVERAGED = ("Banking77", "TREC", "AG News", "IMDB", "SmSA", "GoEmotions")
NAMES = (*AVERAGED, "SST-2", "CoNLL-2003", "MRPC", "STS-B")
WITH_PEERS = ("Banking77", "TREC", "AG News", "IMDB", "SmSA", "SST-2")
BUILD = "build"
SST2_FLAGS = "--speedup", 12, "--minutes", 15
TURNS = 5
TURN_SECONDS = 3  # of transformers
PAUSE_SECONDS = 0.2  # the last contender's threads spin for a moment


def run(scratch: Path) -> str:
    root = Path(os.environ.get("BERTSMITH_RUNS") or scratch)
    folders = {name: root / name.replace(" ", "") for name in NAMES}
    chosen = set(filter(None, os.environ.get("BERTSMITH_SETS", "").replace(" ", "").split(",")))
    if unknown := chosen - {BUILD, *(folder.name for folder in folders.values())}:
        raise SystemExit(f"BERTSMITH_SETS has {', '.join(sorted(unknown))}. It takes {', '.join(NAMES)} and {BUILD}.")

    def figures(name: str, path: Path, measure: Callable[[], Figures], *, again: bool = True) -> Figures | None:
        if (name in chosen and again) or ((name in chosen or not chosen) and not path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(measure(), indent=2))
        return json.loads(path.read_text()) if path.exists() else None

    # First, while this process is small: on Linux a child's peak memory starts from its parent's.
    build = figures(BUILD, folders["Banking77"] / "build.json", partial(measure_build, folders["Banking77"], scratch))
    shipped, peers = {}, {}
    for name, folder in folders.items():
        if measured := figures(folder.name, folder / "figures.json", partial(measure_set, name, folder)):
            shipped[name] = measured
        if name in WITH_PEERS and measured:
            peers[name] = figures(folder.name, folder / "peers.json", partial(_measure_peers, name, root), again=False)
    tables = [_sets_table(shipped), _peers_table(shipped, peers), build and _build_table(build)]
    return "\n\n".join(filter(None, tables))


def measure_build(folder: Path, scratch: Path) -> Figures:
    """Time `finetune` and `build`. Their models serve as the set's, if it has none yet."""
    training, test = write_set("Banking77", folder)
    parent = scratch / "again" if (folder / "teacher").exists() else folder
    outs = {"finetune": parent / "teacher", "build": parent / "small"}
    runs = {verb: bertsmith(verb, training, "--test", test, "--out", out) for verb, out in outs.items()}
    return {verb: {"seconds": each.seconds, "peak_bytes": each.peak_bytes} for verb, each in runs.items()}


def measure_set(name: str, folder: Path) -> Figures:
    training, test = write_set(name, folder)
    teacher, small, classes, flags = str(folder / "teacher"), folder / "small", (), ()
    if name == "SST-2":
        (folder / "classes.txt").write_text("NEGATIVE\nPOSITIVE\n")
        teacher, classes, flags = SST2_MODEL, ("--classes", folder / "classes.txt"), SST2_FLAGS
    else:
        _result(Path(teacher), "finetune", training, "--test", test)
    result = _result(small, "compress", teacher, training, "--test", test, *classes, *flags)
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


def _result(out: Path, *command: object) -> Figures:
    """Return the result of the finished run in `out`, or else run the command, which resumes an unfinished one."""
    record = json.loads((out / "run.json").read_text()) if (out / "run.json").exists() else {}
    return record.get("result") or bertsmith(*command, "--out", out).result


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


def _peers_table(shipped: dict[str, Figures], peers: dict[str, Figures | None]) -> str:
    sets = {name: {"bertsmith": shipped[name], **each} for name, each in peers.items() if each}
    rows = [
        [name, *(f"{100 * each['score']:.1f} at {each['texts_per_second']:,.0f}/s" for each in models.values())]
        for name, models in sets.items()
    ]
    return table(["Test accuracy and texts a second", *next(iter(sets.values()))], rows) if rows else ""


def _build_table(build: Figures) -> str:
    rows = [[f"`{verb}`", f"{each['seconds']:,.0f}", f"{each['peak_bytes'] / 1e9:.2f}"] for verb, each in build.items()]
    return table(["Banking77", "Seconds", "Peak memory, GB"], rows)
