"""How far a compression has come. It is saved between rounds, with all that a clock has decided."""

from dataclasses import asdict, dataclass, field

from pydantic import TypeAdapter

from bertsmith.compression.prune.latency import LatencyTable
from bertsmith.compression.recipe.schema import Round
from bertsmith.distributed.world import State
from bertsmith.results import Candidate


@dataclass
class Progress:
    candidates: list[Candidate] = field(default_factory=list)  # one for each round that is over
    kept: dict[int, Round] = field(default_factory=dict)  # those that lead to the present model, by number from 1
    pending: Round | None = None
    # By round, the hidden dimensions that it keeps. No checkpoint holds the embeddings that the data never uses.
    dimensions: dict[int, list[int]] = field(default_factory=dict)
    last: bool = False  # whether no round will follow the latest
    throughputs: list[float] = field(default_factory=list)  # of the original, and of the present model
    table: LatencyTable | None = None
    steps: int = 0  # in all rounds; likewise:
    train_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def number(self) -> int:
        """Of the next round to end."""
        return len(self.candidates) + 1

    def kept_steps(self, before: int) -> int:
        return sum(each.steps or 0 for number, each in self.kept.items() if number < before)

    def state_dict(self) -> State:
        return asdict(self)

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(TypeAdapter(Progress).validate_python(state)))
