"""From a step's objectives to its labelled rows, and from those to the tensors of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.tokens import Tokens
from bertsmith.kernels.attention import send
from bertsmith.model.packed import Packed
from bertsmith.pretraining.corpus.passages import Layout, Passages
from bertsmith.pretraining.objectives.edits import Masking, Text, corrupt, permute_trigrams
from bertsmith.pretraining.objectives.examples import Examples, wrapped
from bertsmith.pretraining.objectives.mix import Tasks, layout_of
from bertsmith.pretraining.objectives.registry import OBJECTIVES
from bertsmith.pretraining.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    wanted: Tensor  # the tokens whose top states some head reads
    reads: dict[str, Tensor]  # by objective, [labels, states]: places in `wanted`
    labels: dict[str, Tensor]


@dataclass(frozen=True)
class Rows:
    tokens: Tokens
    labels: Mapping[str, np.ndarray]  # by objective, [tokens]: NaN where there is none
    together: int = 1  # rows come in groups of so many

    @property
    def group_lengths(self) -> np.ndarray:
        return self.tokens.lengths.reshape(-1, self.together).sum(1)

    def count(self, objective: str) -> int:
        return int(np.count_nonzero(~np.isnan(self.labels[objective])))

    def batch(self, groups: np.ndarray, device: torch.device) -> Batch:
        rows = (groups[:, None] * self.together + np.arange(self.together)).ravel()
        tokens, reads, labels = self.tokens.places_of(rows), {}, {}
        for name, of_all in self.labels.items():
            places = np.flatnonzero(~np.isnan(own := of_all[tokens]))
            reads[name], labels[name] = OBJECTIVES[name].reads(places, own[places]), own[places].astype(np.float32)
        wanted = np.unique(np.concatenate([each.ravel() for each in reads.values()]))
        return Batch(
            Packed.of(self.tokens.take(rows), device),
            send(wanted, device),
            {name: send(np.searchsorted(wanted, each), device) for name, each in reads.items()},
            {name: send(each, device) for name, each in labels.items()},
        )


def rows_together(tasks: Tasks) -> int:
    return max(OBJECTIVES[name].rows_together for name in tasks)


@dataclass(frozen=True)
class Sampler:
    passages: Passages
    pieces: Vocabulary
    masking: Masking
    idf: np.ndarray

    def examples(self, tasks: Tasks, windows: np.ndarray, count: int, rng: np.random.Generator) -> Examples:
        """These windows, if the tasks take plain rows. Otherwise `count` drawn rows, rounded up to whole groups."""
        layout, store = layout_of(tasks), self.passages.part.store
        if layout == Layout():
            spans, classes = self.passages.single(windows), None
        else:
            spans, classes = self.passages.drawn(layout, count + -count % rows_together(tasks), rng)
        text, needs = Text.of(store, spans), {OBJECTIVES[name].needs for name in tasks}
        if "corruption" in needs:
            corrupt(text, self.pieces, rng)
        if "trigrams" in needs:
            permute_trigrams(text, rng)
        if "masks" in needs:
            self.masking.apply(text, self.pieces, rng)
        return Examples(*wrapped(text, self.pieces), text, self.pieces, store, self.idf, classes)


def labelled(examples: Examples, objectives: Sequence[str]) -> Rows:
    labels = {name: OBJECTIVES[name].labels(examples) for name in objectives}
    return Rows(examples.tokens, labels, rows_together(objectives))
