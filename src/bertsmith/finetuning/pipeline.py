"""Fine-tuning, from the files to a trained model: `read_files`, `prepare`, `finetune`."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith import __version__
from bertsmith.choices import Location
from bertsmith.data.coverage import check_readable, sample_words
from bertsmith.data.cuts import check_single
from bertsmith.data.examples import Examples
from bertsmith.data.formats.header import quote_names
from bertsmith.data.schema.class_ids import read_descriptions
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.finetuning.calibration import after_bias, calibrate
from bertsmith.finetuning.datasets import DataFiles, Datasets, fit_windows, with_length, with_windows
from bertsmith.finetuning.few_labels.inputs import cross_validation, has_few_labels, with_enough_folds, with_other_texts
from bertsmith.finetuning.few_labels.pipeline import train_on_few_labels
from bertsmith.finetuning.few_labels.pooling import with_mean_pooling
from bertsmith.finetuning.job import Answers, Baseline, Evaluator, supervised_job
from bertsmith.finetuning.probe import (
    MAX_PROBE_CLASSES,
    lacks_classes,
    rescale_if_far_off,
    start_from_probe,
    start_new_classes,
)
from bertsmith.finetuning.start import (
    HeadStart,
    default_beta1,
    default_epochs,
    default_lr,
    default_lr_factors,
    scale_head,
    starting_network,
    supervised_lr,
)
from bertsmith.finetuning.start_model import check_ids_are_named, grown_labels, lone_new_class
from bertsmith.inference.manifest import read_manifest
from bertsmith.inference.ranking import as_ranker, can_rerank
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import BuildOptions, FinetuneOptions
from bertsmith.registry import TASKS, LabelKind, ranks
from bertsmith.report.training_pages import finetune_page
from bertsmith.report.wording import NO_BETTER_THAN_CONSTANT
from bertsmith.results import FinetuneResult
from bertsmith.runs.cards import write_with_card
from bertsmith.runs.folder import NEW_RUN, REPORT_FILE, RunFolder
from bertsmith.tasks.base import task_class
from bertsmith.tasks.head import TaskHead, make_head
from bertsmith.training.device import choose_device, choose_dtype
from bertsmith.training.loop import train
from bertsmith.training.metrics_log import read_metrics
from bertsmith.training.updates import TrainingSetup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinetunedModel:
    """A fine-tuned model, with what its report and a following compression need."""

    model: Model
    result: FinetuneResult
    datasets: Datasets
    predictions: np.ndarray  # on the validation rows
    options: FinetuneOptions
    test_predictions: np.ndarray | None

    @property
    def base(self) -> Location | None:
        return None if self.options.from_scratch else self.options.model

    def write(self, run: RunFolder[Any]) -> FinetuneResult:
        """Save the model, its card and the report in the run's folder."""
        write_with_card(run, self.model, self.result, self.base)
        run.document(REPORT_FILE, partial(self._page, run.path))
        return self.result

    def _page(self, folder: Path) -> str:
        quoting = self.options.report_examples
        findings = self.datasets.findings(self.predictions, self.test_predictions, quoting=quoting)
        return finetune_page(self.result, read_metrics(folder), findings)


def read_files(options: FinetuneOptions) -> DataFiles:
    """Read DATA, --eval and --test, which must have labels, and --unlabelled. With --classes, DATA needs none."""
    described = read_descriptions(options.classes, options.encoding) if options.classes else {}
    schema = Schema(classes=_earlier_classes(options))
    files = DataFiles.read(options, schema, labelled="others" if described else "all", named=list(described))
    data = files.data
    files = replace(files, descriptions=described)
    return files.with_unlabelled(options, Schema(data.columns, data.task, layout=options.layout))


def _earlier_classes(options: FinetuneOptions) -> list[str]:
    """Name the classes of a classifier in --out or --model, which stay classes even if they look like lists."""
    if options.task or options.new_head:
        return []
    replaces = options.overwrite or Path(options.out, NEW_RUN).exists()
    folders = [Path(each) for each in (options.model, None if replaces else options.out) if each]
    manifests = (read_manifest(folder) for folder in folders if (folder / "config.json").exists())
    return [label for each in manifests if each and TASKS[each.task] is LabelKind.CLASS for label in each.labels]


def prepare(files: DataFiles, options: FinetuneOptions, started_by: str = __version__) -> tuple[Model, Datasets]:
    """Open the start model, set it up for the data's task and labels, and tokenize the data for it."""
    data, task = files.data, task_class(files.data.task)
    if options.split_text:
        check_single(data)
    assert options.model
    labels = list(files.descriptions) if data.labels is None else lone_new_class(data, options) or task.new_labels(data)
    files.report_repeats()
    start = open_model(options.model, with_weights=not options.from_scratch)
    if options.freeze > (layers := len(start.config.spec.heads)):
        raise InputError(f"--freeze {options.freeze}: {start.name} has only {layers} layers.")
    check_readable(start.name, start.tokenizer, data.source, sample_words(data.texts))
    if not start.is_plain:
        log.info(f"{start.name} is stored packed. It trains, and is saved, as plain floats.")
    model = _with_head(start.plain(), data, labels, options, may_grow=started_by != "0.1.0")
    if few := started_by != "0.1.0" and has_few_labels(model, files, options):
        model = with_mean_pooling(model)
    elif options.unlabelled and not isinstance(options, BuildOptions):
        log.warning("--unlabelled is not used: it helps a new classifier with few labels, and in build the student.")

    if options.from_scratch:
        model = replace(model, manifest=replace(model.manifest, held_out=None, trained_texts=None))
    files.warn_if_trained_on(model)
    manifest = replace(
        model.manifest,
        columns=data.columns,
        **task.learn_settings(data),
        split_text=bool(options.split_text),
        layout=options.layout,
        separator=options.separator,
    )
    set_length = with_length if started_by == "0.1.0" else with_windows  # a run that began on cut rows ends on them
    model = set_length(replace(model, manifest=manifest), options.max_length)
    outputs = f" with {len(manifest.labels):,} labels" if task.has_classes else ""
    log.info(f"Task: {data.task} of {data.counted}{outputs}, from {model.name}")
    split = cross_validation(model, files, options) if few else files.earlier_split(model, options.seed, started_by)
    datasets = Datasets.encode(files, model, options.layout, split or options.seed)
    if few:
        datasets = with_other_texts(with_enough_folds(datasets, options), model, files, options)
    if isinstance(options, BuildOptions) and _would_forget(model, datasets):
        raise InputError(
            f"{data.source} lacks some classes of {model.name}, which a smaller model would forget. Add rows of "
            "those, or run finetune, and then compress with texts of every class."
        )
    if datasets.split.unseen is False:
        log.warning(
            f"{model.name} was trained on nearly all rows of {data.source}, so the scores will be too high. "
            "Give --eval with rows that it has not seen."
        )
    model = replace(model, manifest=datasets.record_training(model.manifest, files))
    model = fit_windows(model, datasets.training.tokens.lengths)
    if options.split_text:
        datasets = datasets.augment_with_cuts(data, model.tokenizer, options.split_text, options.seed)
    return model, datasets


def _with_head(model: Model, data: Examples, labels: list[str], options: FinetuneOptions, *, may_grow: bool) -> Model:
    """Give the model a head. It keeps its own if that was trained for the same task, and knows enough of the labels."""
    if ranks(data.task) and can_rerank(model.manifest):
        model = replace(model, manifest=as_ranker(model.manifest, model.name))
    manifest = model.manifest
    if data.labels is None:
        return model.for_task(data.task, labels, keep_head=False)
    if not options.new_head:
        check_ids_are_named(model, data, labels)
        if may_grow and (grown := grown_labels(model, data, labels)):
            added = quote_names(grown[len(manifest.labels) :], 5)
            log.info(f"{model.name} keeps its head and its labels, and gains {added}. To start anew, add --new-head.")
            return model.for_task(data.task, grown, keep_head=True)
    if options.new_head or not manifest.labels or manifest.task != data.task or not manifest.make_task().fits(data):
        return model.for_task(data.task, labels, keep_head=False)
    level = (
        logging.INFO if set(labels) == set(manifest.labels) or not manifest.make_task().has_classes else logging.WARNING
    )
    log.log(
        level,
        f"{model.name} keeps its head and its labels, {quote_names(manifest.labels, 5)}. For others, add --new-head.",
    )
    return model.for_task(data.task, manifest.labels, keep_head=True)


def build_network(model: Model, task_head: TaskHead, options: FinetuneOptions) -> Classifier:
    """Build the network to train, on the chosen device."""
    network = starting_network(
        model,
        task_head,
        seed=options.seed,
        dropout=options.dropout,
        freeze=options.freeze,
        from_scratch=options.from_scratch,
    )
    return network.to(choose_device(options.device))


def _would_forget(model: Model, datasets: Datasets) -> bool:
    """Tell whether the head gains classes from rows that lack some of its own."""
    grows = 0 < len(model.weights.get("head.bias", ())) < len(datasets.task.labels)
    return grows and lacks_classes(datasets.task, datasets.training)


def _no_epochs(_: float | None) -> float:
    log.warning(
        "DATA lacks some of the model's classes, which training would forget, so by default only the new ones are "
        "fitted. Its rows cannot score the others. For a better model, add a few rows of every class."
    )
    return 0


def finetune(model: Model, datasets: Datasets, options: FinetuneOptions, run: RunFolder[Any]) -> FinetunedModel:
    """Start the head from a linear probe, train all weights, and keep those that score best."""
    device = choose_device(options.device)
    task_head = make_head(datasets.task, datasets.training, options.label_smoothing)
    network = build_network(model.with_logit_scale(1), task_head, options)
    training = datasets.out_of_scope.added_to(datasets.training) if datasets.out_of_scope else datasets.training

    new_modules = list(
        dict.fromkeys(name.partition(".")[0] for name in network.state_dict() if name not in model.weights)
    )
    if new_modules:
        log.info(f"New weights: {', '.join(new_modules)}")
    use_probe = bool(new_modules) and options.head_init == "probe" and not options.from_scratch
    if use_probe and len(datasets.task.labels) > MAX_PROBE_CLASSES:
        log.warning(f"A probe is too slow for more than {MAX_PROBE_CLASSES:,} labels, so the head starts at random.")
        use_probe = False

    dtype = choose_dtype(options.precision, device, network.spec.hidden_size)
    known = len(model.weights.get("head.bias", ()))
    grows, would_forget = 0 < known < network.outputs, _would_forget(model, datasets)

    def probe() -> Baseline | None:
        if use_probe:
            data = training, datasets.validation
            return start_from_probe(
                network, task_head, *data, run.world, new_pooler="pooler" in new_modules, seed=options.seed, dtype=dtype
            )
        if grows:
            start_new_classes(network, task_head, datasets.training, known, run.world, options.seed)
        if not (new_modules or datasets.task.has_classes or datasets.task.listwise):
            rescale_if_far_off(network, task_head, datasets.training, options.seed)
        return None

    width = network.spec.hidden_size
    head: HeadStart = "probe" if use_probe else "random" if new_modules else "trained"
    if datasets.few_labels:
        lr = options.lr or default_lr(width, options.exchange, random_head=head == "random")
        outcome, out_of_fold = train_on_few_labels(network, training, datasets, options, run, lr)
        answers = Answers.of(datasets.task, out_of_fold, datasets.validation)
    else:
        evaluator = Evaluator(network, task_head, datasets.validation, run.world)
        job = supervised_job(network, task_head, training, evaluator, options, run.world, probe)
        epochs = _no_epochs if would_forget else partial(default_epochs, job.steps_per_epoch)
        lr = options.lr or supervised_lr(width, options.exchange, run.world, head)
        setup = TrainingSetup(job, options, run.world, options.seed, default_beta1)
        if not (options.lr or options.from_scratch):
            setup = replace(setup, lr_factors=partial(default_lr_factors, head))
        outcome = train(setup, run.path, peak_lr=lr, epochs=epochs)
        answers = evaluator.best_answers()
    _, bias, logits = answers
    scale_head(network, task_head.unit)
    network.head.bias.detach().add_(send(bias, device))
    model = after_bias(model, bias, trained=bool(outcome.best_step))
    one_sided = would_forget and lacks_classes(datasets.task, datasets.validation)
    model, datasets, predictions = calibrate(
        model, network, datasets, options.min_precision, run.world, logits, lacks_classes=one_sided
    )
    run.note(
        task=datasets.task.name, lr=lr, steps=outcome.steps, device=str(device), max_length=model.manifest.max_length
    )
    run.note(exchange=outcome.exchange, overlap=outcome.overlap, processes=run.world.size)
    run.note(precision=str(dtype).removeprefix("torch."))
    test_predictions = datasets.predict_test(network, run.world)
    scores = datasets.scores(network, predictions, run.world, test_predictions)
    result = FinetuneResult(**outcome.figures(), processes=run.world.size, folds=len(datasets.folds), **scores)
    if not result.beats_constant:
        log.warning(NO_BETTER_THAN_CONSTANT)
    return FinetunedModel(model, result, datasets, predictions, options, test_predictions)
