"""transformers on every task: the start folder, its Trainer and its score. Nothing here imports bertsmith."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import logit
from scipy.stats import pearsonr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score

from benchmarks.task_sets import Row, TaskSet

NO_TARGET = -100
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "regression": "regression",
    "multilabel": "multi_label_classification",
}


def save_start(task_set: TaskSet, rows: list[Row], seed: int, folder: Path) -> None:
    task, targets = task_set.task, [target for _, target in rows]
    if task == "regression":
        labels = ["score"]
    else:
        labels = sorted(set(targets) if task == "classification" else set().union(*targets))
    transformers.set_seed(seed)
    model = _model_class(task).from_pretrained(
        task_set.model,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        problem_type=PROBLEM_TYPES.get(task),
        classifier_dropout=0.0,  # bertsmith has none before the head
    )
    # From a bias of zero, a short run would spend its steps on learning the mean.
    if task == "regression":
        model.classifier.bias.data.fill_(np.mean(targets))
    elif task == "multilabel":
        shares = [np.mean([label in target for target in targets]) for label in labels]
        model.classifier.bias.data.copy_(torch.tensor(logit(shares)))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(task_set.model).save_pretrained(folder)


class Peer:
    """A Trainer that takes `rows` in their order, and pads each batch to its longest row."""

    def __init__(self, task_set: TaskSet, start: Path, rows: list[Row], out: Path, **settings: Any) -> None:
        self._task, self._max_length = task_set.task, task_set.max_length
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(start)
        model = _model_class(self._task).from_pretrained(start)
        self._ids = model.config.label2id
        arguments = transformers.TrainingArguments(
            str(out),
            per_device_train_batch_size=task_set.batch_size,
            per_device_eval_batch_size=32,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        tags = self._task == "tagging"
        collator = transformers.DataCollatorForTokenClassification if tags else transformers.DataCollatorWithPadding
        examples = [self._example(*row) for row in rows]
        self.tokens = sum(len(example["input_ids"]) for example in examples)
        self.trainer = transformers.Trainer(model, arguments, collator(self._tokenizer), examples)

    def score(self, rows: list[Row]) -> float:
        rows = sorted(rows, key=lambda row: sum(map(len, row[0])))  # less padding
        logits, targets, _ = self.trainer.predict([self._example(*row) for row in rows])
        match self._task:
            case "classification":
                return float(accuracy_score(targets, logits.argmax(1)))
            case "regression":
                return float(pearsonr(targets, logits.ravel()).statistic)
            case "multilabel":
                return float(f1_score(targets, logits > 0, average="micro"))
        found = [self._tags(words, best) for (words, _), best in zip(rows, logits.argmax(2), strict=True)]
        return float(entity_f1([tags for _, tags in rows], found))

    def _example(self, texts: list[str], target: Any) -> dict[str, Any]:
        if self._task == "tagging":
            encoding, first_pieces = self._pieces(texts)
            labels = {piece: self._ids[target[word]] for word, piece in first_pieces.items()}
            return {**encoding, "labels": [labels.get(piece, NO_TARGET) for piece in range(len(encoding.input_ids))]}
        if self._task == "classification":
            target = self._ids[target]
        elif self._task == "multilabel":
            target = [float(label in target) for label in sorted(self._ids, key=self._ids.get)]
        return {**self._tokenizer(*texts, truncation=True, max_length=self._max_length), "labels": target}

    def _tags(self, words: list[str], best: np.ndarray) -> list[str]:
        names, (_, first_pieces) = self.trainer.model.config.id2label, self._pieces(words)
        return [names[best[first_pieces[word]]] if word in first_pieces else "O" for word in range(len(words))]

    def _pieces(self, words: list[str]) -> tuple[Any, dict[int, int]]:
        """The encoding, and the place of the first piece of each word that has one."""
        encoding = self._tokenizer(words, is_split_into_words=True)
        assert len(encoding.input_ids) <= self._max_length, "bertsmith would make windows of this sentence"
        places = reversed(list(enumerate(encoding.word_ids())))
        return encoding, {word: piece for piece, word in places if word is not None}


def _model_class(task: str) -> Any:
    if task == "tagging":
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification
