"""Samples and labels a step's rows, and turns them into the tensors of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.tokens import Tokens
from bertsmith.kernels.runtime import send
from bertsmith.model.packed import Packed
from bertsmith.pretraining.corpus.passages import ExampleFormat, Passages
from bertsmith.pretraining.objectives.edits import EditedText, Masking, corrupt, permute_trigrams
from bertsmith.pretraining.objectives.examples import PretrainingExamples, add_special_tokens
from bertsmith.pretraining.objectives.mix import Tasks, format_of
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.pretraining.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Batch:
    """The tensors of one forward pass."""

    inputs: Packed
    positions: Tensor  # the tokens whose last hidden states some head reads
    reads: dict[str, Tensor]  # by objective, [labels, states]: indices into `positions`
    labels: dict[str, Tensor]


@dataclass(frozen=True)
class LabelledRows:
    """A step's rows, with each objective's labels."""

    tokens: Tokens
    labels: Mapping[str, np.ndarray]  # by objective, [tokens]: NaN where there is none
    group_size: int = 1  # a group of rows is never split between micro-batches

    @property
    def group_lengths(self) -> np.ndarray:
        return self.tokens.lengths.reshape(-1, self.group_size).sum(1)

    def count(self, objective: str) -> int:
        return int(np.count_nonzero(~np.isnan(self.labels[objective])))

    def batch(self, groups: np.ndarray, device: torch.device) -> Batch:
        """Build the tensors for these groups of rows."""
        rows = (groups[:, None] * self.group_size + np.arange(self.group_size)).ravel()
        tokens, reads, labels = self.tokens.token_indices(rows), {}, {}
        for name, all_labels in self.labels.items():
            labelled_at = np.flatnonzero(~np.isnan(values := all_labels[tokens]))
            reads[name], labels[name] = (
                OBJECTIVES[name].reads(labelled_at, values[labelled_at]),
                values[labelled_at].astype(np.float32),
            )
        positions = np.unique(np.concatenate([each.ravel() for each in reads.values()]))
        return Batch(
            Packed.of(self.tokens.take(rows), device),
            send(positions, device),
            {name: send(np.searchsorted(positions, each), device) for name, each in reads.items()},
            {name: send(each, device) for name, each in labels.items()},
        )


def rows_together(tasks: Tasks) -> int:
    return max(OBJECTIVES[name].rows_together for name in tasks)


@dataclass(frozen=True)
class ExampleSampler:
    """Draws examples from one split of a corpus."""

    passages: Passages
    vocabulary: Vocabulary
    masking: Masking
    idf: np.ndarray

    def examples(self, tasks: Tasks, windows: np.ndarray, count: int, rng: np.random.Generator) -> PretrainingExamples:
        """Build examples from `windows`, or from `count` random rows (in whole groups) if the tasks need pairs."""
        form, store = format_of(tasks), self.passages.part.store
        if form == ExampleFormat():
            spans, classes = self.passages.take_windows(windows), None
        else:
            spans, classes = self.passages.sample(form, count + -count % rows_together(tasks), rng)
        text, needs = EditedText.of(store, spans), {OBJECTIVES[name].needs for name in tasks}
        if "corruption" in needs:
            corrupt(text, self.vocabulary, rng)
        if "trigrams" in needs:
            permute_trigrams(text, rng)
        if "masks" in needs:
            self.masking.apply(text, self.vocabulary, rng)
        return PretrainingExamples(
            *add_special_tokens(text, self.vocabulary), text, self.vocabulary, store, self.idf, classes
        )


def label_examples(examples: PretrainingExamples, objectives: Sequence[str]) -> LabelledRows:
    labels = {name: OBJECTIVES[name].labels(examples) for name in objectives}
    return LabelledRows(examples.tokens, labels, rows_together(objectives))
