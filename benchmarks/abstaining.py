"""Calibration, what --min-precision gives, and how well scores rank live users' texts, beside SetFit's."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import MINILM, bertsmith, read, table
from benchmarks.default_sets import write_set
from benchmarks.few_labels import fit_setfit
from benchmarks.kept import Figures, default_models, kept, runs_folder

Rows = Sequence[tuple[str, str]]

CALIBRATED = ("Banking77", "TREC", "AG News", "SmSA", "GoEmotions", "CoNLL-2003")
PRECISE, MIN_PRECISION = "Banking77", 0.98
BOTS = ("sofmattress", "curekart", "powerplay11")
NO_INTENT = "NO_NODES_DETECTED"
PARTS = ("train", "test")
DRAWS = 3


def run(scratch: Path) -> str:
    def figures(name: str, file: str, measure: Callable[[Path], Figures]) -> Figures:
        folder = runs_folder(scratch) / name.replace(" ", "")
        return kept(folder / file, partial(measure, folder))

    errors = {name: figures(name, "calibration.json", partial(measure_calibration, name)) for name in CALIBRATED}
    precise = figures(PRECISE, "precision.json", measure_precision)
    areas = {
        bot: [figures(bot, f"areas-{seed}.json", partial(measure_areas, bot, seed)) for seed in range(DRAWS)]
        for bot in BOTS
    }
    tables = [_calibration_table(errors), precise and _precision_table(precise), _areas_table(areas)]
    return "\n\n".join(filter(None, tables))


def measure_calibration(name: str, folder: Path) -> Figures:
    (_, test), (teacher, small) = write_set(name, folder), default_models(name, folder)
    return {each.name: bertsmith("evaluate", each, test).result["calibration_error"] for each in (teacher, small)}


def measure_precision(folder: Path) -> Figures:
    training, test = write_set(PRECISE, folder)
    flags = "--test", test, "--min-precision", MIN_PRECISION, "--out", folder / "precise"
    result = bertsmith("build", training, *flags).result
    return {"`finetune`": result["finetune"]["test_metrics"], "`build`": result["after"]["test_metrics"]}


def measure_areas(bot: str, seed: int, folder: Path) -> Figures:
    """Score on a random half of the live texts. Only those have no intent, so the other half gives such examples."""
    training, live = ([(row["sentence"], row["label"]) for row in read(f"hint3/{bot}_{part}.csv")] for part in PARTS)
    order = np.random.default_rng(seed).permutation(len(live))
    test, others = ([live[row] for row in half] for half in np.array_split(order, 2))
    scored = {text for text, _ in test}
    examples = [row for row in others if row[1] == NO_INTENT and row[0] not in scored]
    answers = {
        "bertsmith": _ours(training, [], test, seed, folder / f"plain-{seed}"),
        "SetFit": _setfit(training, test, seed),
        "bertsmith, `--out-of-scope`": _ours(training, examples, test, seed, folder / f"out-of-scope-{seed}"),
        "SetFit, with those as a class": _setfit([*training, *examples], test, seed),
    }
    return {name: area(each, test) for name, each in answers.items()}


def area(answers: Sequence[tuple[str, float]], test: Rows) -> float:
    """Average the accuracy of the answered rows over all coverages. An answer to a text without an intent is wrong."""
    right = np.array([label == target for (label, _), (_, target) in zip(answers, test, strict=True)])
    ranked = right[np.argsort([-score for _, score in answers], kind="stable")]
    return float(np.mean(ranked.cumsum() / np.arange(1, len(ranked) + 1)))


def _ours(training: Rows, out_of_scope: Rows, test: Rows, seed: int, out: Path) -> list[tuple[str, float]]:
    import bertsmith

    def records(rows: Rows) -> list[dict[str, str]]:
        return [{"text": text, "label": label} for text, label in rows]

    bertsmith.finetune(records(training), out=out, model=MINILM, seed=seed, out_of_scope=records(out_of_scope) or None)
    return [(each.label, each.score) for each in bertsmith.load(out).predict([text for text, _ in test])]


def _setfit(training: Rows, test: Rows, seed: int) -> list[tuple[str, float]]:
    texts, labels = zip(*training, strict=True)
    names, probabilities = sorted(set(labels)), fit_setfit(texts, labels, seed)([text for text, _ in test])
    probabilities = probabilities * (np.array(names) != NO_INTENT)  # that class only lowers the others' scores
    return [(names[row.argmax()], float(row.max())) for row in probabilities]


def _calibration_table(errors: dict[str, Figures]) -> str:
    rows = [(name, *(f"{100 * error:.1f}" for error in each.values())) for name, each in errors.items() if each]
    return table(("Calibration error on the test file, in points", "`finetune`", "`compress`"), rows) if rows else ""


def _precision_table(metrics: Figures) -> str:
    rows = [(verb, f"{each['precision']:.1%}", f"{each['coverage']:.1%}") for verb, each in metrics.items()]
    return table((f"{PRECISE}, `--min-precision {MIN_PRECISION}`", "Test precision", "Coverage"), rows)


def _areas_table(areas: dict[str, list[Figures]]) -> str:
    finished = {bot: done for bot, draws in areas.items() if (done := list(filter(None, draws)))}
    if not finished:
        return ""
    rows = [
        (name, *(f"{100 * np.mean([draw[name] for draw in draws]):.1f}" for draws in finished.values()))
        for name in next(iter(finished.values()))[0]
    ]
    return table(("HINT3, area under accuracy against coverage", *finished), rows)
