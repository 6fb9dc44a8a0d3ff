"""Runs one round of compression: prune, refit, distil, and make the quantization and the masks permanent."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bertsmith.compression.budget import check_length
from bertsmith.compression.distill.data import DistillationData
from bertsmith.compression.distill.job import DistillationJob
from bertsmith.compression.distill.network import StudentWrapper
from bertsmith.compression.distill.pairing import resolve_matches
from bertsmith.compression.prune.pruner import Pruner
from bertsmith.compression.qat.apply import QatController
from bertsmith.compression.qat.schedules import has_rules, last_rule_step
from bertsmith.compression.recipe.schema import Recipe, Round
from bertsmith.finetuning.start import default_lr, scale_head, unfreeze, with_dropout
from bertsmith.kernels.runtime import keep_freed_memory, send
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.options import CompressOptions
from bertsmith.training.job import TrainingState
from bertsmith.training.loop import Stage, train
from bertsmith.training.plan import TRIAL_STEPS, make_plan, step_seconds
from bertsmith.training.updates import TrainingSetup
from bertsmith.training.weights import WORDS

INT8_FROM = 0.8  # of a round's steps: simulating costs time, and the weights need few steps to get used to it
LAYERWISE_LR_FACTOR = 0.2  # a layer starts very near its target
MIN_DISTILLATION_LR = 8e-5  # a teacher stabilizes wide models, which fine-tune at a lower learning rate
MIN_NOISY_LR = 1.5e-4  # text that never repeats is harder to overfit


@dataclass(frozen=True)
class RoundResult:
    model: Model  # with the rules made permanent
    outcome: TrainingState
    uncleaned_logits: np.ndarray | None  # on the evaluation rows before that, if there were rules


@dataclass(frozen=True)
class DistillationTrainer:
    """Trains the rounds. All processes call its methods, but only rank 0 scores and refits with the pruner."""

    distill_data: DistillationData
    recipe: Recipe
    options: CompressOptions
    out: Path

    def train(
        self, model: Model, pruner: Pruner, round: Round, dimensions: list[int], stage: Stage, first_batch: int
    ) -> RoundResult:
        """Prune `model` to the round's sizes and the hidden `dimensions`, and train it for the round's steps."""
        steps, rules = round.steps or 0, self._round_rules(stage.number)
        check_length(rules, steps)
        distillation = self._make_job(model, pruner.slice_to_shape(round, dimensions), round, rules, first_batch)
        student, unit = distillation.student, self.distill_data.task_head.unit

        def prepare() -> None:
            if self.distill_data.world.first:  # the loop sends its weights to the others
                if (refitted := pruner.prune_and_refit(round, dimensions)) is not pruner.network:
                    weights = {name: each for name, each in refitted.state_dict().items() if name != WORDS}
                    student.network.load_state_dict(weights, strict=False)
                    scale_head(student.network, 1 / unit)
                    student.rules.load_state_dict(QatController(rules, refitted, model.config.family).state_dict())
                student.rules.calibrate(pruner.calibration)
                if steps:
                    distillation.fit_projections()

        # Picking the best of many evaluations would flatter the drop, so without rules there is one, at the end.
        eval_every = self.options.eval_every or (None if has_rules(rules) else steps)
        job = distillation.job(prepare, last_rule_step(rules) if has_rules(rules) else None)
        setup = TrainingSetup(
            job, self._options(steps=steps, eval_every=eval_every), self.distill_data.world, self.options.seed
        )
        outcome = train(setup, self.out, peak_lr=self._peak_lr(model), stage=stage)
        student.rules.skip_to_end()
        if (shift := distillation.tune_bias()).any():
            student.network.head.bias.detach().add_(send(shift, student.network.device))
        uncleaned = distillation.logits() if has_rules(rules) else None
        scale_head(student.network, unit)
        return RoundResult(student.rules.clean(model.holding(student.network)), outcome, uncleaned)

    def steps_within(self, seconds: float, model: Model, pruner: Pruner, round: Round, number: int) -> int:
        """Estimate how many steps of a round fit into `seconds`, by timing a few."""
        distillation = self._make_job(
            model, pruner.slice_to_shape(round), replace(round, steps=TRIAL_STEPS), self._round_rules(number), 0
        )
        distillation.student.rules.calibrate(pruner.calibration[:1])
        job = distillation.job(lambda: None, None)
        setup = TrainingSetup(job, self._options(steps=0), self.distill_data.world, self.options.seed)
        job.keep_used_rows()
        with keep_freed_memory():
            per_step = step_seconds(setup, make_plan(setup, 0))
        if not distillation.reads_soft_labels:
            return int(seconds / per_step)
        # The teachers run only until they have seen every row.
        per_row, rows_left = self.distill_data.soft_labels.seconds_per_row, self.distill_data.soft_labels.rows_left
        return int(
            max(
                seconds / (per_step + per_row * self.distill_data.shuffle.batch_size),
                (seconds - per_row * rows_left) / per_step,
            )
        )

    def _round_rules(self, number: int) -> Recipe:
        """Return the recipe whose rules apply in round `number`. They act only in the last."""
        return self.recipe if number == len(self.recipe.rounds) else Recipe()

    def _make_job(
        self, model: Model, pruned: Classifier, round: Round, rules: Recipe, first_batch: int
    ) -> DistillationJob:
        data, steps = self.distill_data, round.steps or 0
        # A teacher's states have no dropout, and the few passes of a recovery do not overfit.
        dropout = 0.0 if self.options.dropout is None and data.settings.mode != "none" else self.options.dropout
        network = pruned.with_spec(with_dropout(pruned.spec, dropout)).assign(pruned.state_dict())
        scale_head(network, 1 / data.task_head.unit)
        unfreeze(network)
        if data.settings.mode == "layerwise":
            network.encoder.embeddings.requires_grad_(False)
        teacher = data.teachers[0].network.spec
        int8_from = int(INT8_FROM * steps) if round.simulate_int8 else None
        student = StudentWrapper(
            network,
            QatController(rules, network, model.config.family, int8_from=int8_from, processor=self.options.processor),
            resolve_matches(data.settings, network.spec, teacher, data.pairs),
            teacher.hidden_size,
        )
        return DistillationJob(student, data, steps, first_batch, self.options.accumulate)

    def _options(self, **changes: int | None) -> CompressOptions:
        options = replace(self.options, epochs=None, minutes=None, **changes)  # type: ignore[arg-type]
        if self.distill_data.settings.mode == "layerwise":  # a decay would starve the top layers, which train last
            return replace(options, schedule="constant", warmup=0)
        return options

    def _peak_lr(self, model: Model) -> float:
        mode, options = self.distill_data.settings.mode, self.options
        lr = default_lr(model.config.spec.hidden_size, options.exchange, random_head=bool(options.student))
        if mode == "layerwise":
            return options.lr or lr * LAYERWISE_LR_FACTOR
        min_lr = MIN_NOISY_LR if self.distill_data.settings.noise else MIN_DISTILLATION_LR
        return options.lr or (lr if mode == "none" else max(lr, min_lr))
