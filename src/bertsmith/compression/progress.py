"""How far a search has come, and what it ends with."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
from pydantic import TypeAdapter

from bertsmith.compression.prune.latency import LatencyTable
from bertsmith.compression.recipe.schema import Recipe, Round
from bertsmith.compression.student.held_out import HeldOutTexts
from bertsmith.distributed.world import State
from bertsmith.model.io.folder import Model
from bertsmith.model.student import Student
from bertsmith.results import Candidate, CascadePoint


@dataclass(frozen=True)
class SearchResult:
    """What a search has chosen to ship, and what it did on the way."""

    encoder: Model | None  # None if nothing was good enough, and the original stays as it is
    recipe: Recipe  # what was done, without refused candidates and without anything left to a clock
    candidates: tuple[Candidate, ...] = ()
    steps: int = 0
    train_seconds: float = 0.0
    within_drop: bool = True
    throughputs: Sequence[float] = ()  # of the original and of this model, if they were measured
    uncleaned_logits: np.ndarray | None = None  # on the evaluation rows, if a recipe's rules acted
    student: Student | None = None
    threshold: float | None = None  # the doubt above which the student defers to the encoder
    curve: tuple[CascadePoint, ...] = ()
    all_deferred_speedup: float | None = None
    held_out: HeldOutTexts | None = None  # if they, and not the validation rows, judged and timed the candidates
    query_student: Student | None = None  # answers an embedder's queries, beside the encoder
    query_share: tuple[float, float | None] | None = None  # of the score, what such a student kept, and had to


@dataclass
class Progress:
    """The state of the rounds of pruning. It is saved between them, with all that a clock has decided."""

    candidates: list[Candidate] = field(default_factory=list)  # one for each round that is over
    kept: dict[int, Round] = field(default_factory=dict)  # those that lead to the present model, by number from 1
    refused: list[Round] = field(default_factory=list)  # without their steps
    pending: Round | None = None
    # By round, the hidden dimensions that it keeps. No checkpoint holds the embeddings that the data never uses.
    dimensions: dict[int, list[int]] = field(default_factory=dict)
    last: bool = False  # whether no round will follow the latest
    throughputs: list[float] = field(default_factory=list)  # of the original, and of the present model
    table: LatencyTable | None = None
    steps: int = 0  # this and the seconds are totals over all rounds
    train_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def number(self) -> int:
        """The number of the next round to end, from 1."""
        return len(self.candidates) + 1

    def kept_steps(self, before: int) -> int:
        return sum(each.steps or 0 for number, each in self.kept.items() if number < before)

    def state_dict(self) -> State:
        return asdict(self)

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(TypeAdapter(Progress).validate_python(state)))
