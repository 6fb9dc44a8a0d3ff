"""How large each student of a search is, how much the teacher labels for it, and how long it trains."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from pydantic import TypeAdapter

from bertsmith.compression.recipe.schema import StudentRecipe
from bertsmith.compression.student.data import EDITED_ROWS, real_rows_per_step
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import State
from bertsmith.options import CompressOptions

Pruning = Literal["none", "once", "search"]

MOST_TAUGHT_TOKENS = 1_000_000  # of the real rows; the others teach by their labels alone
MOST_TEACHER_LOGITS = 50_000_000
TAGGER_LAYERS = 2  # more than a classifier's, since a tagger has no pooling to bring it the rest of the sentence
EDITED_ROW_TOKENS = 20
USUAL_STEP_SECONDS = 0.03  # until a student has been timed
MOST_TIME_FACTOR = 4  # how much more than usual --minutes can buy


@dataclass(frozen=True)
class Size:
    layers: int
    edited: float  # tokens for each real one, within:
    edited_range: tuple[int, int]
    epochs: float  # within:
    steps_range: tuple[int, int]
    dropout: float = 0.1
    token_dropout: float = 0.0


# The first is quick, and its dropout suits tasks that words decide in any order. The second attends to their order.
SIZES = (
    Size(1, 1, (60_000, 200_000), 9, (600, 2500), dropout=0.3, token_dropout=0.1),
    Size(2, 4, (300_000, 800_000), 4, (1500, 6000)),
)


@dataclass
class Plan:
    """What a search has decided so far. It is saved, since a clock had a part in it."""

    students: list[StudentRecipe] = field(default_factory=list)
    pruning: Pruning | None = None  # of the encoder
    seconds: float = 0.0

    def state_dict(self) -> State:
        return {"json": TypeAdapter(Plan).dump_json(self).decode()}

    def load_state_dict(self, state: State) -> None:
        vars(self).update(vars(TypeAdapter(Plan).validate_json(state["json"])))


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    teacher_tokens_per_second: float
    step_seconds: float


def plan_student(
    size: Size, real: Tokens, outputs: int, options: CompressOptions, limit: TimeLimit | None, taught_before: int = 0
) -> StudentRecipe:
    """Size a student by the data. Under --minutes, the teacher and the steps get half of the time each."""
    most = MOST_TEACHER_LOGITS * len(real.ids) // max(1, outputs * int(real.answers.sum()))
    taught = taught_before or min(len(real.ids), MOST_TAUGHT_TOKENS, most)
    most = min(most, MOST_TEACHER_LOGITS * EDITED_ROW_TOKENS // outputs)
    edited = min(most, int(np.clip(size.edited * len(real.ids), *size.edited_range)))
    rows = real_rows_per_step(real)
    per_epoch = (len(real) + edited / min(EDITED_ROW_TOKENS, real.lengths.mean())) / (rows + EDITED_ROWS)
    steps = int(np.clip(size.epochs * per_epoch, *size.steps_range))
    if limit:
        tokens, factor = limit.seconds / 2 * limit.teacher_tokens_per_second, MOST_TIME_FACTOR if taught_before else 1
        if not taught_before:
            taught = min(taught, int(tokens / 2))
            tokens -= taught
        edited = min(most, factor * edited, int(tokens))
        steps = min(factor * steps, int(limit.seconds / 2 / limit.step_seconds))
    is_tagger = real.word_starts is not None
    return StudentRecipe(
        layers=size.layers + TAGGER_LAYERS * is_tagger,
        taught_tokens=max(1, taught),
        edited_tokens=max(1, edited),
        steps=given_steps(options, real) or max(1, steps),
        dropout=0.1 if is_tagger else size.dropout,
        token_dropout=0.0 if is_tagger else size.token_dropout,
        temperature=options.temperature or 1.0,
    )


def given_steps(options: CompressOptions, real: Tokens) -> int | None:
    return math.ceil(options.epochs * len(real) / real_rows_per_step(real)) if options.epochs else options.steps
