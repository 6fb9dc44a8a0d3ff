"""Training a student through the one loop."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from bertsmith.compression.recipe.schema import StudentRecipe
from bertsmith.compression.student.data import StudentData
from bertsmith.compression.student.vectors import ProjectedVectors
from bertsmith.data.batching import Shuffle, take_within
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import ALONE
from bertsmith.inference.manifest import StudentSpec
from bertsmith.inference.predictor import run
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.model.student import Student
from bertsmith.onnx_export.student import quantize_student
from bertsmith.options import CompressOptions, TrainingOptions
from bertsmith.results import Metrics
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.head import TaskHead
from bertsmith.training.checkpoints import saved_checkpoints
from bertsmith.training.device import choose_device
from bertsmith.training.job import Job, Step, TrainingState
from bertsmith.training.loop import Stage, train
from bertsmith.training.updates import TrainingSetup

LR, WEIGHT_DECAY, WARMUP = 4e-3, 0.05, 0.04
HARD_WEIGHT = 0.3  # of a row that has both its label and the teacher's logits
INNER_TOKEN_WEIGHT = 0.05
EVALUATIONS = 4
CALIBRATION_TOKENS = 8000


@dataclass(frozen=True)
class Validation:
    data: Dataset
    teacher_logits: np.ndarray


def train_student(
    teacher: Classifier,
    data: StudentData,
    recipe: StudentRecipe,
    task_head: TaskHead,
    validation: Validation,
    options: CompressOptions,
    out: Path,
    stage: Stage,
) -> tuple[Student, TrainingState]:
    """Train a new student in this process alone, and quantize it. A finished one is only read back."""
    student = _new_student(teacher, data, recipe, options.seed).to(choose_device(options.device))
    with torch.no_grad():
        student.head.bias[: student.outputs] = torch.from_numpy(validation.teacher_logits.mean(0) / task_head.unit)
    job = StudentJob(student, data, recipe, task_head, validation, options.seed)
    settings = TrainingOptions(
        steps=recipe.steps,
        warmup=WARMUP,
        weight_decay=WEIGHT_DECAY,
        precision="fp32",
        eval_every=math.ceil(recipe.steps / EVALUATIONS),
        save_every=options.save_every,
    )
    if recipe.steps not in saved_checkpoints(out, stage.series):
        _ = job.teacher_logits  # now, so that the teacher's time is not taken for a step's
    state = train(TrainingSetup(job.job(), settings, ALONE, options.seed), out, peak_lr=LR, stage=stage)
    student.encoder.embeddings = cast(ProjectedVectors, student.encoder.embeddings).fold()
    for weight in student.cpu().head.parameters():
        weight.detach().mul_(task_head.unit)
    order = np.random.default_rng(options.seed).permutation(len(data.real))
    quantize_student(student, data.real.take(take_within(order, data.real.lengths, CALIBRATION_TOKENS, min_rows=1)))
    return student, state


def _new_student(teacher: Classifier, data: StudentData, recipe: StudentRecipe, seed: int) -> Student:
    table, row_of_id = data.vectors.table, data.vectors.row_of_id
    dilations = (*(2**layer for layer in range(recipe.layers - 1)), 1)
    spec = data.shape(StudentSpec(len(row_of_id), len(table), table.shape[1], dilations, recipe.int8))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        student = Student(spec, teacher.task, teacher.outputs, takes_token_types=teacher.takes_token_types)
    student.encoder.embeddings, student.dropout = ProjectedVectors(spec, data.vectors), recipe.dropout
    return student


def _drop_tokens(tokens: Tokens, share: float, rng: np.random.Generator) -> Tokens:
    kept = rng.random(len(tokens.ids)) >= share
    kept[tokens.starts] = True  # so that no row is empty
    return Tokens(tokens.ids[kept], tokens.token_type_ids[kept], np.add.reduceat(kept, tokens.starts, dtype=np.int64))


@dataclass(frozen=True)
class _Batch:
    real: np.ndarray  # sorted, so that the labelled rows come first
    edited: np.ndarray
    step: int


class StudentJob:
    def __init__(
        self,
        student: Student,
        data: StudentData,
        recipe: StudentRecipe,
        task_head: TaskHead,
        validation: Validation,
        seed: int,
    ) -> None:
        self._student, self._data, self._recipe, self._task_head = student, data, recipe, task_head
        self._validation, self._seed = validation, seed
        self._edited, self._taught = data.edited(recipe.edited_tokens), data.taught_rows(recipe.taught_tokens)
        # A row with neither a label nor the teacher's logits has nothing to teach.
        self._real = np.union1d(self._taught, np.arange(len(data.labelled.tokens) if data.labelled else 0))
        # [answers of the real rows]: the place of each among the teacher's logits, or -1
        self._place_of_answer, taught = np.full(data.real.answers.sum(), -1), data.real.answer_indices(self._taught)
        self._place_of_answer[taught] = np.arange(len(taught))
        real_rows, edited_rows = data.rows_per_step(len(self._real), len(self._edited))
        self._real_order = Shuffle(len(self._real), real_rows, seed)
        self._edited_order = Shuffle(len(self._edited), edited_rows, seed + 1)

    def job(self) -> Job[_Batch]:
        student = self._student
        ids = np.concatenate([self._data.real.ids, self._edited.ids, self._validation.data.tokens.ids])
        return Job(
            network=student,
            encoder=student.encoder,
            token_ids=student.encoder.embeddings.row_of_id.cpu().numpy()[ids],
            steps_per_epoch=self._edited_order.steps_per_epoch,
            step=self._step,
            loss=self._loss,
            terms=["soft", "hard"] if self._data.labelled else ["soft"],
            evaluate=self._evaluate,
            prepare=lambda: self._data.initialize(student),
            # The last weights are kept: choosing among evaluations would flatter the drop that is measured on them.
            score=lambda _: 0.0,
            score_to_match=lambda: -math.inf,
        )

    @cached_property
    def teacher_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return those of the taught real rows, and those of the edited rows."""
        data, recipe = self._data, self._recipe
        return data.real_logits(recipe.taught_tokens), data.edited_logits(recipe.edited_tokens)

    def _step(self, so_far: TrainingState) -> Step[_Batch]:
        real, edited = np.sort(self._real[self._real_order.batch(so_far.steps)]), self._edited_order.batch(so_far.steps)
        tokens = self._data.real.lengths[real].sum() + self._edited.lengths[edited].sum()
        return Step([_Batch(real, edited, so_far.steps)], len(real) + len(edited), int(tokens))

    def _loss(self, batch: _Batch) -> Tensor:
        """Return [terms], each as a mean over the step's answers."""
        student, data, task_head, device = self._student, self._data, self._task_head, self._student.device
        tokens = data.real.take(batch.real).followed_by(self._edited.take(batch.edited))
        if self._recipe.token_dropout and not student.per_token:
            tokens = _drop_tokens(tokens, self._recipe.token_dropout, np.random.default_rng([self._seed, batch.step]))
        outputs, count = student.raw_outputs(Packed.of(tokens, device)), max(1, int(tokens.answers.sum()))
        if student.spec.normalize:
            outputs = normalize(outputs, dim=1) / task_head.unit
        inner = torch.zeros((), device=device)
        if tokens.word_starts is not None:
            # The graph cannot tell which tokens start a word, so the others learn to raise no doubt.
            others = outputs[send(np.flatnonzero(~tokens.word_starts), device)]
            filler = torch.full((len(others),), self._commonest_class, device=device)
            inner = INNER_TOKEN_WEIGHT * cross_entropy(others, filler, reduction="sum")
            outputs = outputs[send(np.flatnonzero(tokens.word_starts), device)]

        of_real, of_edited = self.teacher_logits
        places = self._place_of_answer[data.real.answer_indices(batch.real)]
        teacher = np.concatenate([of_real[places[places >= 0]], of_edited[self._edited.answer_indices(batch.edited)]])
        taught = outputs[send(np.delete(np.arange(len(outputs)), np.flatnonzero(places < 0)), device)]
        soft = task_head.student_loss(
            taught, send(teacher / np.float32(task_head.unit), device), self._recipe.temperature
        )
        if not data.labelled:
            return ((soft + inner) / count)[None]

        labelled = data.labelled.take(batch.real[batch.real < len(data.labelled.tokens)])
        targets, alone = send(task_head.targets(labelled), device), send(places[: len(labelled.truth)] < 0, device)
        logits = outputs[: len(targets), : student.outputs]
        hard = HARD_WEIGHT * task_head.loss(logits, targets)
        if (places < 0).any():
            hard += (1 - HARD_WEIGHT) * task_head.loss(logits[alone], targets[alone])
        return torch.stack([soft + inner, hard / task_head.targets_per_answer]) / count

    @cached_property
    def _commonest_class(self) -> int:
        return int(np.bincount(self._validation.teacher_logits.argmax(1), minlength=1).argmax())

    def _evaluate(self) -> Metrics:
        task, data = self._task_head.task, self._validation.data
        decisions = task.decide(run(self._student, data.tokens) * self._task_head.unit)
        teacher = task.decide(self._validation.teacher_logits)
        if data.targets is None:
            return {"agreement": task.agreement(teacher, decisions, data)}
        name, score = next(iter(task.metrics(teacher, data).items()))
        return task.metrics(decisions, data) | {f"teacher_{name}": score}
