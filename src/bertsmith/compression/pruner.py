"""Smaller versions of one network, which share one scoring of its units."""

import logging
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from bertsmith.compression.calibration import Calibration
from bertsmith.compression.importance import unit_scores
from bertsmith.compression.pruning import refit, sliced
from bertsmith.compression.recipe import Round
from bertsmith.compression.selection import Sizes
from bertsmith.model.classifier import Classifier
from bertsmith.options import TaskName

log = logging.getLogger(__name__)


class Pruner:
    def __init__(self, network: Classifier, task: TaskName, calibration: Calibration, seed: int) -> None:
        self.network, self.calibration, self._task, self._seed = network, calibration, task, seed
        self._latest = self._sizes(Round()), network

    @cached_property
    def scores(self) -> list[Tensor]:
        log.info(f"Scoring heads and neurons on {sum(len(batch.ids) for batch in self.calibration):,} tokens")
        return unit_scores(self.network, self._task, self.calibration, self._seed)

    def shaped(self, round: Round) -> Classifier:
        """Has the shapes and so the speed of `fitted`, and is much quicker to make."""
        return sliced(self.network, list(map(torch.arange, self._sizes(round))))

    def fitted(self, round: Round) -> Classifier:
        """With each sublayer's best units."""
        sizes = self._sizes(round)
        if sizes == self._sizes(Round()):
            return self.network
        if sizes != self._latest[0]:
            ranked = (score.argsort(descending=True, stable=True) for score in self.scores)
            smaller = sliced(self.network, [units[:n].sort().values for units, n in zip(ranked, sizes, strict=True)])
            refit(smaller, self.network, self.calibration)
            self._latest = sizes, smaller
        return self._latest[1]

    def _sizes(self, round: Round) -> Sizes:
        spec = self.network.spec
        return tuple(chain.from_iterable(zip(round.heads or spec.heads, round.widths or spec.widths, strict=True)))
