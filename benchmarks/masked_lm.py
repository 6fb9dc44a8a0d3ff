"""Masked-LM speed beside transformers' Trainer."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, data, spread, table
from benchmarks.turns import Turns, race

LENGTH = 128
# By --size: its name here, layers, width, and steps.
MODELS = {"mini": ("4 layers of width 256", 4, 256, 14), "base": ("BERT-base", 12, 768, 4)}


def run(scratch: Path) -> str:
    speeches = [path.read_text(encoding="utf-8") for path in sorted(data("sotu").glob("*.txt"))]
    # One sentence a speech, so that rows are cut at their full length, as the peer's are.
    (scratch / "lines.txt").write_text("\n\n".join(" ".join(speech.split()) for speech in speeches[:40]))
    (scratch / "few.txt").write_text("\n\n".join(speech[:1200] for speech in speeches[-2:]))
    speeds = []
    for size, (name, _, _, steps) in MODELS.items():
        ours, theirs = race(__name__, [(each, size, scratch) for each in ("bertsmith", "trainer")], steps)
        rates = ours.result / ours.seconds[1:], BATCH_SIZE * LENGTH / theirs.seconds[1:]
        cells = [*(f"{np.median(each):,.0f}" for each in rates), spread(rates[0] / rates[1])]
        speeds.append([name, *cells, f"{ours.peak_bytes / 1e9:.1f} and {theirs.peak_bytes / 1e9:.1f}"])
    return table(["Tokens/s", "bertsmith", "`Trainer`", "Ratio", "Peak memory, GB"], speeds)


def _options(scratch: Path, size: str) -> dict[str, Any]:
    few = scratch / "few.txt"
    return {"out": scratch / "out", "overwrite": True, "size": size, "tokenizer": MINILM, "eval": few, "test": few}


def _trainer(scratch: Path, layers: int, width: int, steps: int) -> Any:
    import transformers

    tokenizer, room = transformers.AutoTokenizer.from_pretrained(MINILM), LENGTH - 2
    ids = tokenizer((scratch / "lines.txt").read_text(), add_special_tokens=False, verbose=False).input_ids
    rows = [
        {"input_ids": [tokenizer.cls_token_id, *ids[start : start + room], tokenizer.sep_token_id]}
        for start in range(0, len(ids) - room, room)
    ]
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
    )
    arguments = transformers.TrainingArguments(
        str(scratch / "peer"),
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return transformers.Trainer(transformers.BertForMaskedLM(config), arguments, collator, rows)


def _contend(contender: str, size: str, folder: str) -> None:
    turns, scratch, (_, layers, width, steps) = Turns(), Path(folder), MODELS[size]
    if contender == "bertsmith":
        options = _options(scratch, size) | {"steps": steps, "sentences": "lines", "store": scratch / "stores"}
        turns.answer(turns.call("pretrain", scratch / "lines.txt", precision="fp32", **options).tokens / steps)
    else:
        turns.train(_trainer(scratch, layers, width, steps))
        turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
