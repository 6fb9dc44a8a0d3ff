"""Masked-LM speed beside transformers' Trainer, and what making batches costs."""

import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.common import BATCH_SIZE, MINILM, data, spread, table, verdict
from benchmarks.turns import Turns, race

LENGTH = 128
# By --size: its name here, layers, width, steps, and the target.
MODELS = {"mini": ("4 layers of width 256", 4, 256, 14, 3.8), "base": ("BERT-base", 12, 768, 4, 1.4)}
MIXES = {
    "All fifteen, `alternating`": ("mlm,sbo,tf,tf_idf,wlen,cap,tc,tgs,nsp,psp,sd,so,sc,rg,fs", "alternating", 14),
    "The eleven that can share a step, `sum`": ("mlm,sbo,tf,tf_idf,wlen,cap,tc,tgs,so,rg,fs", "sum", 4),
}


def run(scratch: Path) -> str:
    speeches = [path.read_text(encoding="utf-8") for path in sorted(data("sotu").glob("*.txt"))]
    # One sentence a speech, so that rows are cut at their full length, as the peer's are.
    (scratch / "lines.txt").write_text("\n\n".join(" ".join(speech.split()) for speech in speeches[:40]))
    (scratch / "few.txt").write_text("\n\n".join(speech[:1200] for speech in speeches[-2:]))
    speeds = []
    for size, (name, _, _, steps, target) in MODELS.items():
        ours, theirs = race(__name__, [(each, size, scratch) for each in ("bertsmith", "trainer")], steps)
        rates = ours.result / ours.seconds[1:], BATCH_SIZE * LENGTH / theirs.seconds[1:]
        met = verdict(f"{target}", np.median(rates[0] / rates[1]) >= target)
        cells = [*(f"{np.median(each):,.0f}" for each in rates), spread(rates[0] / rates[1]), met]
        speeds.append([name, *cells, f"{ours.peak_bytes / 1e9:.1f} and {theirs.peak_bytes / 1e9:.1f}"])
    shares = {name: _share_of_batches(scratch, *mix) for name, mix in MIXES.items()}
    return "\n\n".join(
        [
            table(["Tokens/s", "bertsmith", "`Trainer`", "Ratio", "Target", "Peak memory, GB"], speeds),
            table(
                ["Objectives", "Making batches, of a step", "Target"],
                [[name, f"{share:.1%}", verdict("10%", share < 0.1)] for name, share in shares.items()],
            ),
        ]
    )


def _options(scratch: Path, size: str) -> dict[str, Any]:
    few = scratch / "few.txt"
    return {"out": scratch / "out", "overwrite": True, "size": size, "tokenizer": MINILM, "eval": few, "test": few}


def _share_of_batches(scratch: Path, objectives: str, schedule: str, steps: int) -> float:
    import bertsmith
    from bertsmith.pretraining.job import Pretraining

    step, seconds = Pretraining.step, []

    def timed(*arguments: Any) -> Any:
        started, made = time.perf_counter(), step(*arguments)
        seconds.append(time.perf_counter() - started)
        return made

    mix = {"objectives": objectives, "task_schedule": schedule, "steps": steps, "store": scratch / "stores"}
    with mock.patch.object(Pretraining, "step", timed):
        result = bertsmith.pretrain(data("sotu"), **mix, **_options(scratch, "mini"))
    return sum(seconds) / result.train_seconds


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
    turns, scratch, (_, layers, width, steps, _) = Turns(), Path(folder), MODELS[size]
    if contender == "bertsmith":
        options = _options(scratch, size) | {"steps": steps, "sentences": "lines", "store": scratch / "stores"}
        turns.answer(turns.call("pretrain", scratch / "lines.txt", precision="fp32", **options).tokens / steps)
    else:
        turns.train(_trainer(scratch, layers, width, steps))
        turns.answer()


if __name__ == "__main__":
    _contend(*sys.argv[1:])
