"""Pruning an encoder in rounds, each of which prunes, distils and is measured."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bertsmith.compression.benchmark import Benchmark, BenchmarkData
from bertsmith.compression.budget import Budget
from bertsmith.compression.constraint import AccuracyConstraint, max_drop, warn_of_few_rows
from bertsmith.compression.distill.data import DistillationData, Teacher
from bertsmith.compression.distill.trainer import DistillationTrainer
from bertsmith.compression.output import MeasuredModel
from bertsmith.compression.progress import SearchResult
from bertsmith.compression.prune import calibration
from bertsmith.compression.recipe.schema import UNPRUNED, Recipe, Round
from bertsmith.compression.rounds import Rounds
from bertsmith.compression.search import Replay, Target, ToDrop, ToShare, ToSpeedup
from bertsmith.compression.setup import CompressionSetup, ModelInputs
from bertsmith.data.documents import SplitRows
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.finetuning.probe import MAX_PROBE_CLASSES, start_from_probe
from bertsmith.finetuning.start import scale_head, starting_network
from bertsmith.inference.predictor import run as run_network
from bertsmith.model.io.folder import Model
from bertsmith.options import CompressOptions
from bertsmith.runs.folder import RunFolder
from bertsmith.tasks.base import Dataset, task_wording
from bertsmith.training.device import choose_device
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)

# What one round leaves of the time of a cascade's encoder, and the most steps that it takes by default.
SECOND_STAGE_SHARE, SECOND_STAGE_STEPS = 0.4, 400
LONGEST_DISTILLED = 8192  # tokens of a row, all of whose activations a step keeps


def prune(
    setup: CompressionSetup,
    options: CompressOptions,
    original: MeasuredModel | None,
    budget: Budget,
    run: RunFolder[Any],
    lines: MetricsLog,
    *,
    once: bool = False,
) -> SearchResult:
    """Prune and distil the encoder. All processes train; only the first has the `original`, proposes and measures."""
    device, student, trains = choose_device(options.device), setup.student, setup.steps != 0
    data = _distillation_data(setup, options, original, run.world, device)
    tokens = calibration.TOKENS_BEFORE_TRAINING if trains else calibration.TOKENS
    sample, spare = calibration.split_calibration(
        student.texts.tokens, options.seed, tokens, student.model.manifest.windows
    )
    if once and options.steps is None and not options.epochs:
        budget.limit_steps(SECOND_STAGE_STEPS)
    target = benchmark = None
    if original:
        texts = BenchmarkData(student.texts.tokens, data.evaluation.tokens)
        benchmark = Benchmark(original.export, original.texts, texts, options.processor)
        # Training sees every row, and another vocabulary gives the two models other tokens.
        unseen = spare if not trains and student.texts is setup.teachers[0].texts else None
        target = _target(setup, options, benchmark, unseen, once)
    trainer = DistillationTrainer(data, setup.recipe, options, run.path)
    rounds = Rounds(trainer, target, benchmark, budget, calibration.calibration_batches(sample, device), lines)
    kept = rounds.run(_with_head(student, data, options), keeps_first=bool(options.student))
    run.note(distill=data.settings.mode)

    progress = rounds.progress
    result = SearchResult(
        None, Recipe(rounds=UNPRUNED), tuple(progress.candidates), progress.steps, progress.train_seconds
    )
    if not kept:
        return result
    return replace(
        result,
        encoder=kept.model,
        recipe=replace(setup.recipe, rounds=tuple(progress.kept.values())),
        within_drop=all(progress.candidates[number - 1].accepted is not False for number in progress.kept),
        throughputs=progress.throughputs,  # the kept candidate's file had the same bytes
        uncleaned_logits=kept.uncleaned_logits,
    )


def _distillation_data(
    setup: CompressionSetup,
    options: CompressOptions,
    original: MeasuredModel | None,
    world: World,
    device: torch.device,
) -> DistillationData:
    student, training = setup.student, _distilled_rows(setup, setup.student)
    teachers = [
        Teacher(
            each.model.classifier().requires_grad_(False).to(device),
            _distilled_rows(setup, each),
            each.datasets.validation.tokens,
        )
        for each in setup.teachers
    ]
    first = world.broadcast({"logits": torch.from_numpy(original.export.logits)} if original else {})["logits"]
    others = [run_network(each.network, each.evaluation, batch_map=world.map) for each in teachers[1:]]
    return DistillationData(
        task=student.datasets.task,
        settings=setup.recipe.distillation,
        training=training,
        labelled=None if student.datasets.training.targets is None else student.datasets.training,
        evaluation=student.datasets.validation,
        teachers=teachers,
        teacher_logits=np.mean([first.numpy(), *others], axis=0),
        pairs=setup.pairs,
        shuffle=student.datasets.task.shuffle(
            training, student.rows_per_step(options.batch_size), options.seed, student.datasets.training
        ),
        world=world,
    )


def _distilled_rows(setup: CompressionSetup, inputs: ModelInputs) -> Dataset:
    """Divide the longest documents, unless a label or another model's tokens fit only the whole of one."""
    settings, texts, windows = setup.recipe.distillation, inputs.texts, inputs.model.manifest.windows
    uses_labels = settings.mode == "none" or np.any(settings.hard_weight)
    if not windows or uses_labels or not all(map(setup.student.is_aligned_with, setup.teachers)):
        return texts
    parts = SplitRows.of(texts.tokens, replace(windows, size=max(windows.size, LONGEST_DISTILLED)))
    return Dataset(parts.windows, texts.example_ids.repeat(parts.counts), None)


def _target(
    setup: CompressionSetup, options: CompressOptions, benchmark: Benchmark, unseen: Tokens | None, once: bool
) -> Target:
    trains, new_student, datasets = setup.steps != 0, bool(options.student), setup.student.datasets
    narrows = trains and setup.recipe.distillation.mode != "layerwise"
    narrows &= not setup.student.model.manifest.embedding  # its hidden dimensions are those of its vectors
    if once:
        return ToShare(benchmark, trains, new_student, narrows, SECOND_STAGE_SHARE)
    if options.recipe:
        return Replay(setup.recipe.rounds)
    if options.speedup is not None:
        return ToSpeedup(benchmark, trains, new_student, narrows, options.speedup)
    if not options.targets_max_drop:
        return Replay([Round(simulate_int8=True)])
    if not setup.student.model.manifest.embedding:  # whose rows are documents too, and whose inputs have warned
        warn_of_few_rows(options, len(datasets.validation.example_ends), task_wording(datasets.task.name).examples)
    original, student = setup.teachers[0].rare, setup.student.rare
    rare = (original, student) if original and student else None
    constraint = AccuracyConstraint(
        datasets.task, benchmark.before, datasets.validation, unseen, max_drop(options), rare
    )
    return ToDrop(benchmark, trains, new_student, narrows, constraint)


def _with_head(student: ModelInputs, data: DistillationData, options: CompressOptions) -> Model:
    """Give a student that lacks a head a new one, as fine-tuning does."""
    model, task_head = student.model, data.task_head
    if "head.weight" in model.weights or model.manifest.embedding:
        return model
    network = starting_network(model, task_head, seed=options.seed).to(choose_device(options.device))
    if data.labelled and data.evaluation.targets is not None and len(data.task.labels) <= MAX_PROBE_CLASSES:
        new_pooler = "pooler.weight" not in model.weights
        start_from_probe(
            network, task_head, data.labelled, data.evaluation, data.world, new_pooler=new_pooler, seed=options.seed
        )
    scale_head(network, task_head.unit)
    return model.holding(network)
