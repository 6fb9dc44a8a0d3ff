"""Makes pruned versions of one network."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.importance import Sizes, unit_scores
from bertsmith.compression.prune.narrowing import liveliest, narrowed, refit_narrowed
from bertsmith.compression.prune.pruning import refit, sliced
from bertsmith.compression.recipe.schema import Round
from bertsmith.model.classifier import Classifier

log = logging.getLogger(__name__)


class Pruner:
    """Prunes one network to the sizes of any round, and scores its units only once."""

    def __init__(self, network: Classifier, calibration: Calibration, seed: int) -> None:
        self.network, self.calibration, self._seed = network, calibration, seed
        self._latest: tuple[Round, Classifier] | None = None

    @cached_property
    def scores(self) -> list[Tensor]:
        log.info(f"Scoring heads and neurons on {sum(len(batch.ids) for batch in self.calibration):,} tokens")
        return unit_scores(self.network, self.calibration, self._seed)

    def dimensions(self, round: Round) -> list[int]:
        """Choose the hidden dimensions that the round keeps."""
        full_width = self.network.spec.hidden_size
        width = round.hidden_size or full_width
        return list(range(full_width)) if width == full_width else liveliest(self.network, self.calibration, width)

    def shaped(self, round: Round, dimensions: Sequence[int] | None = None) -> Classifier:
        """Slice a copy to the round's shapes, without scoring or refitting: for timing, or to load weights into.

        Given the same `dimensions`, it has the same word embeddings as the result of `fitted`.
        """
        smaller = sliced(self.network, list(map(torch.arange, self._sizes(round))))
        return narrowed(smaller, dimensions or range(round.hidden_size or smaller.spec.hidden_size))

    def fitted(self, round: Round, dimensions: Sequence[int]) -> Classifier:
        """Keep each sublayer's best units, and refit. Return the network itself if the round prunes nothing."""
        round, network = replace(round, steps=None), self.network
        if self._latest and self._latest[0] == round:
            return self._latest[1]
        if (sizes := self._sizes(round)) != self._sizes(Round()):
            ranked = (score.argsort(descending=True, stable=True) for score in self.scores)
            network = sliced(network, [units[:n].sort().values for units, n in zip(ranked, sizes, strict=True)])
            refit(network, self.network, self.calibration)
        if len(dimensions) < network.spec.hidden_size:
            network, wide = narrowed(network, dimensions), network
            refit_narrowed(network, wide, dimensions, self.calibration)
        self._latest = round, network
        return network

    def _sizes(self, round: Round) -> Sizes:
        spec = self.network.spec
        return tuple(chain.from_iterable(zip(round.heads or spec.heads, round.widths or spec.widths, strict=True)))
