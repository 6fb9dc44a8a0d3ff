"""What `compress` and `build` share: from a trained model to a small model.onnx, measured before and after."""

import logging
from typing import Any

import numpy as np
import torch

from bertsmith.compression.benchmark import Benchmark, BenchmarkData
from bertsmith.compression.budget import Budget
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.compression.distill.data import DistillationData, Teacher
from bertsmith.compression.distill.trainer import Trainer
from bertsmith.compression.output import CompressedModel, MeasuredModel
from bertsmith.compression.prune import calibration
from bertsmith.compression.recipe.schema import Round
from bertsmith.compression.rounds import Decider, Rounds
from bertsmith.compression.search import Replay, Target, ToDrop, ToSpeedup
from bertsmith.compression.setup import CompressionSetup, ModelInputs
from bertsmith.data.batching import Shuffle
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.finetuning.probe import MOST_CLASSES, start_from_probe
from bertsmith.finetuning.start import scale_head, starting_network
from bertsmith.inference.predictor import run as run_network
from bertsmith.model.io.folder import Model
from bertsmith.options import CompressOptions
from bertsmith.runs.folder import RunFolder
from bertsmith.training.device import choose_device
from bertsmith.training.metrics_log import MetricsLog

log = logging.getLogger(__name__)

DEFAULT_MAX_DROP = 1.0


def compress(setup: CompressionSetup, options: CompressOptions, run: RunFolder[Any]) -> CompressedModel | None:
    """All processes train. Only the first measures, and has something to ship."""
    world, device, budget = run.world, choose_device(options.device), Budget(setup.steps, options.minutes)
    lines = MetricsLog(run.path, world)
    if run.verb == "build":
        lines.take_up_file()
    with world.together(patient=True):
        original = MeasuredModel.of(setup.teachers[0], int8=False) if world.first else None
    budget.reserve_as_much_again()
    course = _course(setup, options, original, world, device)

    trains, student = setup.steps != 0, setup.student
    tokens = calibration.TOKENS_BEFORE_TRAINING if trains else calibration.TOKENS
    sample, spare = calibration.divide(student.texts.tokens, options.seed, tokens)
    decider = None
    if original:
        texts = BenchmarkData(student.texts.tokens, course.evaluation.tokens)
        benchmark = Benchmark(original.export, original.texts, texts, options.processor)
        # Training sees every row, and another vocabulary gives the two models other tokens.
        unseen = spare if not trains and student.texts is setup.teachers[0].texts else None
        decider = Decider(_target(setup, options, benchmark, unseen), benchmark)
    trainer = Trainer(course, setup.recipe, options, run.path)
    rounds = Rounds(trainer, decider, budget, calibration.calibration_batches(sample, device), lines)
    kept = rounds.run(_with_head(student, course, options), keeps_first=bool(options.student))
    run.note(distill=course.settings.mode, compress_steps=rounds.progress.steps, processes=world.size)

    return CompressedModel(setup, options, course, original, kept, rounds.progress, lines) if original else None


def _course(
    setup: CompressionSetup,
    options: CompressOptions,
    original: MeasuredModel | None,
    world: World,
    device: torch.device,
) -> DistillationData:
    student = setup.student
    teachers = [
        Teacher(each.model.classifier().requires_grad_(False).to(device), each.texts, each.datasets.validation.tokens)
        for each in setup.teachers
    ]
    first = world.broadcast({"logits": torch.from_numpy(original.export.logits)} if original else {})["logits"]
    others = [run_network(each.network, each.evaluation, spread=world.map) for each in teachers[1:]]
    return DistillationData(
        task=student.datasets.task,
        settings=setup.recipe.distillation,
        training=student.texts,
        labelled=None if student.datasets.training.targets is None else student.datasets.training,
        evaluation=student.datasets.validation,
        teachers=teachers,
        teachers_logits=np.mean([first.numpy(), *others], axis=0),
        pairs=setup.pairs,
        shuffle=Shuffle(len(student.texts.tokens), options.batch_size, options.seed),
        world=world,
    )


def _target(setup: CompressionSetup, options: CompressOptions, benchmark: Benchmark, unseen: Tokens | None) -> Target:
    trains, untaught, datasets = setup.steps != 0, bool(options.student), setup.student.datasets
    narrows = trains and setup.recipe.distillation.mode != "layerwise"
    if options.recipe:
        return Replay(setup.recipe.rounds)
    if options.speedup is not None:
        return ToSpeedup(benchmark, trains, untaught, narrows, options.speedup)
    if not options.seeks_drop:
        return Replay([Round(simulate_int8=True)])
    points, rows = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop, len(datasets.validation.tokens)
    if rows * points / 100 < 3:  # the rule of three: n rows without a loss leave room for 3 / n
        log.warning(
            f"{rows:,} evaluation rows are too few to show a drop of {points:g} point{'s' * (points != 1)}. "
            "Read the interval below the result, or give a larger --eval."
        )
    original, student = setup.teachers[0].rare, setup.student.rare
    rare = (original, student) if original and student else None
    judge = AccuracyConstraint(datasets.task, benchmark.before, datasets.validation, unseen, points / 100, rare)
    return ToDrop(benchmark, trains, untaught, narrows, judge)


def _with_head(student: ModelInputs, course: DistillationData, options: CompressOptions) -> Model:
    """A student that lacks a head gets one as in fine-tuning."""
    model, task_head = student.model, course.task_head
    if "head.weight" in model.weights:
        return model
    network = starting_network(model, task_head, seed=options.seed).to(choose_device(options.device))
    if course.labelled and course.evaluation.targets is not None and len(course.task.labels) <= MOST_CLASSES:
        new_pooler, data = "pooler.weight" not in model.weights, (course.labelled, course.evaluation)
        start_from_probe(network, task_head, *data, course.world, new_pooler=new_pooler, seed=options.seed)
    scale_head(network, task_head.unit)
    return model.holding(network)
