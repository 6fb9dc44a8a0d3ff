"""The distillation loss and its evaluation, as a Job for the training loop."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.compression.distill.data import DistillationData
from bertsmith.compression.distill.matches import MATCH_LOSSES, RowPadding
from bertsmith.compression.distill.network import StudentWrapper
from bertsmith.compression.distill.tracing import HiddenStates, needs_full_last_layer, reads_first_token, run_layer
from bertsmith.compression.prune.pruning import fit_residual
from bertsmith.compression.recipe.schema import Distillation, Weight
from bertsmith.data.batching import by_length, take_within
from bertsmith.data.documents import window_lengths
from bertsmith.data.tokens import Tokens
from bertsmith.finetuning.job import check_finite, lower_confidence_bound
from bertsmith.inference.predictor import run
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.registry import TaskName
from bertsmith.results import Metrics
from bertsmith.tasks.head import head_class, squared_distance
from bertsmith.training.job import Job, Step, TrainingState, split_step

PROJECTION_TOKENS = 8000


def soft_label_loss(logits: Tensor, target: Tensor, task: TaskName, settings: Distillation) -> Tensor:
    """Sum the soft-label loss, scaled by temperature² so that gradients keep their size (Hinton et al. 2015)."""
    loss = squared_distance if settings.soft_loss == "mse" else head_class(task).soft_loss
    temperature = settings.temperature
    return temperature**2 * loss(logits / temperature, target / temperature)


@dataclass(frozen=True)
class _Batch:
    rows: np.ndarray  # labelled ones first
    step_rows: np.ndarray  # of all processes
    counts: bool  # false for the dummy batch of a process without rows
    step: int


@dataclass
class DistillationJob:
    """Trains the student for one round on soft labels, hard labels and matches of hidden states."""

    student: StudentWrapper
    data: DistillationData
    steps: int
    first_batch: int  # the order of the data goes on from the rounds before
    accumulate: int | None
    latest_score: float = -math.inf

    def job(self, prepare: Callable[[], None], ineligible_steps: int | None) -> Job[_Batch]:
        """Build the Job. The best weights come after `ineligible_steps`; with None, they can be the initial ones."""
        data, student = self.data, self.student
        return Job(
            network=student,
            encoder=student.encoder,
            token_ids=np.concatenate([data.training.tokens.ids, data.evaluation.tokens.ids]),
            steps_per_epoch=data.shuffle.steps_per_epoch,
            step=self._step,
            loss=lambda batch: student.run_compressed(lambda: self._loss(batch)),
            evaluate=self.evaluate,
            score=lambda _: self.latest_score,
            prepare=prepare,
            score_to_match=self._score_to_match if ineligible_steps is None else lambda: -math.inf,
            terms=self._terms,
            before_update=lambda: student.rules.before_update(data.world),
            ineligible_steps=ineligible_steps or 0,
        )

    @torch.no_grad()
    def logits(self) -> np.ndarray:
        """Compute the student's logits on the evaluation rows, split among the processes."""
        student, data = self.student, self.data
        logits = student.run_compressed(
            lambda: run(student.network, data.evaluation.tokens, check_finite, data.world.map)
        )
        return logits * data.task_head.unit

    @torch.no_grad()
    def fit_projections(self) -> None:
        """Initialize the projections by ridge regression: random ones would wreck the student in the first steps."""
        student, tokens, device = self.student, self.data.training.tokens, self.student.network.device
        if not student.projections:
            return
        sample = take_within(self.data.shuffle.order(0), tokens.lengths, PROJECTION_TOKENS, min_rows=1)
        inputs, targets = defaultdict[str, list[Tensor]](list), defaultdict[str, list[Tensor]](list)
        for rows in (sample[part] for part in by_length(tokens.lengths[sample])):
            batch = _Batch(rows, rows, counts=True, step=0)
            student_trace = HiddenStates.of(
                student.network, self._pack(student.network, tokens, batch), full_last_layer=True
            )
            teacher_trace, padding = (
                self._run_teacher(batch, full_last_layer=True),
                RowPadding(self._window_lengths(rows), device),
            )
            for index in student.projections:
                match = student.matches[int(index)]
                inputs[index] += student_trace.read(match, match.student, padding)[:1]
                targets[index] += teacher_trace.read(match, match.teacher, padding)[:1]
        for index, projection in student.projections.items():
            assert isinstance(projection, nn.Linear)
            fit_residual(projection, inputs[index], targets[index])

    def evaluate(self) -> Metrics:
        logits = self.logits()
        logits += self.tune_bias(logits)
        self.latest_score = self.data.validation_score(logits)
        return self.data.metrics(logits)

    def tune_bias(self, logits: np.ndarray | None = None) -> np.ndarray:
        """Retune the decision threshold if hard labels train the head. Soft labels already include the teacher's."""
        task, validation = self.data.task, self.data.evaluation
        if "hard" not in self._terms or not self.steps or validation.targets is None or not task.has_threshold:
            return np.zeros(1, np.float32)
        return task.tune_bias(self.logits() if logits is None else logits, validation)

    @property
    def reads_soft_labels(self) -> bool:
        """Whether to use the cache. A single teacher that runs in each step gives its logits for free."""
        return "soft" in self._terms and not (self._runs_teacher and len(self.data.teachers) == 1)

    @property
    def _runs_teacher(self) -> bool:
        return bool(self.student.matches or self.data.settings.noise)

    @property
    def _terms(self) -> list[str]:
        """The names of the loss's terms."""
        settings = self.data.settings
        if settings.mode in ("none", "layerwise"):
            return ["hard" if settings.mode == "none" else "layer"]
        weights = {"soft": settings.soft_weight, "hard": settings.hard_weight}
        matched = dict.fromkeys(match.loss for match in self.student.matches)
        return [*(name for name, weight in weights.items() if np.any(weight)), *matched]

    def _score_to_match(self) -> float:
        self.evaluate()
        score, rows = self.latest_score, len(self.data.evaluation.tokens)
        return lower_confidence_bound(score, score * (1 - score), rows) if self.data.task.counts_answers else score

    def _step(self, state: TrainingState) -> Step[_Batch]:
        data, device, number = self.data, self.student.network.device, state.steps
        rows, lengths = data.shuffle.batch(self.first_batch + number), data.training.tokens.lengths
        self.student.rules.at(number)
        if self.reads_soft_labels:
            data.soft_labels.fetch(rows)
        splits, counts = split_step(data.shuffle, rows, lengths, self.accumulate, data.world, device)
        batches = [_Batch(np.sort(split), rows, counts, number) for split in splits]
        return Step(batches, len(rows), int(lengths[rows].sum()))

    def _loss(self, batch: _Batch) -> Tensor:
        """Return the weighted terms of the loss, [terms]."""
        data, network, matches = self.data, self.student.network, self.student.matches
        inputs = self._pack(network, data.training.tokens, batch)
        if data.settings.mode == "layerwise":
            return self._layerwise_loss(batch, inputs)[None] * batch.counts
        student_trace = HiddenStates.of(
            network, inputs, full_last_layer=needs_full_last_layer(network, matches, "student")
        )
        terms: dict[str, Tensor] = {}
        logits = self._row_logits(student_trace, batch)  # in the task head's unit
        if self._runs_teacher:
            teacher_trace = self._run_teacher(
                batch, full_last_layer=needs_full_last_layer(self._teacher, matches, "teacher")
            )
            terms |= self._match_losses(batch, student_trace, teacher_trace)
        if "soft" in self._terms:
            cached = self.reads_soft_labels
            target = (
                send(data.soft_labels.of(batch.rows), network.device)
                if cached
                else self._row_logits(teacher_trace, batch)
            )
            total = soft_label_loss(logits, target / data.task_head.unit, data.task.name, data.settings)
            examples = send(data.training.example_ids[batch.rows], network.device)
            total = total + data.task_head.order_loss(logits, target / data.task_head.unit, examples)
            answers = data.training.tokens.answers[batch.step_rows].sum()
            terms["soft"] = total * (self._weight_at(data.settings.soft_weight, batch) / answers)
        if "hard" in self._terms:
            terms["hard"] = self._hard_loss(batch, logits)
        return torch.stack([terms[name] for name in self._terms]) * batch.counts

    def _hard_loss(self, batch: _Batch, logits: Tensor) -> Tensor:
        task_head, labelled, settings = self.data.task_head, self.data.labelled, self.data.settings
        assert labelled
        rows_here, step_rows = (rows[rows < len(labelled.tokens)] for rows in (batch.rows, batch.step_rows))
        targets = send(task_head.targets(labelled.take(rows_here)), logits.device)
        count = max(1, task_head.count_targets(labelled, step_rows))
        weight = 1 if settings.mode == "none" else self._weight_at(settings.hard_weight, batch)
        return task_head.loss(logits[: len(targets)], targets) * (weight / count)

    def _match_losses(
        self, batch: _Batch, student_trace: HiddenStates, teacher_trace: HiddenStates
    ) -> dict[str, Tensor]:
        lengths, step_lengths = map(self._window_lengths, (batch.rows, batch.step_rows))
        device = student_trace.network.device
        all_tokens, first_tokens = RowPadding(lengths, device), RowPadding(np.ones_like(lengths), device)
        terms: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for index, match in enumerate(self.student.matches):
            loss, rows = MATCH_LOSSES[match.loss], first_tokens if reads_first_token(match) else all_tokens
            projected = self.student.project(index, student_trace.read(match, match.student, rows))
            count = len(step_lengths) if reads_first_token(match) else loss.count(step_lengths)
            total = loss.total(projected, teacher_trace.read(match, match.teacher, rows), rows)
            terms[match.loss] = terms[match.loss] + total * (self._weight_at(match.weight, batch) / count)
        return terms

    def _layerwise_loss(self, batch: _Batch, inputs: Packed) -> Tensor:
        """Train one layer to map the teacher's input to its output. Layers take equal turns, from the bottom up."""
        network, step_lengths = self.student.network, self._window_lengths(batch.step_rows)
        layer = batch.step * len(network.spec.heads) // max(self.steps, batch.step + 1)
        below, above = self.data.pairs[layer : layer + 2]
        teacher_trace = self._run_teacher(batch, full_last_layer=True, depth=max(below, above))
        output = run_layer(network, layer, teacher_trace.hidden[below], inputs).float()
        if layer + 1 == len(network.spec.heads) and network.spec.first_only:
            return (output - teacher_trace.first(above)).square().mean(1).sum() / len(step_lengths)
        return (output - teacher_trace.hidden[above]).square().mean(1).sum() / int(step_lengths.sum())

    @property
    def _teacher(self) -> Classifier:
        return self.data.teachers[0].network

    def _pack(self, network: Classifier, tokens: Tokens, batch: _Batch) -> Packed:
        """Add noise to the batch's rows, and pack their windows."""
        noisy = self.data.noise.apply(tokens, batch.rows, self.first_batch + batch.step)
        return Packed.of(network.split(noisy).windows, network.device)

    def _window_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return the lengths of the student's windows, between which states are matched."""
        return window_lengths(self.data.training.tokens.lengths[rows], self.student.network.spec.windows)

    def _row_logits(self, trace: HiddenStates, batch: _Batch) -> Tensor:
        """Pool the logits of the student's or the first teacher's windows."""
        network, texts = (
            trace.network,
            self.data.teachers[0].training if trace.network is self._teacher else self.data.training,
        )
        if not (windows := network.spec.windows):
            return trace.logits()
        return network.pool_windows(trace.logits(), windows.measure(texts.tokens.lengths[batch.rows])[0])

    def _run_teacher(self, batch: _Batch, *, full_last_layer: bool, depth: int | None = None) -> HiddenStates:
        inputs = self._pack(self._teacher, self.data.teachers[0].training.tokens, batch)
        return HiddenStates.of(
            self._teacher, inputs, full_last_layer=full_last_layer, depth=depth
        )  # its weights are frozen

    def _weight_at(self, weight: Weight, batch: _Batch) -> float:
        """Interpolate a loss weight linearly over the round."""
        first, last = weight if isinstance(weight, tuple) else (weight, weight)
        return first + (last - first) * batch.step / max(1, self.steps - 1)
