"""Training speed on a GPU beside transformers' Trainer, on random weights and words: nothing is downloaded.

`--tiny` runs the same code on a CPU, with a model so small that its figures mean nothing.
"""

import argparse
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import bertsmith
from benchmarks.common import spread, table
from bertsmith.distributed.clock import Timestamp
from bertsmith.training.stepper import StepRunner

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# Of Banking77's training set in BERT's tokens: the length at each percentile, and how many words and classes occur.
LENGTHS = {0: 6, 10: 9, 20: 10, 40: 12, 50: 13, 60: 15, 70: 16, 80: 19, 90: 28, 95: 37, 98: 46, 99.7: 64, 100: 98}
USED_WORDS, CLASSES = 2421, 77
MASKED_SHARE = 0.15
# Trainer at its best: rows of like length together, batches made ahead, and no look at the loss in every step.
TUNED = {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 2, "logging_nan_inf_filter": False}


@dataclass(frozen=True)
class Scale:
    device: str = "cuda"
    precision: str = "bf16"
    layers: int = 12
    width: int = 768
    words: int = 30_522
    batch_sizes: tuple[int, ...] = (32, 256)
    masked_rows: int = 64
    masked_length: int = 128
    epoch: int = 50  # steps, which is as many as Trainer sorts by length at a time. One warms up, and two are timed
    rounds: int = 3
    square: int = 8192  # the side of the matrices whose product is the peak


TINY = Scale("cpu", "fp32", 1, 64, 300, (4,), 2, 16, 1, 1, 64)


@dataclass(frozen=True)
class Work:
    name: str
    scale: Scale
    model: Path
    rows: list[np.ndarray]  # an epoch's token ids, without [CLS] and [SEP]
    masked: bool

    @property
    def batch_size(self) -> int:
        return len(self.rows) // self.scale.epoch

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(row) + 2 for row in self.rows])

    @property
    def operations_per_token(self) -> float:
        """Only the useful ones: none for padding, nor for the states of the last layer that no head reads."""
        scale, lengths = self.scale, self.lengths
        read = MASKED_SHARE if self.masked else 1 / lengths.mean()
        layer = 12 * scale.width**2 + 2 * scale.width * (lengths**2).sum() / lengths.sum()
        last = 2 * scale.width**2 + read * (layer - 2 * scale.width**2)  # all tokens give keys and values
        head = read * scale.width * (scale.width + (scale.words if self.masked else CLASSES))
        return 6 * ((scale.layers - 1) * layer + last + head)


def word(number: int) -> str:
    return str(number).translate(str.maketrans("0123456789", "abcdefghij"))


def works(scale: Scale, scratch: Path) -> list[Work]:
    rng, model = np.random.default_rng(0), scratch / "model"
    words = [*SPECIAL, *map(word, range(len(SPECIAL), scale.words))]
    transformers.BertTokenizer(vocab={each: number for number, each in enumerate(words)}).save_pretrained(model)
    shape = {"hidden_size": scale.width, "intermediate_size": 4 * scale.width, "num_attention_heads": scale.width // 64}
    config = transformers.BertConfig(vocab_size=scale.words, num_hidden_layers=scale.layers, **shape)
    transformers.BertForPreTraining(config).save_pretrained(model)

    def sentences(size: int) -> Work:
        lengths = np.interp(rng.uniform(0, 100, size * scale.epoch), list(LENGTHS), list(LENGTHS.values())).round()
        rows = [rng.integers(len(SPECIAL), min(USED_WORDS, scale.words), int(length) - 2) for length in lengths]
        return Work(f"Banking77's lengths, batch {size}", scale, model, rows, masked=False)

    text = rng.integers(len(SPECIAL), scale.words, (scale.masked_rows * scale.epoch, scale.masked_length - 2))
    masked = Work(f"Masked LM, {scale.masked_rows} x {scale.masked_length}", scale, model, list(text), masked=True)
    return [*map(sentences, scale.batch_sizes), masked]


def ours(work: Work, scratch: Path, *, compile: bool) -> float:
    """Tokens a second, from the end of the first epoch's last step to the end of the run's."""
    scale, step, epoch_ends = work.scale, StepRunner.step, []

    def marked(stepper: StepRunner, rate: float) -> None:
        step(stepper, rate)
        if stepper.state.steps in (scale.epoch, 3 * scale.epoch):
            epoch_ends.append((Timestamp(stepper.device), stepper.state.tokens))

    options: dict[str, Any] = {"model": work.model, "out": scratch / "ours", "overwrite": True, "compile": compile}
    options |= {"device": scale.device, "precision": scale.precision, "batch_size": work.batch_size}
    options |= dict.fromkeys(("steps", "eval_every", "save_every"), 3 * scale.epoch)
    texts = [" ".join(map(word, row)) for row in work.rows]
    others = [" ".join(map(word, row[::-1])) for row in work.rows[:8]]  # to evaluate on, which is not timed
    with mock.patch.object(StepRunner, "step", marked):
        if work.masked:
            (corpus := scratch / "corpus.txt").write_text("\n\n".join(texts))
            (few := scratch / "few.txt").write_text("\n\n".join(others))
            given = {"sentences": "lines", "max_length": scale.masked_length, "store": scratch / "stores"}
            bertsmith.pretrain(corpus, eval=few, test=few, **given, **options)
        else:
            data, few = labelled(scratch / "data.csv", texts), labelled(scratch / "few.csv", others)
            bertsmith.finetune(data, eval=few, head_init="random", freeze=0, **options)
    (started, before), (ended, after) = epoch_ends
    return (after - before) / (ended - started)


def labelled(path: Path, texts: list[str]) -> Path:
    path.write_text("text,label\n" + "".join(f"{text},class{row % CLASSES}\n" for row, text in enumerate(texts)))
    return path


def theirs(work: Work, scratch: Path, **settings: Any) -> float:
    """Likewise, without the padding."""
    scale, epoch_ends = work.scale, []
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    rows = [{"input_ids": [tokenizer.cls_token_id, *row.tolist(), tokenizer.sep_token_id]} for row in work.rows]
    if work.masked:
        model = transformers.BertForMaskedLM.from_pretrained(work.model)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    else:
        model = transformers.BertForSequenceClassification.from_pretrained(work.model, num_labels=CLASSES)
        collator = transformers.DataCollatorWithPadding(tokenizer)
        rows = [row | {"label": number % CLASSES} for number, row in enumerate(rows)]
    arguments = transformers.TrainingArguments(
        str(scratch / "theirs"),
        per_device_train_batch_size=work.batch_size,
        num_train_epochs=3,
        bf16=scale.precision == "bf16",
        use_cpu=scale.device == "cpu",
        dataloader_persistent_workers="dataloader_num_workers" in settings,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    callback = transformers.TrainerCallback()
    callback.on_epoch_end = lambda *_, **__: epoch_ends.append(Timestamp(arguments.device))
    with redirect_stdout(sys.stderr):
        transformers.Trainer(model, arguments, collator, rows, callbacks=[callback]).train()
    return 2 * work.lengths.sum() / (epoch_ends[2] - epoch_ends[0])


CONTENDERS: dict[str, Callable[[Work, Path], float]] = {
    "bertsmith": partial(ours, compile=False),
    "bertsmith `--compile`": partial(ours, compile=True),
    "`Trainer`": theirs,
    "`Trainer`, tuned": partial(theirs, **TUNED),
}


def peak(scale: Scale) -> float:
    """Operations a second in a large `torch.mm`."""
    dtype = torch.bfloat16 if scale.precision == "bf16" else torch.float32
    matrix, repeats = torch.randn(scale.square, scale.square, dtype=dtype, device=scale.device), 50
    for _ in range(2):  # the first warms up
        started = Timestamp(matrix.device)
        for _ in range(repeats):
            torch.mm(matrix, matrix)
        seconds = Timestamp(matrix.device) - started
    return repeats * 2 * scale.square**3 / seconds


def run(scale: Scale, scratch: Path) -> str:
    most, lines = peak(scale), []
    for work in works(scale, scratch):
        rounds = [[contend(work, scratch) for contend in CONTENDERS.values()] for _ in range(scale.rounds)]
        rates = dict(zip(CONTENDERS, np.array(rounds).T, strict=True))
        for name, own in rates.items():
            rate, ratios = np.median(own), own / rates["`Trainer`"]
            share = f"{rate * work.operations_per_token / most:.1%}"
            lines.append([work.name, name, f"{rate:,.0f}", share, spread(ratios)])
    headings = ["Work", "Contender", "Tokens/s", "Share of peak", "Ratio to `Trainer`"]
    device = torch.cuda.get_device_name() if scale.device == "cuda" else "A CPU, and a tiny model"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{table(headings, lines)}\n\n{device}: a large `torch.mm` does {most / 1e12:.3g} TFLOP/s; {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    scale = TINY if parser.parse_args().tiny else Scale()
    if scale.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU here. docs/finetune.md says how to install a build for CUDA.")
    if torch.cuda.device_count() > 1:
        sys.exit("Trainer would use every GPU. Choose one with CUDA_VISIBLE_DEVICES.")
    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as scratch:
        print(run(scale, Path(scratch)))


if __name__ == "__main__":
    main()
