"""The default learning rate on encoders of other families and sizes, beside the probe that it starts from."""

import csv
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import MINILM, TINY_MODEL, table
from benchmarks.default_sets import SETS
from benchmarks.kept import Figures, kept, runs_folder
from bertsmith.choices import MULTILINGUAL_MODEL

MODELS = {
    "BERT-tiny": TINY_MODEL,
    "MiniLM": MINILM,
    "Multilingual MiniLM": MULTILINGUAL_MODEL,
    "DistilBERT": "distilbert/distilbert-base-uncased",
    "RoBERTa": "FacebookAI/roberta-base",
    "MPNet": "sentence-transformers/all-mpnet-base-v2",
}
TRAINING_ROWS, VALIDATION_ROWS = 2144, 1000  # the first make the shortest default run, 201 steps
SAID = {
    "probe": r"from a probe .*accuracy ([\d.]+)%",
    "lr": r"learning rate of ([\d.e-]+)",
    "last": r"Step [\d,]+: .*?accuracy ([\d.]+)%",
}


def run(scratch: Path) -> str:
    rows = random.Random(0).sample(SETS["Banking77"]()[0], TRAINING_ROWS + VALIDATION_ROWS)
    for name, part in (("train.csv", rows[:TRAINING_ROWS]), ("validation.csv", rows[TRAINING_ROWS:])):
        with (scratch / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *part])
    lines = []
    for name, model in MODELS.items():
        path = runs_folder(scratch) / "encoders" / f"{name.replace(' ', '')}.json"
        if each := kept(path, partial(_measure, model, scratch)):
            lines.append([name, f"{each['lr']:g}", f"{each['probe']:.1f}%", f"{each['last']:.1f}%"])
    return table(["Validation accuracy", "Default `--lr`", "Probe", "Last step"], lines)


def _measure(model: str, scratch: Path) -> Figures:
    """Read the scores from the log. The result has the best step's, which cannot show that training did harm."""
    # --eval-every saves time, and keeps so small a file from the path for few labels.
    files = scratch / "train.csv", "--eval", scratch / "validation.csv", "--out", scratch / "model", "--overwrite"
    command = [sys.executable, "-m", "bertsmith", "finetune", *files, "--model", model, "--eval-every", "1000"]
    log = subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr
    return {name: float(re.findall(pattern, log)[-1]) for name, pattern in SAID.items()}
