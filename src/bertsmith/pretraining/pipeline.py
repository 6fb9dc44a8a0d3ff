"""Pretraining, from the prepared corpus to a trained encoder."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.choices import Location
from bertsmith.model.io.folder import Model
from bertsmith.options import PretrainOptions
from bertsmith.pretraining import start
from bertsmith.pretraining.inputs import PretrainingSetup
from bertsmith.pretraining.job import PretrainingJob
from bertsmith.pretraining.network import PretrainingNetwork
from bertsmith.pretraining.objectives.batches import rows_together
from bertsmith.pretraining.objectives.mix import ObjectiveMix
from bertsmith.report.training_pages import pretrain_page
from bertsmith.results import Metrics, PretrainResult
from bertsmith.runs.cards import write_with_card
from bertsmith.runs.folder import REPORT_FILE, RunFolder
from bertsmith.training.device import choose_device
from bertsmith.training.loop import train
from bertsmith.training.metrics_log import read_metrics
from bertsmith.training.updates import TrainingSetup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedModel:
    model: Model
    result: PretrainResult
    base: Location | None  # None if the weights began at random

    def write(self, run: RunFolder[Any]) -> PretrainResult:
        write_with_card(run, self.model, self.result, self.base)
        run.document(REPORT_FILE, lambda: pretrain_page(self.result, read_metrics(run.path)))
        return self.result


def pretrain(setup: PretrainingSetup, options: PretrainOptions, run: RunFolder[Any]) -> PretrainedModel:
    """Train on the corpus, and score the best weights on the validation and test text."""
    model, mix, training = setup.model, setup.mix, setup.training
    network = starting_network(setup, options)
    _warn_about_groups(mix, options, run.world.size)
    run.start()
    pretraining = PretrainingJob(network, mix, training, options, setup.length, run.world)
    validation = next(iter(setup.validations.values()))
    job = pretraining.job(validation, _planned_tokens(setup, options))
    lr = options.lr or start.default_lr(model, options)
    outcome = train(TrainingSetup(job, options, run.world, options.seed), run.path, peak_lr=lr)
    run.note(lr=lr, steps=outcome.steps, device=str(network.device), max_length=setup.length)
    run.note(exchange=outcome.exchange, overlap=outcome.overlap, processes=run.world.size)
    at_best = run.world.run_on_first(lambda: _logged_losses(run.path, outcome.best_step))
    by_file = {
        name: at_best if at_best and each is validation else pretraining.evaluate_losses(each)
        for name, each in setup.validations.items()
    }
    result = PretrainResult(
        **outcome.figures(),
        processes=run.world.size,
        metrics=next(iter(by_file.values())),
        metrics_by_file=by_file if len(by_file) > 1 else None,
        test_metrics=pretraining.evaluate_losses(setup.test),
        tokens=outcome.tokens,
        tokens_by_objective={name: outcome.tokens_by_task.get(name, 0) for name in mix.trained},
        unigram_entropy=setup.unigram_entropy,
    )
    if outcome.steps and (idle := [name for name, tokens in result.tokens_by_objective.items() if not tokens]):
        log.warning(f"The run ended before {', '.join(idle)} had a turn. Train for longer.")
    return PretrainedModel(network.to_model(model), result, None if options.size else options.model)


def _logged_losses(out: Path, step: int) -> Metrics:
    """Read a step's validation losses from the log, to save computing them again. Step 0 has none."""
    lines = (line for line in read_metrics(out) if line["step"] == step)
    return {name: value for line in lines for name, value in line.items() if name.endswith("_loss")}


def starting_network(setup: PretrainingSetup, options: PretrainOptions) -> PretrainingNetwork:
    """Build the network to train, on the chosen device."""
    model, mix, training = setup.model, setup.mix, setup.training
    tasks = len(mix.scheduled) * options.task_embeddings
    network = PretrainingNetwork(model, mix.trained, seed=options.seed, dropout=options.dropout, tasks=tasks)
    if network.new and not options.size:
        modules = (name.removeprefix("heads.").partition(".")[0].replace("language", "mlm") for name in network.new)
        log.info(f"New weights: {', '.join(dict.fromkeys(modules))}")
    start.start_from_frequencies(network, training.passages.part.store.counts)
    if model.manifest.fixed_vectors:
        network.fix_vectors(training.vocabulary.special)
    return network.to(choose_device(options.device))


def _planned_tokens(setup: PretrainingSetup, options: PretrainOptions) -> int:
    """Return the run's length in tokens, or 0 if --steps or --minutes sets it."""
    if options.steps is not None or options.minutes:
        return 0
    passages = setup.training.passages
    epoch = passages.part.tokens + 2 * len(passages.windows.starts)
    epochs = options.epochs or (start.NEW_EPOCHS if options.size else start.ADAPTING_EPOCHS)
    return options.tokens or math.ceil(epochs * epoch)


def _warn_about_groups(mix: ObjectiveMix, options: PretrainOptions, processes: int) -> None:
    """Warn if the batch size does not suit an objective that takes its rows in groups."""
    name = max(mix.weights, key=lambda name: rows_together([name]))
    group_size = rows_together([name])
    rows = options.batch_size + -options.batch_size % group_size
    if rows > options.batch_size:
        log.warning(f"{name} takes rows in groups of {group_size}, so its steps have {rows}, not {options.batch_size}.")
    if group_size > 1 and rows < group_size * processes:
        log.warning(
            f"Some processes have no group of rows in steps with {name}. Use --batch-size {group_size * processes}."
        )
