"""What a student is taught, which stays the same in all rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.compression.noise import Noise
from bertsmith.compression.recipe import Distillation
from bertsmith.compression.teachers import SoftLabels, Teacher
from bertsmith.data.order import Shuffle
from bertsmith.distributed.world import World
from bertsmith.results import Metrics
from bertsmith.scoring.task import Labelled, Task
from bertsmith.tasks.losses import Objective


@dataclass(frozen=True)
class Course:
    """Rows are as the student's tokenizer reads them."""

    task: Task
    settings: Distillation
    training: Labelled  # without targets; unlabelled text comes last
    labelled: Labelled | None  # its first rows, with theirs
    evaluation: Labelled
    teachers: Sequence[Teacher]  # inner states come from the first
    teachers_logits: np.ndarray  # their mean, on `evaluation`
    pairs: Sequence[int]  # for each of the student's hidden states, the teacher's
    shuffle: Shuffle
    world: World

    @cached_property
    def soft_labels(self) -> SoftLabels:
        return SoftLabels(self.teachers, self.training, self.shuffle, self.world)

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.training.tokens, self.settings.noise, self.shuffle.seed)

    @cached_property
    def objective(self) -> Objective:
        """A regressor's unit comes from the teachers, since there may be no labels."""
        values = Labelled(self.evaluation.tokens, self.evaluation.owners, self.teachers_logits[:, 0])
        return Objective.of(self.task, values, smoothing=0)

    def score(self, logits: np.ndarray, originals: np.ndarray) -> float:
        """The metric in which a drop is measured; without labels, the agreement with the original's logits."""
        task, data, decisions = self.task, self.evaluation, self.task.decide(logits)
        if data.targets is None:
            return task.agreement(task.decide(originals), decisions, data)
        return float(task.score(task.tallies(decisions, data).sum(1)))

    def validation_score(self, logits: np.ndarray) -> float:
        """Score logits for the choice of the best weights; without labels, by their agreement with the teachers'."""
        task, data = self.task, self.evaluation
        if data.targets is None:
            return task.agreement(task.decide(self.teachers_logits), task.decide(logits), data)
        return task.validation_score(task.decide(logits), data)

    def metrics(self, logits: np.ndarray) -> Metrics:
        """On `evaluation`, beside the teachers' own score; without labels, the agreement with them."""
        task, data = self.task, self.evaluation
        ours, theirs = task.decide(logits), task.decide(self.teachers_logits)
        if data.targets is None:
            return {"agreement": task.agreement(theirs, ours, data)}
        name, score = next(iter(task.metrics(theirs, data).items()))
        return task.metrics(ours, data) | {f"teacher_{name}": score}
