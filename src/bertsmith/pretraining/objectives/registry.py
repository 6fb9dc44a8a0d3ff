"""The objectives: what each does to a step's rows, its labels, and its head."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from bertsmith.model.spec import Spec
from bertsmith.pretraining.corpus.passages import PAIRS
from bertsmith.pretraining.corpus.store import CAPITAL
from bertsmith.pretraining.objectives import heads
from bertsmith.pretraining.objectives.edits import ORDERS
from bertsmith.pretraining.objectives.examples import PretrainingExamples

Need = Literal["masks", "corruption", "trigrams", "pair", "partners"]
# Maps the labels' positions and values to the positions [labels, states] that a head reads.
Reader = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _at(*distances: int) -> Reader:
    return lambda positions, _: positions[:, None] + distances


@dataclass(frozen=True)
class Objective:
    labels: Callable[[PretrainingExamples], np.ndarray]
    head: Callable[[Spec], heads.Head]
    needs: Need | None = None
    reads: Reader = _at(0)  # noqa: RUF009
    exclusive: bool = False  # its label says what kind of example a row is, so a step has at most one such
    rows_together: int = 1  # a group that is never split between processes or micro-batches
    spelling: bool = False  # its labels come from the letters of the text


def _masked_ids(examples: PretrainingExamples) -> np.ndarray:
    return examples.on_text(examples.text.masked_ids)


def _frequency(examples: PretrainingExamples, idf: bool) -> np.ndarray:
    return examples.on_sources(examples.frequencies(idf=idf))


def _characters(examples: PretrainingExamples) -> np.ndarray:
    return examples.on_sources(examples.vocabulary.characters[examples.store.ids[examples.sources]])


def _capitals(examples: PretrainingExamples) -> np.ndarray:
    return examples.on_sources(examples.store.flags[examples.sources] & CAPITAL > 0)


def _corrupted_rows(examples: PretrainingExamples) -> np.ndarray:
    return examples.on_rows(np.bincount(examples.text.rows, examples.text.corrupted) > 0)


def _pair_in_group(examples: PretrainingExamples) -> np.ndarray:
    return examples.on_rows(np.arange(len(examples.tokens)) // 2 % heads.GROUP_PAIRS)


def _partner_distance(examples: PretrainingExamples) -> np.ndarray:
    """Label each token with the distance to its partner row, which holds in any micro-batch."""
    return examples.on_text(examples.tokens.starts[examples.text.rows ^ 1] - examples.positions)


def _with_partner(positions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return np.stack([positions, positions + distances.astype(np.int64)], 1)


def _pair_objective(classes: int) -> Objective:
    return Objective(
        lambda each: each.on_rows(each.classes), partial(heads.SequenceHead, classes=classes), "pair", exclusive=True
    )


_regression, _binary = partial(heads.TokenHead, outputs=1), partial(heads.TokenHead, outputs=2)
_order = partial(heads.TokenHead, outputs=len(ORDERS), states=3)

OBJECTIVES: dict[str, Objective] = {
    "mlm": Objective(_masked_ids, heads.MaskedLMHead, "masks"),
    "sbo": Objective(_masked_ids, heads.SpanBoundaryHead, "masks", _at(-1, 1)),
    "tf": Objective(partial(_frequency, idf=False), _regression),
    "tf_idf": Objective(partial(_frequency, idf=True), _regression),
    "wlen": Objective(_characters, _regression, spelling=True),
    "cap": Objective(_capitals, _binary, spelling=True),
    "tc": Objective(lambda each: each.on_text(each.text.corrupted), _binary, "corruption"),
    "tgs": Objective(lambda each: each.on_text(each.text.orders), _order, "trigrams", _at(-2, -1, 0)),
    **{name: _pair_objective(len(classes)) for name, classes in PAIRS.items()},
    "sc": Objective(_corrupted_rows, partial(heads.SequenceHead, classes=2), "corruption", exclusive=True),
    "rg": Objective(_pair_in_group, heads.QuickThoughtsHead, "partners", rows_together=2 * heads.GROUP_PAIRS),
    "fs": Objective(_partner_distance, heads.FastSentHead, "partners", _with_partner, rows_together=2),
}
