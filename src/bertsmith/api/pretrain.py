"""bertsmith pretrain"""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.api.verb import verb
from bertsmith.finetuning.start_model import choose_model, sample_corpus
from bertsmith.inference.hub import HEADS_FILE
from bertsmith.model.io.folder import MODEL_FILES
from bertsmith.options import PretrainOptions
from bertsmith.pretraining import start
from bertsmith.pretraining.inputs import Prepared, Sources, prepare
from bertsmith.pretraining.job import Pretraining
from bertsmith.pretraining.network import Network
from bertsmith.pretraining.objectives.batches import rows_together
from bertsmith.pretraining.objectives.mix import Mix
from bertsmith.report.training_pages import pretrain_page
from bertsmith.results import Metrics, PretrainResult
from bertsmith.runs.cards import write_card
from bertsmith.runs.folder import DOCUMENTS, REPORT_FILE, RunFolder
from bertsmith.runs.run import in_parallel
from bertsmith.training.device import choose_device
from bertsmith.training.loop import train
from bertsmith.training.metrics_log import METRICS_FILE, logged
from bertsmith.training.updates import Setting

log = logging.getLogger(__name__)


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    return dict(start.NOTES_OPTIONS) if given.get("size") == "notes" else {}


def _complete(options: PretrainOptions, sources: Sources) -> PretrainOptions:
    if options.model or options.size:
        return options
    return replace(options, model=choose_model(sources.corpus.name, sample_corpus(sources.corpus)))


@verb(PretrainOptions, defaults=_defaults)
def pretrain(options: PretrainOptions) -> PretrainResult:
    outputs = [*MODEL_FILES, METRICS_FILE, *DOCUMENTS, *[HEADS_FILE] * (Mix.of(options).trained != ["mlm"])]
    return in_parallel("pretrain", options, PretrainResult, outputs, Sources.read, prepare, _pretrain, _complete)


def _pretrain(prepared: Prepared, options: PretrainOptions, run: RunFolder[PretrainResult]) -> PretrainResult:
    model, mix, training = prepared.model, prepared.mix, prepared.training
    network = starting_network(prepared, options)
    _report_groups(mix, options, run.world.size)
    run.start()
    pretraining = Pretraining(network, mix, training, options, prepared.length, run.world)
    steering = next(iter(prepared.validations.values()))
    job = pretraining.job(steering, _planned_tokens(prepared, options))
    rate = options.lr or start.default_rate(model, options)
    outcome = train(Setting(job, options, run.world, options.seed), run.path, peak_rate=rate)
    run.note(lr=rate, steps=outcome.steps, device=str(network.device), max_length=prepared.length)
    run.note(exchange=outcome.exchange, overlap=outcome.overlap, processes=run.world.size)
    at_best = run.world.from_first(lambda: _logged_losses(run.path, outcome.best_step))
    by_file = {
        name: at_best if at_best and each is steering else pretraining.losses_on(each)
        for name, each in prepared.validations.items()
    }
    result = PretrainResult(
        **outcome.figures(),
        processes=run.world.size,
        metrics=next(iter(by_file.values())),
        metrics_by_file=by_file if len(by_file) > 1 else None,
        test_metrics=pretraining.losses_on(prepared.test),
        tokens=outcome.tokens,
        tokens_by_objective={name: outcome.tokens_by_task.get(name, 0) for name in mix.trained},
        unigram_entropy=prepared.unigram_entropy,
    )
    if outcome.steps and (idle := [name for name, tokens in result.tokens_by_objective.items() if not tokens]):
        log.warning(f"The run ended before {', '.join(idle)} had a turn. Train for longer.")

    def write() -> PretrainResult:
        trained = network.into(model)
        with run.new_model() as folder:
            trained.save(folder)
        write_card(run, trained, result, None if options.size else options.model)
        run.document(REPORT_FILE, lambda: pretrain_page(result, logged(run.path)))
        return result

    return run.finish(write)


def _logged_losses(out: Path, step: int) -> Metrics:
    """On the steering text, which need not be scored again. Step 0 has none."""
    lines = (line for line in logged(out) if line["step"] == step)
    return {name: value for line in lines for name, value in line.items() if name.endswith("_loss")}


def starting_network(prepared: Prepared, options: PretrainOptions) -> Network:
    model, mix, training = prepared.model, prepared.mix, prepared.training
    tasks = len(mix.scheduled) * options.task_embeddings
    network = Network(model, mix.trained, seed=options.seed, dropout=options.dropout, tasks=tasks)
    if network.new and not options.size:
        parts = (name.removeprefix("heads.").partition(".")[0].replace("language", "mlm") for name in network.new)
        log.info(f"New weights: {', '.join(dict.fromkeys(parts))}")
    start.start_from_frequencies(network, training.passages.part.store.counts)
    if model.manifest.fixed_vectors:
        network.fix_vectors(training.pieces.special)
    return network.to(choose_device(options.device))


def _planned_tokens(prepared: Prepared, options: PretrainOptions) -> int:
    if options.steps is not None or options.minutes:
        return 0
    passages = prepared.training.passages
    epoch = passages.part.tokens + 2 * len(passages.windows.starts)
    epochs = options.epochs or (start.NEW_EPOCHS if options.size else start.ADAPTING_EPOCHS)
    return options.tokens or math.ceil(epochs * epoch)


def _report_groups(mix: Mix, options: PretrainOptions, processes: int) -> None:
    name = max(mix.weights, key=lambda name: rows_together([name]))
    together = rows_together([name])
    rows = options.batch_size + -options.batch_size % together
    if rows > options.batch_size:
        log.warning(f"{name} takes rows in groups of {together}, so its steps have {rows}, not {options.batch_size}.")
    if together > 1 and rows < together * processes:
        log.warning(
            f"Some processes have no group of rows in steps with {name}. Use --batch-size {together * processes}."
        )
