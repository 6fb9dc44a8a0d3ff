"""The texts of --out-of-scope, which belong to no class. Some are trained on, and others count for the threshold."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.examples import Examples, Text, stream_texts
from bertsmith.data.formats.table import format_count
from bertsmith.data.repeats import text_hashes
from bertsmith.data.schema.opening import Schema
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.options import CompressOptions, FinetuneOptions
from bertsmith.registry import TaskName
from bertsmith.tasks.base import NO_CLASS, Dataset, Task, task_class

log = logging.getLogger(__name__)

HELD_OUT_ONE_IN = 3


def read_out_of_scope(
    options: FinetuneOptions | CompressOptions, task: TaskName, data: Examples, others: Iterable[Examples]
) -> list[Text]:
    """Refuse a task that cannot abstain, and return the distinct --out-of-scope texts that no other file has."""
    flag = "--out-of-scope" if options.out_of_scope else "--min-precision" if options.min_precision else None
    if flag and not task_class(task).can_abstain:
        raise InputError(f"{flag} is for a model that gives each row one class, and the task is {task}. Leave it out.")
    if not options.out_of_scope:
        return []
    schema = Schema(data.columns, task, layout=options.layout)
    texts = list(filter(any, stream_texts(options.out_of_scope, replace(options, text=(), label=None), schema)))
    hashes, first = np.unique(text_hashes(texts), return_index=True)
    known = np.isin(hashes, text_hashes(list(chain(data.texts, *(each.texts for each in others)))))
    if known.all():
        raise InputError(f"--out-of-scope {options.out_of_scope} holds no text that the other files lack. Check it.")
    if known.any():
        log.warning(f"{known.sum():,} of the --out-of-scope texts are also in the labelled files, and are left out.")
    return [texts[row] for row in first[~known]]  # in the order of their hashes, so any first few are a fair sample


@dataclass(frozen=True)
class OutOfScope:
    texts: list[Text]  # of `training`
    training: Tokens
    held_out: Tokens

    @staticmethod
    def split(
        texts: Sequence[Text], task: Task, tokenizer: Tokenizer, training_rows: int, validation_rows: int
    ) -> "OutOfScope":
        """Split and tokenize the texts. Neither side gets more of them than it has labelled rows.

        A text's hash decides its side, so that no later run counts a text that an earlier one trained on.
        """
        held = text_hashes(texts) % HELD_OUT_ONE_IN == 0
        training, held_out = np.flatnonzero(~held)[:training_rows], np.flatnonzero(held)[:validation_rows]
        log.info(f"Out of scope: {format_count(len(training), 'text')} to train on, {len(held_out):,} held out")
        tokens = task.unlabelled(tokenizer, [texts[row] for row in (*training, *held_out)]).tokens
        rows = np.split(np.arange(len(tokens)), [len(training)])
        return OutOfScope([texts[row] for row in training], *map(tokens.take, rows))

    def added_to(self, training: Dataset) -> Dataset:
        """Append the training texts to labelled rows, with the target that stands for an even distribution."""
        numbers = np.arange(len(self.training))
        return replace(
            training,
            tokens=training.tokens.followed_by(self.training),
            example_ids=np.append(training.example_ids, training.example_ids.max() + 1 + numbers),
            targets=np.append(training.truth, np.full(len(numbers), NO_CLASS)),
        )
