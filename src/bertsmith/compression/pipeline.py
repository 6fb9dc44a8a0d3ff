"""Compression, from a trained model to a small one that has been measured beside it."""

import logging
from dataclasses import replace
from typing import Any

from bertsmith.compression.baseline import measure_baseline
from bertsmith.compression.budget import Budget
from bertsmith.compression.embedding.search import EmbedderSearch, with_index
from bertsmith.compression.output import CompressedModel, MeasuredModel
from bertsmith.compression.progress import SearchResult
from bertsmith.compression.prune.pipeline import prune
from bertsmith.compression.recipe.schema import UNPRUNED, Recipe
from bertsmith.compression.setup import CompressionSetup, ModelInputs
from bertsmith.compression.student.search import StudentSearch
from bertsmith.distributed.world import ALONE
from bertsmith.options import CompressOptions
from bertsmith.runs.folder import RunFolder
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)


def compress(setup: CompressionSetup, options: CompressOptions, run: RunFolder[Any]) -> CompressedModel | None:
    """Measure the original, train students, prune the encoder where that pays, and choose what to ship.

    All processes take part in pruning. Only the first measures, trains students, and has something to ship.
    """
    world, budget = run.world, Budget(setup.steps, options.minutes)
    # Distillation's temperatures and learning rates suit the logits that training left, so calibration is undone.
    first, scale = setup.teachers[0], setup.teachers[0].model.manifest.logit_scale
    setup = replace(setup, teachers=[replace(first, model=first.model.with_logit_scale(1)), *setup.teachers[1:]])
    with world.share_errors(no_timeout=True):
        original = _measure_original(setup.teachers[0], scale) if world.first else None
        budget.reserve_as_much_again()
        baseline = measure_baseline(setup.files, original.datasets) if original else None
    if embeds := bool(first.model.manifest.embedding):
        setup, original = with_index(setup, original, world)

    search, pruning, lines = None, "search", MetricsLog(run.path, ALONE)
    if run.verb == "build" and world.first:
        lines.continue_file()
    if setup.method != "prune":
        with world.share_errors(no_timeout=True):
            if original:
                search = (EmbedderSearch if embeds else StudentSearch)(setup, options, original, budget, run.path)
                pruning = search.train_students(lines)
        pruning = world.broadcast({"pruning": pruning})["pruning"]

    pruned = None
    if pruning != "none":
        pruned = prune(setup, options, original, budget, run, lines := lines.shared(world), once=pruning == "once")

    with world.share_errors(no_timeout=True):
        result = search.choose(pruned) if search else pruned
    if not (original and result):
        return None
    if not search:
        result = _check_pruned(result, setup, options)
    run.note(compress_steps=result.steps, processes=world.size)
    return CompressedModel(setup, options, original, result, baseline, lines)


def _measure_original(inputs: ModelInputs, scale: float) -> MeasuredModel:
    log.info("Exporting and scoring the original")
    return MeasuredModel.of(inputs, inputs.benchmark_data.export(inputs.model.classifier(), int8=False), scale)


def _check_pruned(result: SearchResult, setup: CompressionSetup, options: CompressOptions) -> SearchResult:
    """Say so if no candidate was good enough. Unless the user has chosen what to do, a slower one is not either."""
    if not result.encoder:
        least = "int8 and --vocab-size" if setup.recipe.vocab_size else "int8"
        log.warning(f"Even {least} alone may lose more than --max-drop allows, so the model stays whole and in fp32.")
        return result
    before, after = result.throughputs
    if after >= before or options.method != "auto" or options.recipe or options.student or options.vocab_size:
        return result
    log.warning("Nothing that was tried is faster than the original here, so the model stays whole and in fp32.")
    return replace(result, encoder=None, recipe=Recipe(rounds=UNPRUNED), throughputs=(before, before))
