"""ModernBERT-base beside transformers: its logits, and the speed of fine-tuning."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.common import BATCH_SIZE, read, spread, table, verdict
from benchmarks.training import only_steps
from benchmarks.turns import Turns, race

MODEL = "answerdotai/ModernBERT-base"
TRAINING = "banking77/train.csv"
STEPS = 8
LONG_ROW_TEXTS = 45  # about 600 tokens
LOGIT_TARGET, SPEED_TARGET = 1e-4, 2


def run(scratch: Path) -> str:
    ours, theirs = (each.seconds for each in race(__name__, [("bertsmith", scratch), ("trainer", scratch)], STEPS))
    rates, ratios = [f"{STEPS * BATCH_SIZE / seconds.sum():.1f}" for seconds in (ours, theirs)], theirs / ours
    speed = ["Banking77", *rates, spread(ratios), verdict(f"{SPEED_TARGET}", np.median(ratios) >= SPEED_TARGET)]
    return "\n\n".join(
        [
            table(["Logits", "Longest row", "Largest", "Largest difference", "Target"], _differences(scratch / "ours")),
            table(["Examples/s", "bertsmith", "`Trainer`", "Ratio", "Target"], [speed]),
        ]
    )


def _differences(folder: Path) -> list[list[str]]:
    from benchmarks import peers
    from bertsmith.data.tokens import tokenize
    from bertsmith.model.io.folder import open_model

    model, stock = open_model(folder), peers.stock_from_hub(str(folder))
    texts, lines = [row["text"] for row in read(TRAINING)[::100]], []
    for name, batch in ((f"{BATCH_SIZE} rows", texts[:BATCH_SIZE]), ("One row", [" ".join(texts[:LONG_ROW_TEXTS])])):
        tokens, expected = tokenize(model.tokenizer, [(text,) for text in batch]), stock(batch)
        difference = np.abs(model.classifier().logits(tokens) - expected).max()
        figures = [f"{tokens.lengths.max()} tokens", f"{np.abs(expected).max():.1f}", f"{difference:.1e}"]
        lines.append([name, *figures, verdict(f"{LOGIT_TARGET:.0e}", difference <= LOGIT_TARGET)])
    return lines


def _contend(contender: str, scratch: str) -> None:
    turns = Turns()
    if contender == "bertsmith":
        options = only_steps("Banking77", Path(scratch, "ours"))
        turns.call("finetune", model=MODEL, steps=STEPS, precision="fp32", **options)
    else:
        from benchmarks import peers

        out = Path(scratch, "theirs")
        turns.train(peers.trainer(TRAINING, ["text"], "category", out, grouped=False, name=MODEL, max_steps=STEPS))
    turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
