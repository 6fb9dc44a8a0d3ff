"""The peers, used as their own manuals say. Nothing here imports bertsmith."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.common import BATCH_SIZE, MINILM, read

ROUNDS = 3

Batch = list[str]


def trainer(
    file: str, texts: Sequence[str], label: str, out: Path, *, grouped: bool, name: str = MINILM, **settings: Any
) -> Any:
    """A Trainer that pads each batch to its longest row."""
    rows = read(file)
    classes = {each: index for index, each in enumerate(sorted({row[label] for row in rows}))}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    examples = [
        {**tokenizer(*(row[text] for text in texts), truncation=True), "label": classes[row[label]]} for row in rows
    ]
    arguments = transformers.TrainingArguments(
        str(out),
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="group_by_length" if grouped else "random",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(classes)))
    return transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)


def stock(model: Any, tokenizer: Any) -> Callable[[Batch], np.ndarray]:
    @torch.inference_mode()
    def logits(texts: Batch) -> np.ndarray:
        return model.eval()(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits.numpy()

    return logits


def stock_from_hub(name: str) -> Callable[[Batch], np.ndarray]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return stock(model, transformers.AutoTokenizer.from_pretrained(name))


def plain_onnxruntime(folder: Path) -> Callable[[Batch], np.ndarray]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def logits(texts: Batch) -> np.ndarray:
        rows = tokenizer.encode_batch(texts)
        inputs = {each.name: [getattr(row, fields[each.name]) for row in rows] for each in session.get_inputs()}
        return session.run(None, {name: np.array(values) for name, values in inputs.items()})[0]

    return logits


def sorted_batches(texts: Sequence[str], tokenizer_name: str) -> list[np.ndarray]:
    """Rows of like length together: the setting in which stock transformers wastes least."""
    lengths = np.array(
        [len(ids) for ids in transformers.AutoTokenizer.from_pretrained(tokenizer_name)(texts).input_ids]
    )
    return np.split(np.argsort(-lengths, kind="stable"), range(BATCH_SIZE, len(texts), BATCH_SIZE))


def answers(logits: Callable[[Batch], np.ndarray], texts: Sequence[str], batches: Sequence[np.ndarray]) -> np.ndarray:
    """The logits in the order of `texts`."""
    found = np.concatenate([logits([texts[row] for row in rows]) for rows in batches])
    return found[np.argsort(np.concatenate(batches))]


def race(
    runners: Sequence[Callable[[Batch], np.ndarray]], texts: Sequence[str], batches: Sequence[np.ndarray]
) -> np.ndarray:
    """[runners, rounds]: the seconds for all batches. They take turns of a few batches."""
    seconds = np.zeros((len(runners), ROUNDS))
    for number, start in product(range(ROUNDS), range(0, len(batches), 4)):
        turn = [[texts[row] for row in rows] for rows in batches[start : start + 4]]
        for index, runner in enumerate(runners):
            time.sleep(0.2)  # the last runner's threads spin for a moment
            started = time.perf_counter()
            for batch in turn:
                runner(batch)
            seconds[index, number] += time.perf_counter() - started
    return seconds
