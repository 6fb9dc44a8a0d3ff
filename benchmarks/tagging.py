"""`evaluate` gives a published tagger its published score, from CoNLL-2003's IOB1 file as it is."""

from pathlib import Path

from benchmarks.common import bertsmith, data, table, verdict

MODEL = "dslim/bert-base-NER"
PUBLISHED_F1 = 0.913


def run(_scratch: Path) -> str:
    evaluated = bertsmith("evaluate", MODEL, data("conll2003/eng.testb"))
    metrics = evaluated.result["metrics"]
    scores = [f"{metrics[name]:.4f}" for name in ("precision", "recall", "f1")]
    met = verdict(f"{PUBLISHED_F1}", round(metrics["f1"], 3) == PUBLISHED_F1)
    return table(
        ["Sentences", "Precision", "Recall", "F1", "Target", "Seconds"],
        [[f"{evaluated.result['examples']:,}", *scores, met, f"{evaluated.seconds:.0f}"]],
    )
