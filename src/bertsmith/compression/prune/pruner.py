"""Makes pruned versions of one network."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.importance import Sizes, score_units
from bertsmith.compression.prune.narrowing import highest_variance_dimensions, narrow_network, refit_narrowed
from bertsmith.compression.prune.pruning import refit, slice_units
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
        return score_units(self.network, self.calibration, self._seed)

    def dimensions(self, round: Round) -> list[int]:
        """Choose the hidden dimensions that the round keeps."""
        full_width = self.network.spec.hidden_size
        width = round.hidden_size or full_width
        return (
            list(range(full_width))
            if width == full_width
            else highest_variance_dimensions(self.network, self.calibration, width)
        )

    def slice_to_shape(self, round: Round, dimensions: Sequence[int] | None = None) -> Classifier:
        """Slice a copy to the round's shapes, without scoring or refitting: for timing, or to load weights into.

        Given the same `dimensions`, it has the same word embeddings as the result of `prune_and_refit`.
        """
        smaller = slice_units(self.network, list(map(torch.arange, self._sizes(round))))
        return narrow_network(smaller, dimensions or range(round.hidden_size or smaller.spec.hidden_size))

    def prune_and_refit(self, round: Round, dimensions: Sequence[int]) -> Classifier:
        """Keep each sublayer's best units, and refit. Return the network itself if the round prunes nothing."""
        round, network = replace(round, steps=None), self.network
        if self._latest and self._latest[0] == round:
            return self._latest[1]
        if (sizes := self._sizes(round)) != self._sizes(Round()):
            ranked = (score.argsort(descending=True, stable=True) for score in self.scores)
            network = slice_units(network, [units[:n].sort().values for units, n in zip(ranked, sizes, strict=True)])
            refit(network, self.network, self.calibration)
        if len(dimensions) < network.spec.hidden_size:
            network, wide = narrow_network(network, dimensions), network
            refit_narrowed(network, wide, dimensions, self.calibration)
        self._latest = round, network
        return network

    def _sizes(self, round: Round) -> Sizes:
        spec = self.network.spec
        return tuple(
            chain.from_iterable(zip(round.heads or spec.heads, round.widths or spec.intermediate_sizes, strict=True))
        )
