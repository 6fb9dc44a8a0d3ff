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
from bertsmith.pretraining.objectives.examples import Examples

Need = Literal["masks", "corruption", "trigrams", "pair", "partners"]
# From the places of its labels, and the labels, to the places [labels, states] that a head reads.
Reader = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _at(*distances: int) -> Reader:
    return lambda places, _: places[:, None] + distances


@dataclass(frozen=True)
class Objective:
    labels: Callable[[Examples], np.ndarray]
    head: Callable[[Spec], heads.Head]
    needs: Need | None = None
    reads: Reader = _at(0)  # noqa: RUF009
    shapes: bool = False  # its label says what kind of example a row is, so a step has at most one such
    rows_together: int = 1  # never parted by processes or micro-batches
    spelling: bool = False  # its labels come from the letters of the text


def _hidden(examples: Examples) -> np.ndarray:
    return examples.on_text(examples.text.hidden_ids)


def _frequency(examples: Examples, idf: bool) -> np.ndarray:
    return examples.on_sources(examples.frequencies(idf=idf))


def _characters(examples: Examples) -> np.ndarray:
    return examples.on_sources(examples.pieces.characters[examples.store.ids[examples.inputs]])


def _capitals(examples: Examples) -> np.ndarray:
    return examples.on_sources(examples.store.flags[examples.inputs] & CAPITAL > 0)


def _corrupted_rows(examples: Examples) -> np.ndarray:
    return examples.on_rows(np.bincount(examples.text.rows, examples.text.corrupted) > 0)


def _pair_in_group(examples: Examples) -> np.ndarray:
    return examples.on_rows(np.arange(len(examples.tokens)) // 2 % heads.GROUP_PAIRS)


def _way_to_partner(examples: Examples) -> np.ndarray:
    """A distance, which stays right in whichever micro-batch the two rows are."""
    return examples.on_text(examples.tokens.starts[examples.text.rows ^ 1] - examples.places)


def _with_partner(places: np.ndarray, distances: np.ndarray) -> np.ndarray:
    return np.stack([places, places + distances.astype(np.int64)], 1)


def _of_pairs(classes: int) -> Objective:
    return Objective(
        lambda each: each.on_rows(each.classes), partial(heads.OfRows, classes=classes), "pair", shapes=True
    )


_regression, _yes_or_no = partial(heads.OfTokens, outputs=1), partial(heads.OfTokens, outputs=2)
_order = partial(heads.OfTokens, outputs=len(ORDERS), states=3)

OBJECTIVES: dict[str, Objective] = {
    "mlm": Objective(_hidden, heads.Masked, "masks"),
    "sbo": Objective(_hidden, heads.Boundary, "masks", _at(-1, 1)),
    "tf": Objective(partial(_frequency, idf=False), _regression),
    "tf_idf": Objective(partial(_frequency, idf=True), _regression),
    "wlen": Objective(_characters, _regression, spelling=True),
    "cap": Objective(_capitals, _yes_or_no, spelling=True),
    "tc": Objective(lambda each: each.on_text(each.text.corrupted), _yes_or_no, "corruption"),
    "tgs": Objective(lambda each: each.on_text(each.text.orders), _order, "trigrams", _at(-2, -1, 0)),
    **{name: _of_pairs(len(classes)) for name, classes in PAIRS.items()},
    "sc": Objective(_corrupted_rows, partial(heads.OfRows, classes=2), "corruption", shapes=True),
    "rg": Objective(_pair_in_group, heads.QuickThoughts, "partners", rows_together=2 * heads.GROUP_PAIRS),
    "fs": Objective(_way_to_partner, heads.FastSent, "partners", _with_partner, rows_together=2),
}
