"""The one training loop. Kinds of training differ only in their Job."""

import logging
import math
from pathlib import Path

import numpy as np

from bertsmith.kernels.memory import reusing_memory
from bertsmith.options import TrainingOptions
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.training.checkpoints import Checkpoints
from bertsmith.training.interrupts import deferred_interrupt
from bertsmith.training.job import B, Job, Outcome
from bertsmith.training.metrics_log import MetricsLog
from bertsmith.training.schedules import rate_share
from bertsmith.training.stepper import Stepper
from bertsmith.training.vocabulary import UsedRows
from bertsmith.training.weights import Best, Weights

log = logging.getLogger(__name__)

LOG_EVERY = 10
MOST_STEPS_BETWEEN_EVALUATIONS = 500
TRIAL_STEPS = 8


def train(job: Job[B], options: TrainingOptions, out: Path, *, seed: int, peak_rate: float, epochs: float) -> Outcome:
    """Leaves the best weights in the network. `epochs` counts only if the options give no length of their own."""
    used_rows = UsedRows(job.encoder.embeddings, job.token_ids)
    stepper, weights, lines = Stepper(job, options, seed), Weights(job.network), MetricsLog(out)
    best = Best(weights)
    checkpoints = Checkpoints(
        out, options.save_every, weights=weights, optimizer=stepper.optimizer, stepper=stepper, best=best, log=lines
    )
    if not checkpoints.resume():
        job.prepare()
        stepper.outcome.planned_steps = _length(job, options, seed, epochs)
        if stepper.outcome.planned_steps:
            best.offer(0, job.score_to_match())
        if options.minutes:  # the clock would give another number of steps next time
            checkpoints.save(0)
    outcome, first, steps = stepper.outcome, stepper.outcome.steps, stepper.outcome.planned_steps
    eval_every = options.eval_every or min(job.steps_per_epoch, MOST_STEPS_BETWEEN_EVALUATIONS)
    log.info(f"Training for {steps:,} steps ({steps / job.steps_per_epoch:.3g} epochs) at a rate of {peak_rate:.2g}")

    def rate(step: int) -> float:
        return peak_rate * rate_share(options.schedule, options.warmup, step, steps)

    lines.begin()
    with deferred_interrupt() as interrupted, progress("Training", steps - first) as show, reusing_memory():
        while (step := outcome.steps) < steps and best.misses != options.patience:
            if interrupted():
                break
            if checkpoints.due(step):
                checkpoints.save(step)
            stepper.step(rate(step))
            done = step + 1
            evaluates = done % eval_every == 0 or done == steps
            if evaluates or done % LOG_EVERY == 0:
                loss, metrics = stepper.mean_loss(), job.evaluate() if evaluates else {}
                if evaluates:
                    best.offer(done, next(iter(metrics.values())))
                    log.info(f"Step {done:,}: loss {loss:.4f}; {describe(metrics)}")
                lines.add({"step": done, "loss": loss, "lr": rate(step), **metrics})
                show(done - first, f"step {done:,}, loss {loss:.4f}")
        else:  # the last checkpoint needs only the best weights
            best.restore()
            stepper.optimizer.forget()
        checkpoints.save(step)

    if step < steps:
        log.info(f"Stopped early at step {step:,}: no better score in {best.misses} evaluations (--patience).")
    if steps and not best.step:
        log.warning("Training made the model worse, so its start is kept. Lower --lr, or train for longer.")
    embedding_decay = options.weight_decay * options.layer_decay ** (len(job.encoder.layers) + 1)
    used_rows.restore(math.prod(1 - rate(step) * embedding_decay for step in range(best.step)))
    outcome.best_step = best.step
    return outcome


def _length(job: Job[B], options: TrainingOptions, seed: int, epochs: float) -> int:
    if options.steps is not None:
        return options.steps
    if options.minutes is None:
        return math.ceil((options.epochs or epochs) * job.steps_per_epoch)
    # The schedule needs a number of steps. Steps at a rate of zero tell their time and change no weight.
    trial, seconds = Stepper(job, options, seed), []
    for _ in range(TRIAL_STEPS):
        before = trial.outcome.seconds
        trial.step(0.0)
        trial.mean_loss()
        seconds.append(trial.outcome.seconds - before)
    return max(1, round(60 * options.minutes / float(np.median(seconds))))
