"""The one training loop. Kinds of training differ only in their Job."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bertsmith.kernels.runtime import keep_freed_memory
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.training.checkpoints import Checkpoints, Stateful
from bertsmith.training.interrupts import deferred_interrupt
from bertsmith.training.job import TrainingState
from bertsmith.training.metrics_log import MetricsLog
from bertsmith.training.optimizer import HEAD, lr_multiplier
from bertsmith.training.plan import make_plan
from bertsmith.training.stepper import StepRunner
from bertsmith.training.updates import TrainingSetup, can_overlap, full_name
from bertsmith.training.weights import WORDS, Best, Weights

log = logging.getLogger(__name__)

LOG_EVERY = 10
MAX_EVAL_INTERVAL = 500

Epochs = Callable[[float | None], float]  # the number of epochs, from the score that `Job.prepare` returns


@dataclass(frozen=True)
class Stage:
    """One of several trainings in a run. They have checkpoints of their own, and share a log."""

    number: int  # from 1
    steps_before: int
    lines: MetricsLog
    kind: Literal["round", "student", "fold"] = "round"

    @property
    def series(self) -> str:
        return f"{self.kind}-{self.number}-"


def train(
    setup: TrainingSetup, out: Path, *, peak_lr: float, epochs: Epochs = lambda _: 0, stage: Stage | None = None
) -> TrainingState:
    """Run a job, and leave its best weights in the network. `epochs` counts only if the options give no length."""
    job, options = setup.job, setup.options
    used_rows = job.keep_used_rows()
    with keep_freed_memory():
        run = _Run(setup, out, epochs, stage)
        state = run.stepper.state
        if steps := state.planned_steps:
            length = f"{steps:,} steps ({steps / job.steps_per_epoch:.3g} epochs)"
            factor = setup.lr_factors(state.exchange, setup.world).get(HEAD, 1)
            head = f", and {peak_lr * factor:.2g} for the head" * (factor != 1)
            log.info(f"Training for {length} at a learning rate of {peak_lr:.2g}{head}")
        elif state.planned_tokens:
            log.info(f"Training on {state.planned_tokens:,} tokens at a learning rate of {peak_lr:.2g}")

        def lr_at(done: int) -> float:
            return peak_lr * lr_multiplier(options.schedule, options.warmup, done, state.planned)

        with run.stepper:
            run.take_steps(lr_at)

    if state.done < state.planned:
        log.info(
            f"Stopped early at step {state.steps:,}: no better score in {run.best.misses} evaluations (--patience)."
        )
    if state.planned and not run.best.step:
        log.warning("Training made the model worse, so its start is kept. Lower --lr, or train for longer.")
    if used_rows:
        decay = run.stepper.update.optimizer.idle_decay(WORDS)
        used_rows.restore(math.prod(1 - lr_at(step) * decay for step in range(run.best.step)))
    return replace(state, best_step=run.best.step)


class _Run:
    def __init__(self, setup: TrainingSetup, out: Path, epochs: Epochs, stage: Stage | None) -> None:
        """Resume from the latest checkpoint, or else prepare the job and plan its steps."""
        job, options, world = setup.job, setup.options, setup.world
        self._setup, self._stage, weights = setup, stage, Weights(job.network)
        self.best, self._log = Best(weights), stage.lines if stage else MetricsLog(out, world)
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
            plan = make_plan(setup, epochs(start_score))
            if plan.planned:
                self.best.offer(0, job.score_to_match())

        self.stepper = StepRunner(setup, plan)
        self._components: dict[str, Stateful] = {
            "weights": weights,
            "best": self.best,
            "log": self._log,
            "stepper": self.stepper,
        }
        for name, component in (self._components | self.stepper.update.parts).items():
            if name in saved:
                component.load_state_dict(saved[name])
        if options.minutes or full_name(options.exchange) == "auto":  # the clock would decide otherwise next time
            self._save()

    def take_steps(self, lr_at: Callable[[int], float]) -> None:
        """Train until the plan is done or --patience runs out, with evaluations, logs and checkpoints."""
        job, options, world = self._setup.job, self._setup.options, self._setup.world
        stepper, best, state = self.stepper, self.best, self.stepper.state
        first = state.done
        self._log.begin()
        with deferred_interrupt() as interrupted, progress("Training", state.planned - first) as show:
            while (before := state.done) < state.planned and best.misses != options.patience:
                self._save_or_stop(interrupted())
                stepper.step(lr_at(before))
                step, metrics, evaluates = state.steps, {}, self._should_evaluate(before)
                if evaluates or step % LOG_EVERY == 0:
                    losses = stepper.mean_losses()
                    if evaluates:
                        stepper.sync_weights()
                        metrics = job.evaluate()
                        if step > job.ineligible_steps:
                            best.offer(step, job.score(metrics))
                        if best.step == step:
                            job.when_best()
                        log.info(f"Step {step:,}: {_format_losses(losses)}; {describe(metrics)}".removesuffix("; "))
                    self._log.add(self._position() | losses | {"lr": lr_at(before)} | metrics)
                    show(min(state.done, state.planned) - first, f"step {step:,}, loss {losses['loss']:.4f}")
            best.restore()  # the last checkpoint needs only the best weights
            self._checkpoints.save(state.steps, self._components, per_rank={"stepper"})
            if any(world.sum(interrupted())):  # in the last step
                raise KeyboardInterrupt

    def _save_or_stop(self, interrupted: bool) -> None:
        """Agree on whether to save and to stop: a signal reaches processes at different steps, or only one of them.

        Processes that train alone agree only where they meet anyway, since a round trip can take as long as a step.
        """
        world, steps = self._setup.world, self.stepper.state.steps
        meets = self.stepper.update.meets_every_step or world.size == 1 or steps % LOG_EVERY == 0
        due = self._checkpoints.due(steps)
        if meets or (self._setup.options.save_every and due):
            stops, saves = world.sum(interrupted, world.first and due)
            if stops or saves:
                self._save()
            if stops:
                raise KeyboardInterrupt

    def _should_evaluate(self, before: int) -> bool:
        """Tell whether to evaluate after the step that began when `before` steps or tokens were done."""
        job, state, every = self._setup.job, self.stepper.state, self._setup.options.eval_every
        if state.done >= state.planned:
            return True
        if job.between_evaluations and not every:
            between = job.between_evaluations(state)
            return state.done // between > before // between
        return state.steps % (every or min(job.steps_per_epoch, MAX_EVAL_INTERVAL)) == 0

    def _position(self) -> dict[str, float]:
        """Return the fields that locate a line of the log: the step, and the round or the tokens."""
        stage, state = self._stage, self.stepper.state
        if stage:
            return {"step": stage.steps_before + state.steps, stage.kind: stage.number}
        return {"step": state.steps} | ({"tokens": state.tokens} if state.tokens_by_task else {})

    def _save(self) -> None:
        update, steps = self.stepper.update, self.stepper.state.steps
        self._checkpoints.save(steps, self._components | update.parts, update.per_rank if steps else {"stepper"})


def _format_losses(losses: dict[str, float]) -> str:
    return ", ".join(f"{name.removeprefix('loss/')} {value:.4f}" for name, value in losses.items())
