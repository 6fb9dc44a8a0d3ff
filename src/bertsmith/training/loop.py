"""The one training loop. Kinds of training differ only in their Job."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bertsmith.kernels.precision import reusing_memory
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.training.checkpoints import Checkpoints, Part
from bertsmith.training.interrupts import deferred_interrupt
from bertsmith.training.job import TrainingState
from bertsmith.training.metrics_log import MetricsLog
from bertsmith.training.optimizer import rate_share
from bertsmith.training.plan import make_plan
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import TrainingSetup, can_overlap, full_name
from bertsmith.training.weights import WORDS, Best, Weights

log = logging.getLogger(__name__)

LOG_EVERY = 10
MOST_STEPS_BETWEEN_EVALUATIONS = 500

Epochs = Callable[[float | None], float]  # from what `Job.prepare` returns


@dataclass(frozen=True)
class Stage:
    """One of several trainings in a run. They have checkpoints of their own, and share a log."""

    number: int  # from 1
    steps_before: int
    lines: MetricsLog
    kind: Literal["round", "student"] = "round"

    @property
    def series(self) -> str:
        return f"{self.kind}-{self.number}-"


def train(
    setting: TrainingSetup, out: Path, *, peak_lr: float, epochs: Epochs = lambda _: 0, stage: Stage | None = None
) -> TrainingState:
    """Leaves the best weights in the network. `epochs` counts only if the options give no length of their own."""
    job, options = setting.job, setting.options
    used_rows = job.keep_used_rows()
    with reusing_memory():
        run = _Run(setting, out, epochs, stage)
        outcome = run.stepper.outcome
        if steps := outcome.planned_steps:
            log.info(
                f"Training for {steps:,} steps ({steps / job.steps_per_epoch:.3g} epochs) at a rate of {peak_lr:.2g}"
            )
        elif outcome.planned_tokens:
            log.info(f"Training on {outcome.planned_tokens:,} tokens at a rate of {peak_lr:.2g}")

        def rate(done: int) -> float:
            return peak_lr * rate_share(options.schedule, options.warmup, done, outcome.planned)

        with run.stepper:
            run.take_steps(rate)

    if outcome.done < outcome.planned:
        log.info(
            f"Stopped early at step {outcome.steps:,}: no better score in {run.best.misses} evaluations (--patience)."
        )
    if outcome.planned and not run.best.step:
        log.warning("Training made the model worse, so its start is kept. Lower --lr, or train for longer.")
    if used_rows:
        decay = run.stepper.update.optimizer.idle_decay(WORDS)
        used_rows.restore(math.prod(1 - rate(step) * decay for step in range(run.best.step)))
    return replace(outcome, best_step=run.best.step)


class _Run:
    def __init__(self, setting: TrainingSetup, out: Path, epochs: Epochs, stage: Stage | None) -> None:
        """From the latest checkpoint, or else from the start."""
        job, options, world = setting.job, setting.options, setting.world
        self._setting, self._stage, weights = setting, stage, Weights(job.network)
        self.best, self._lines = Best(weights), stage.lines if stage else MetricsLog(out, world)
        self._checkpoints = Checkpoints(out, options.save_every, world, stage.series if stage else "")
        if saved := self._checkpoints.latest():
            plan = TrainingState(**saved["stepper"]["outcome"])
            if not stage or plan.done < plan.planned:  # a finished round is only read back
                log.info(f"Resuming from step {plan.steps:,}")
            if not world.gradients and plan.exchange != "allreduce":
                log.warning(
                    f"--exchange auto had chosen {plan.exchange}. One process goes on without it, and its state."
                )
                plan.exchange = "allreduce"
            plan.overlap = can_overlap(plan.exchange) and (plan.overlap if options.overlap is None else options.overlap)
        else:
            start_score = job.prepare()
            if world.size > 1:  # processors round differently
                weights.load_state_dict(world.broadcast(weights.state_dict()))
            plan = make_plan(setting, epochs(start_score))
            if plan.planned:
                self.best.offer(0, job.score_to_match())

        self.stepper = StepRunner(setting, plan)
        self._parts: dict[str, Part] = {
            "weights": weights,
            "best": self.best,
            "log": self._lines,
            "stepper": self.stepper,
        }
        for name, part in (self._parts | self.stepper.update.parts).items():
            if name in saved:
                part.load_state_dict(saved[name])
        if options.minutes or full_name(options.exchange) == "auto":  # the clock would decide otherwise next time
            self._save()

    def take_steps(self, rate: Callable[[int], float]) -> None:
        job, options, world = self._setting.job, self._setting.options, self._setting.world
        stepper, best, outcome = self.stepper, self.best, self.stepper.outcome
        first = outcome.done
        self._lines.begin()
        with deferred_interrupt() as interrupted, progress("Training", outcome.planned - first) as show:
            while (before := outcome.done) < outcome.planned and best.misses != options.patience:
                # A signal reaches processes at different steps, or only one of them.
                stops, saves = world.sum(interrupted(), world.first and self._checkpoints.due(outcome.steps))
                if stops or saves:
                    self._save()
                if stops:
                    raise KeyboardInterrupt
                stepper.step(rate(before))
                step, metrics, evaluates = outcome.steps, {}, self._evaluates(before)
                if evaluates or step % LOG_EVERY == 0:
                    losses = stepper.mean_losses()
                    if evaluates:
                        stepper.settle()
                        metrics = job.evaluate()
                        if step > job.unripe_steps:
                            best.offer(step, job.score(metrics))
                        if best.step == step:
                            job.when_best()
                        log.info(f"Step {step:,}: {_described(losses)}; {describe(metrics)}")
                    self._lines.add(self._place() | losses | {"lr": rate(before)} | metrics)
                    show(min(outcome.done, outcome.planned) - first, f"step {step:,}, loss {losses['loss']:.4f}")
            best.restore()  # the last checkpoint needs only the best weights
            self._checkpoints.save(outcome.steps, self._parts, differing={"stepper"})

    def _evaluates(self, before: int) -> bool:
        """After the step that began when `before` was done."""
        job, outcome, every = self._setting.job, self.stepper.outcome, self._setting.options.eval_every
        if outcome.done >= outcome.planned:
            return True
        if job.between_evaluations and not every:
            between = job.between_evaluations(outcome)
            return outcome.done // between > before // between
        return outcome.steps % (every or min(job.steps_per_epoch, MOST_STEPS_BETWEEN_EVALUATIONS)) == 0

    def _place(self) -> dict[str, float]:
        stage, outcome = self._stage, self.stepper.outcome
        if stage:
            return {"step": stage.steps_before + outcome.steps, stage.kind: stage.number}
        return {"step": outcome.steps} | ({"tokens": outcome.tokens} if outcome.tokens_by_task else {})

    def _save(self) -> None:
        update = self.stepper.update
        self._checkpoints.save(self.stepper.outcome.steps, self._parts | update.parts, update.differing)


def _described(losses: dict[str, float]) -> str:
    return ", ".join(f"{name.removeprefix('loss/')} {value:.4f}" for name, value in losses.items())
