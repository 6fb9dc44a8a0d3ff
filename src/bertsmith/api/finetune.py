"""bertsmith finetune"""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.api.verb import verb
from bertsmith.data.coverage import sample_words
from bertsmith.data.cuts import check_single
from bertsmith.data.examples import Examples
from bertsmith.data.formats.header import shown
from bertsmith.data.formats.table import counted
from bertsmith.data.schema.opening import Known
from bertsmith.data.segmentation import Segmentation
from bertsmith.data.words import are_characters
from bertsmith.finetuning.datasets import Files, Sets, with_length
from bertsmith.finetuning.job import Evaluator, Standing, supervised_job
from bertsmith.finetuning.probe import MOST_CLASSES, rescale_if_far_off, start_from_probe
from bertsmith.finetuning.start import default_epochs, default_rate, scale_head, starting_network
from bertsmith.finetuning.start_model import check_ids_are_named, check_readable, with_default_model
from bertsmith.inference.manifest import read_manifest
from bertsmith.kernels.attention import send
from bertsmith.model.io.folder import MODEL_FILES, Model, open_model
from bertsmith.options import FinetuneOptions
from bertsmith.report.training_pages import finetune_page
from bertsmith.report.wording import NO_BETTER_THAN_CONSTANT
from bertsmith.results import FinetuneResult
from bertsmith.runs.cards import write_card
from bertsmith.runs.folder import DOCUMENTS, NEW_RUN, REPORT_FILE, RunFolder
from bertsmith.runs.run import in_parallel
from bertsmith.tasks.head import Objective
from bertsmith.tasks.lookup import TASKS
from bertsmith.training.device import choose_device, choose_dtype
from bertsmith.training.loop import train
from bertsmith.training.metrics_log import METRICS_FILE, logged
from bertsmith.training.updates import Setting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    model: Model
    result: FinetuneResult
    answers: np.ndarray  # on the steering rows, condensed

    def save(self, run: RunFolder[Any], options: FinetuneOptions) -> None:
        with run.new_model() as folder:
            self.model.save(folder)
        write_card(run, self.model, self.result, None if options.from_scratch else options.model)


@verb(FinetuneOptions)
def finetune(options: FinetuneOptions) -> FinetuneResult:
    outputs = [*MODEL_FILES, METRICS_FILE, *DOCUMENTS]
    return in_parallel("finetune", options, FinetuneResult, outputs, read_files, prepare, _finetune, with_default_model)


def _finetune(prepared: tuple[Model, Sets], options: FinetuneOptions, run: RunFolder[FinetuneResult]) -> FinetuneResult:
    model, sets = prepared
    tuned = tune(model, sets, options, run)

    def page() -> str:
        findings = sets.findings(tuned.answers, quoting=options.report_examples)
        return finetune_page(tuned.result, logged(run.path), findings)

    def write() -> FinetuneResult:
        tuned.save(run, options)
        run.document(REPORT_FILE, page)
        return tuned.result

    return run.finish(write)


def read_files(options: FinetuneOptions) -> Files:
    return Files.read(options, Known(classes=_earlier_classes(options)), labelled="all")


def _earlier_classes(options: FinetuneOptions) -> list[str]:
    """Labels that a classifier in --out or --model has as its classes stay classes, even if they look like lists."""
    if options.task or options.new_head:
        return []
    replaces = options.overwrite or Path(options.out, NEW_RUN).exists()
    folders = [Path(each) for each in (options.model, None if replaces else options.out) if each]
    manifests = (read_manifest(folder) for folder in folders if (folder / "config.json").exists())
    return [label for each in manifests if each and each.task == "classification" for label in each.labels]


def prepare(files: Files, options: FinetuneOptions) -> tuple[Model, Sets]:
    """The start model, set up for the data's task and labels, and the data as that model reads it."""
    data = files.data
    choose_dtype(options.precision, choose_device(options.device))
    if options.split_text:
        check_single(data)
    labels = TASKS[data.task].new_labels(data)
    files.report_repeats()
    assert options.model
    start = open_model(options.model, with_weights=not options.from_scratch)
    check_readable(start, data.source, sample_words(data.texts))
    if not start.is_plain:
        log.info(f"{start.name} is stored packed. It trains, and is saved, as plain floats.")
    model = _with_head(start.plain(), data, labels, options)

    if options.from_scratch:
        model = replace(model, manifest=replace(model.manifest, held_out=None, trained_texts=None))
    files.warn_if_trained_on(model)
    manifest = replace(
        model.manifest,
        columns=data.columns,
        by_character=data.task == "tagging" and are_characters(data.texts),
        segmentation=Segmentation.learn(data.texts) if data.task == "tagging" else None,
        split_text=bool(options.split_text),
        layout=options.layout,
        separator=options.separator,
    )
    model = with_length(replace(model, manifest=manifest), options.max_length)
    outputs = "" if data.task == "regression" else f" with {len(manifest.labels):,} labels"
    log.info(f"Task: {data.task} of {counted(len(data.texts), 'row')}{outputs}, from {model.name}")
    sets = Sets.encode(files, model, options.layout, options.seed)
    if sets.split.unseen is False:
        log.warning(
            f"{model.name} was trained on nearly all rows of {data.source}, so the scores will be too high. "
            "Give --eval with rows that it has not seen."
        )
    model = replace(model, manifest=sets.record_training(model.manifest, files))
    if options.split_text:
        sets = sets.with_more_cuts(data, model.tokenizer, options.split_text, options.seed)
    return model, sets


def _with_head(model: Model, data: Examples, labels: list[str], options: FinetuneOptions) -> Model:
    """It keeps its own head only if that was trained for the same task and labels."""
    own = model.manifest
    if not options.new_head:
        check_ids_are_named(model, data, labels)
    if options.new_head or not own.labels or own.task != data.task or not own.its_task().fits(data):
        return model.for_task(data.task, labels, keep_head=False)
    level = logging.INFO if set(labels) == set(own.labels) or data.task == "regression" else logging.WARNING
    log.log(level, f"{model.name} keeps its head and its labels, {shown(own.labels, 5)}. For others, add --new-head.")
    return model.for_task(data.task, own.labels, keep_head=True)


def tune(model: Model, sets: Sets, options: FinetuneOptions, run: RunFolder[Any]) -> Tuned:
    device, objective = choose_device(options.device), Objective.of(sets.task, sets.training, options.label_smoothing)
    network = starting_network(model, objective, options).to(device)
    run.start()

    new = list(dict.fromkeys(name.partition(".")[0] for name in network.state_dict() if name not in model.weights))
    if new:
        log.info(f"New weights: {', '.join(new)}")
    probes = bool(new) and options.head_init == "probe" and not options.from_scratch
    if probes and len(sets.task.labels) > MOST_CLASSES:
        log.warning(f"A probe is too slow for more than {MOST_CLASSES:,} labels, so the head starts at random.")
        probes = False

    dtype = choose_dtype(options.precision, device, network.spec.hidden_size)

    def probe() -> Standing | None:
        if probes:
            data = sets.training, sets.steering
            return start_from_probe(
                network, objective, *data, run.world, new_pooler="pooler" in new, seed=options.seed, dtype=dtype
            )
        if not new and sets.task.name == "regression":
            rescale_if_far_off(network, objective, sets.training, options.seed)
        return None

    evaluator = Evaluator(network, objective, sets.steering, run.world)
    job = supervised_job(network, objective, sets.training, evaluator, options, run.world, probe)
    rate = options.lr or default_rate(network.spec.hidden_size, options.exchange, random_head=bool(new) and not probes)
    epochs = partial(default_epochs, job.steps_per_epoch)
    outcome = train(Setting(job, options, run.world, options.seed), run.path, peak_rate=rate, epochs=epochs)
    answers, bias = evaluator.best_answers()
    scale_head(network, objective.unit)
    network.head.bias.detach().add_(send(bias, device))
    run.note(
        task=sets.task.name, lr=rate, steps=outcome.steps, device=str(device), max_length=model.manifest.max_length
    )
    run.note(exchange=outcome.exchange, overlap=outcome.overlap, processes=run.world.size)
    run.note(precision=str(dtype).removeprefix("torch."))
    scores = sets.scores(network, answers, run.world)
    result = FinetuneResult(**outcome.figures(), processes=run.world.size, **scores)
    if not result.beats_constant:
        log.warning(NO_BETTER_THAN_CONSTANT)
    return Tuned(model.holding(network), result, answers)
