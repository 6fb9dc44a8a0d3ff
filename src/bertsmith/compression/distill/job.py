"""Learning from teachers and labels, as a Job for the training loop."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.compression.distill.data import DistillationData
from bertsmith.compression.distill.matches import MATCH_LOSSES, Rows
from bertsmith.compression.distill.network import Student
from bertsmith.compression.distill.tracing import Trace, needs_whole_top, reads_first, through_layer
from bertsmith.compression.prune.pruning import correct
from bertsmith.compression.recipe.schema import Distillation, Weight
from bertsmith.data.batching import affordable, by_length
from bertsmith.data.tokens import Tokens
from bertsmith.finetuning.job import finite, safely_below
from bertsmith.inference.predictor import run
from bertsmith.kernels.attention import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import TaskName
from bertsmith.results import Metrics
from bertsmith.tasks.head import head_class, squared_distance
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

PROJECTION_TOKENS = 8000


def soft_total(logits: Tensor, wanted: Tensor, task: TaskName, settings: Distillation) -> Tensor:
    """The squared temperature keeps the gradient's size from depending on it (Hinton et al. 2015)."""
    loss, temperature = (
        squared_distance if settings.soft_loss == "mse" else head_class(task).soft_loss,
        settings.temperature,
    )
    return temperature**2 * loss(logits / temperature, wanted / temperature)


@dataclass(frozen=True)
class _Batch:
    rows: np.ndarray  # labelled ones first
    step_rows: np.ndarray  # of all processes
    counts: bool
    step: int


@dataclass
class DistillationJob:
    """One round's training."""

    student: Student
    course: DistillationData
    steps: int
    first_batch: int  # the order of the data goes on from the rounds before
    accumulate: int | None
    latest_score: float = -math.inf

    def job(self, prepare: Callable[[], None], unripe_steps: int | None) -> Job[_Batch]:
        """`unripe_steps` is None where the starting weights can be the best."""
        course, student = self.course, self.student
        return Job(
            network=student,
            encoder=student.encoder,
            token_ids=np.concatenate([course.training.tokens.ids, course.evaluation.tokens.ids]),
            steps_per_epoch=course.shuffle.steps_per_epoch,
            step=self._step,
            loss=lambda batch: student.under_rules(lambda: self._loss(batch)),
            evaluate=self.evaluate,
            score=lambda _: self.latest_score,
            prepare=prepare,
            score_to_match=self._score_to_match if unripe_steps is None else lambda: -math.inf,
            terms=self._terms,
            before_update=lambda: student.rules.before_update(course.world),
            unripe_steps=unripe_steps or 0,
        )

    @torch.no_grad()
    def logits(self) -> np.ndarray:
        """On the evaluation rows, which the processes share."""
        student, course = self.student, self.course
        found = student.under_rules(lambda: run(student.network, course.evaluation.tokens, finite, course.world.map))
        return found * course.task_head.unit

    @torch.no_grad()
    def fit_projections(self) -> None:
        """By regression. From random ones, the first steps would pull the student apart."""
        student, tokens, device = self.student, self.course.training.tokens, self.student.network.device
        if not student.projections:
            return
        sample = affordable(self.course.shuffle.order(0), tokens.lengths, PROJECTION_TOKENS, least_rows=1)
        found, wanted = defaultdict[str, list[Tensor]](list), defaultdict[str, list[Tensor]](list)
        for rows in (sample[part] for part in by_length(tokens.lengths[sample])):
            batch = _Batch(rows, rows, counts=True, step=0)
            ours = Trace.of(student.network, Packed.of(self._noisy(tokens, batch), device), whole_top=True)
            theirs, layout = self._teachers_trace(batch, whole_top=True), Rows(tokens.lengths[rows], device)
            for index in student.projections:
                match = student.matches[int(index)]
                found[index] += ours.read(match, match.student, layout)[:1]
                wanted[index] += theirs.read(match, match.teacher, layout)[:1]
        for index, projection in student.projections.items():
            assert isinstance(projection, nn.Linear)
            correct(projection, found[index], wanted[index])

    def evaluate(self) -> Metrics:
        logits = self.logits()
        logits += self.tune_bias(logits)
        self.latest_score = self.course.validation_score(logits)
        return self.course.metrics(logits)

    def tune_bias(self, logits: np.ndarray | None = None) -> np.ndarray:
        """Tune the threshold again if labels train the head. A teacher's logits have its threshold in them."""
        task, data = self.course.task, self.course.evaluation
        if "hard" not in self._terms or not self.steps or data.targets is None or not task.has_threshold:
            return np.zeros(1, np.float32)
        return task.tune_bias(self.logits() if logits is None else logits, data)

    @property
    def reads_soft_labels(self) -> bool:
        """A lone teacher that runs in each step gives its logits for free."""
        return "soft" in self._terms and not (self._runs_teacher and len(self.course.teachers) == 1)

    @property
    def _runs_teacher(self) -> bool:
        return bool(self.student.matches or self.course.settings.noise)

    @property
    def _terms(self) -> list[str]:
        settings = self.course.settings
        if settings.mode in ("none", "layerwise"):
            return ["hard" if settings.mode == "none" else "layer"]
        weights = {"soft": settings.soft_weight, "hard": settings.hard_weight}
        matched = dict.fromkeys(match.loss for match in self.student.matches)
        return [*(name for name, weight in weights.items() if np.any(weight)), *matched]

    def _score_to_match(self) -> float:
        self.evaluate()
        score, rows = self.latest_score, len(self.course.evaluation.tokens)
        return safely_below(score, score * (1 - score), rows) if self.course.task.counts_answers else score

    def _step(self, so_far: TrainingState) -> Step[_Batch]:
        course, device, number = self.course, self.student.network.device, so_far.steps
        rows, lengths = course.shuffle.batch(self.first_batch + number), course.training.tokens.lengths
        self.student.rules.at(number)
        if self.reads_soft_labels:
            course.soft_labels.fetch(rows)
        parts, counts = micro_batches(rows, lengths, self.accumulate, course.world, device)
        batches = [_Batch(np.sort(part), rows, counts, number) for part in parts]
        return Step(batches, len(rows), int(lengths[rows].sum()))

    def _loss(self, batch: _Batch) -> Tensor:
        """[terms]"""
        course, network, matches = self.course, self.student.network, self.student.matches
        inputs = Packed.of(self._noisy(course.training.tokens, batch), network.device)
        if course.settings.mode == "layerwise":
            return self._layerwise(batch, inputs)[None] * batch.counts
        ours = Trace.of(network, inputs, whole_top=needs_whole_top(network, matches, "student"))
        terms: dict[str, Tensor] = {}
        logits = ours.logits()  # in the objective's unit
        if self._runs_teacher:
            theirs = self._teachers_trace(batch, whole_top=needs_whole_top(self._teacher, matches, "teacher"))
            terms |= self._matched(batch, ours, theirs)
        if "soft" in self._terms:
            cached = self.reads_soft_labels
            wanted = send(course.soft_labels.of(batch.rows), network.device) if cached else theirs.logits()
            total = soft_total(logits, wanted / course.task_head.unit, course.task.name, course.settings)
            answers = course.training.tokens.answers[batch.step_rows].sum()
            terms["soft"] = total * (self._now(course.settings.soft_weight, batch) / answers)
        if "hard" in self._terms:
            terms["hard"] = self._hard(batch, logits)
        return torch.stack([terms[name] for name in self._terms]) * batch.counts

    def _hard(self, batch: _Batch, logits: Tensor) -> Tensor:
        task_head, labelled, settings = self.course.task_head, self.course.labelled, self.course.settings
        assert labelled
        own, all_rows = (rows[rows < len(labelled.tokens)] for rows in (batch.rows, batch.step_rows))
        targets = send(task_head.targets(labelled.take(own)), logits.device)
        count = max(1, labelled.tokens.answers[all_rows].sum()) * task_head.targets_per_answer
        weight = 1 if settings.mode == "none" else self._now(settings.hard_weight, batch)
        return task_head.loss(logits[: len(targets)], targets) * (weight / count)

    def _matched(self, batch: _Batch, ours: Trace, theirs: Trace) -> dict[str, Tensor]:
        lengths, device = self.course.training.tokens.lengths, ours.network.device
        whole, firsts = Rows(lengths[batch.rows], device), Rows(np.ones_like(batch.rows), device)
        terms: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for index, match in enumerate(self.student.matches):
            loss, rows = MATCH_LOSSES[match.loss], firsts if reads_first(match) else whole
            found = self.student.projected(index, ours.read(match, match.student, rows))
            count = len(batch.step_rows) if reads_first(match) else loss.count(lengths[batch.step_rows])
            total = loss.total(found, theirs.read(match, match.teacher, rows), rows)
            terms[match.loss] = terms[match.loss] + total * (self._now(match.weight, batch) / count)
        return terms

    def _layerwise(self, batch: _Batch, inputs: Packed) -> Tensor:
        """From the bottom up, each layer has an equal part of the steps, between the teacher's input and output."""
        network, tokens = self.student.network, self.course.training.tokens
        layer = batch.step * len(network.spec.heads) // max(self.steps, batch.step + 1)
        below, above = self.course.pairs[layer : layer + 2]
        theirs = self._teachers_trace(batch, whole_top=True, depth=max(below, above))
        found = through_layer(network, layer, theirs.hidden[below], inputs).float()
        if layer + 1 == len(network.spec.heads) and network.spec.first_only:
            return (found - theirs.first(above)).square().mean(1).sum() / len(batch.step_rows)
        return (found - theirs.hidden[above]).square().mean(1).sum() / int(tokens.lengths[batch.step_rows].sum())

    @property
    def _teacher(self) -> Classifier:
        return self.course.teachers[0].network

    def _noisy(self, tokens: Tokens, batch: _Batch) -> Tokens:
        return self.course.noise.applied(tokens, batch.rows, self.first_batch + batch.step)

    def _teachers_trace(self, batch: _Batch, *, whole_top: bool, depth: int | None = None) -> Trace:
        inputs = Packed.of(self._noisy(self.course.teachers[0].training.tokens, batch), self._teacher.device)
        return Trace.of(self._teacher, inputs, whole_top=whole_top, depth=depth)  # its weights want no gradient

    def _now(self, weight: Weight, batch: _Batch) -> float:
        first, last = weight if isinstance(weight, tuple) else (weight, weight)
        return first + (last - first) * batch.step / max(1, self.steps - 1)
