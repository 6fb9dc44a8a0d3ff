"""Reads, splits and tokenizes DATA, --eval and --test."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import chain
from typing import Any, Literal

import numpy as np
from tokenizers import Tokenizer

from bertsmith.choices import LayoutName
from bertsmith.data.cuts import random_cuts
from bertsmith.data.documents import SHORT_WINDOW, Windows
from bertsmith.data.examples import Examples, Text, read_examples, stream_texts
from bertsmith.data.formats.table import SourceLines, format_count
from bertsmith.data.repeats import Repeats, TrainedTexts, report_repeats, text_hashes
from bertsmith.data.schema.opening import Schema
from bertsmith.data.splits import (
    HeldOut,
    assign_folds,
    fingerprint,
    group_copies,
    hold_out,
    migrate_held_out,
    oversampling_counts,
    rare_classes,
)
from bertsmith.data.tokens import Tokens, limit_length, tokenize
from bertsmith.distributed.world import ALONE, World
from bertsmith.errors import InputError
from bertsmith.finetuning.out_of_scope import OutOfScope, read_out_of_scope
from bertsmith.flags import as_list
from bertsmith.inference.manifest import Manifest, trained_rows
from bertsmith.inference.predictor import Runnable, run
from bertsmith.model.io.folder import Model
from bertsmith.options import CheckOptions, CompressOptions, FinetuneOptions
from bertsmith.registry import ranks
from bertsmith.report.scores.findings import Findings, Quote
from bertsmith.results import Metrics
from bertsmith.retrieval.beir import for_validation
from bertsmith.tasks.base import Dataset, Task, task_class, task_wording
from bertsmith.tasks.comparison import score_interval
from bertsmith.tasks.ranking.reading import read_candidates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFiles:
    """The examples of DATA, --eval and --test, as text."""

    data: Examples
    evaluations: dict[str, Examples]
    test: Examples | None
    _: KW_ONLY
    descriptions: Mapping[str, str] = field(default_factory=dict)  # by name, of every class in --classes
    unlabelled: Sequence[Text] = ()
    out_of_scope: list[Text] = field(default_factory=list)

    @staticmethod
    def read(
        options: FinetuneOptions | CompressOptions | CheckOptions,
        schema: Schema | None = None,
        *,
        labelled: Literal["all", "others", "none"] = "none",
        named: Sequence[str] = (),
    ) -> "DataFiles":
        """Read all files with DATA's schema. `labelled` says which of them are refused without labels.

        `named` are the classes of a DATA that has no labels.
        """
        schema = schema or Schema()
        if ranks(schema.task or options.task):
            data = read_candidates(options.data, options, schema, training=True, require_labels=labelled != "others")
            evaluations = {
                path: read_candidates(for_validation(path), options, schema) for path in as_list(options.eval)
            }
            return DataFiles(
                data, evaluations, read_candidates(options.test, options, schema) if options.test else None
            )
        data = read_examples(options.data, options, schema, require_labels=labelled == "all")
        if not schema.task:
            classes = list(set(task_class(data.task).classes(data))) if data.labels else list(named)
            schema = Schema(data.columns, data.task if data.labels or classes else None, classes)
            if data.labels and (options.eval or options.test):  # their texts are split into words as DATA's were
                learned = task_class(data.task).learn_settings(data)
                schema = replace(schema, segmentation=learned["segmentation"], by_character=learned["by_character"])
        elif data.labels is not None:
            schema = replace(schema, columns=data.columns)

        def read_other(path: Any) -> Examples:
            return read_examples(path, options, schema, require_labels=labelled != "none")

        evaluations = {path: read_other(path) for path in as_list(options.eval)}
        files = DataFiles(data, evaluations, read_other(options.test) if options.test else None)
        if isinstance(options, CheckOptions):
            return files
        texts = read_out_of_scope(options, schema.task or data.task, data, files.others.values())
        return replace(files, out_of_scope=texts)

    def with_unlabelled(self, options: FinetuneOptions | CompressOptions, schema: Schema) -> "DataFiles":
        """Read --unlabelled, if it is given."""
        if not options.unlabelled or self.unlabelled:
            return self
        rows = stream_texts(options.unlabelled, replace(options, text=(), label=None), schema)
        if not (texts := [row for row in rows if any(row)]):
            raise InputError(f"--unlabelled {options.unlabelled} holds no text. Leave it out.")
        return replace(self, unlabelled=task_class(self.data.task).examples_of(texts))

    @property
    def others(self) -> dict[str, Examples]:
        """The --eval and --test files, by name."""
        return self.evaluations | ({self.test.source: self.test} if self.test else {})

    def report_repeats(self) -> Repeats:
        return report_repeats(self.data, self.others)

    def fingerprints(self) -> dict[str, Any]:
        """Hash each file's examples, so that a resumed run can tell whether they changed."""

        def digest(examples: Examples) -> str:
            described = examples is self.data and (not examples.labels or any(self.descriptions.values()))
            classes = self.descriptions.items() if described else ()
            return fingerprint([*examples.texts, examples.labels, *examples.class_order, *classes])

        evaluations = [digest(examples) for examples in self.evaluations.values()]
        digests = {"data": digest(self.data), "eval": evaluations, "test": digest(self.test) if self.test else None}
        others = {"out-of-scope": self.out_of_scope, "unlabelled": self.unlabelled}
        return digests | {name: fingerprint(texts) if texts else None for name, texts in others.items()}

    @property
    def strata(self) -> list[str]:
        return task_class(self.data.task).strata(self.data) if self.data.labels else [""] * len(self.data.texts)

    def split(self, encoded: Dataset, manifest: Manifest, seed: int) -> "Split":
        """Choose the validation rows: none if there is an --eval, or else rows that the model was not trained on."""
        texts, recorded, trained = fingerprint(self.data.texts), manifest.held_out, manifest.trained_texts
        if self.evaluations:
            return Split(HeldOut(texts, []), unseen=True)
        same_file = recorded is not None and recorded.texts_fingerprint == texts
        if recorded and same_file and recorded.rows:
            return Split(recorded, unseen=True)
        hashes, strata = text_hashes(self.data.texts), self.strata
        groups = group_copies(hashes, encoded.tokens, encoded.example_ids)
        if trained and (rows := hold_out(groups, strata, seed, trained.contains(hashes))):
            return Split(HeldOut(texts, rows), unseen=True)
        if not (rows := hold_out(groups, strata, seed)):
            raise InputError(
                f"{self.data.source} has too few different rows to hold any out. Add rows, or give --eval."
            )
        return Split(HeldOut(texts, rows), unseen=False if trained or same_file else None)

    def earlier_split(self, model: Model, seed: int, started_by: str) -> "Split | None":
        """Recover the split of an unfinished run of 0.1.0, if it had to choose one."""
        texts, recorded = fingerprint(self.data.texts) if started_by == "0.1.0" else None, model.manifest.held_out
        if not texts or self.evaluations or (recorded and recorded.texts_fingerprint == texts and recorded.rows):
            return None
        return Split(HeldOut(texts, migrate_held_out(self.data.texts, self.strata, seed)), unseen=None)

    def warn_if_trained_on(self, model: Model) -> None:
        """Warn of each --eval and --test file with rows that an earlier run trained the model on."""
        for name, examples in self.others.items():
            if count := trained_rows(examples, model.manifest)[1]:
                log.warning(
                    f"{name}: {model.name} was trained on about {count:,} of "
                    f"{examples.counted}. Scores on them will be too high."
                )


@dataclass(frozen=True)
class Split:
    """The validation rows that are held out of DATA."""

    held_out: HeldOut
    unseen: bool | None  # whether the start model was kept from those rows; None if it has no record
    folds: int = 0  # of cross-validation, in which no row is held out and each is validated


@dataclass(frozen=True)
class FewLabels:
    """What a classifier with few labels learns from beside them."""

    names: Dataset | None  # a row for each class whose name or description is words
    unlabelled: Tokens | None


@dataclass(frozen=True)
class Datasets:
    """The training, validation and test sets, tokenized for one model."""

    task: Task
    split: Split
    training: Dataset  # with copies of the rows of rare classes at its end
    evaluations: dict[str, Dataset]
    test: Dataset | None
    texts: Mapping[int, Text] = field(default_factory=dict)  # of `validation`, by example id
    source_lines: SourceLines = field(default_factory=SourceLines)  # where those are in their file
    _: KW_ONLY
    folds: Sequence[np.ndarray] = ()  # under cross-validation, the rows of `validation` in each
    few_labels: FewLabels | None = None
    out_of_scope: OutOfScope | None = None

    @staticmethod
    def encode(files: DataFiles, model: Model, layout: LayoutName | None, split: Split | int) -> "Datasets":
        """Tokenize the files. `split` is the seed from which to choose the held-out rows, or an earlier choice."""
        task = model.manifest.make_task(layout)
        data = task.encode(model.tokenizer, files.data)
        split = split if isinstance(split, Split) else files.split(data, model.manifest, split)
        if data.targets is not None:
            task = replace(task, positive_label=task.positive_class(data))
        evaluations = {name: task.encode(model.tokenizer, examples) for name, examples in files.evaluations.items()}
        folds = _folds(files, data, split.folds) if split.folds else []
        if folds:
            evaluations = {"cross-validated": data}
        elif not evaluations:
            rows = split.held_out.rows
            log.info(f"Holding out {len(rows):,} of {files.data.counted} to evaluate on")
            held = np.isin(data.example_ids, rows)
            evaluations, data = {"held out": data.take(np.flatnonzero(held))}, data.take(np.flatnonzero(~held))
        test = task.encode(model.tokenizer, files.test) if files.test else None
        source = next(iter(files.evaluations.values()), files.data)
        example_ids = next(iter(evaluations.values())).example_ids
        texts = {row: source.texts[row] for row in example_ids.tolist()}
        counts = _class_counts(files.data, data)
        task = replace(task, rare_labels=[name for name in rare_classes(counts) if name in task.labels])
        training = _oversample(data, files, counts)
        datasets = Datasets(task, split, training, evaluations, test, texts, source.source_lines, folds=folds)
        if not files.out_of_scope:
            return datasets
        sizes = len(data.tokens), len(datasets.validation.tokens)
        return replace(datasets, out_of_scope=OutOfScope.split(files.out_of_scope, task, model.tokenizer, *sizes))

    def with_thresholds(self, manifest: Manifest) -> "Datasets":
        task = replace(self.task, abstention=manifest.abstention, label_threshold=manifest.label_threshold)
        return replace(self, task=task)

    def record_training(self, manifest: Manifest, files: DataFiles) -> Manifest:
        """Return the manifest of a model that has been trained on these rows too."""
        held_out, rows = self.split.held_out, np.unique(self.training.example_ids).tolist()
        hashes = text_hashes([files.data.texts[row] for row in rows])
        return replace(
            manifest,
            held_out=replace(held_out, rows=[]) if self.split.unseen is False else held_out,
            trained_texts=(manifest.trained_texts or TrainedTexts()).add(hashes),
            positive_label=self.task.positive_label,
        )

    def augment_with_cuts(self, data: Examples, tokenizer: Tokenizer, count: int, seed: int) -> "Datasets":
        """Augment for --split-text: cut each training text into a pair at `count` places.

        It comes after the split, so that no text is in both the training and the validation set.
        """
        example_ids = self.training.example_ids
        pairs = list(chain.from_iterable(random_cuts(data.texts[row], count, seed) for row in example_ids))
        targets = self.training.truth.repeat(count, 0)
        return replace(self, training=Dataset(tokenize(tokenizer, pairs), example_ids.repeat(count), targets))

    @property
    def validation(self) -> Dataset:
        return next(iter(self.evaluations.values()))

    def predict_test(self, network: Runnable, world: World = ALONE) -> np.ndarray | None:
        """Return the network's answers on `test`, for `scores` and `findings`, if it has labels."""
        if self.test is None or self.test.targets is None:
            return None
        return run(network, self.test.tokens, self.task.condense, world.map)

    def scores(
        self,
        network: Runnable,
        predictions: np.ndarray,
        world: World = ALONE,
        test_predictions: np.ndarray | None = None,
    ) -> dict[str, Any]:
        """Compute the fields of `Scores`. `predictions` holds the network's answers on `validation`."""

        def predict(data: Dataset) -> np.ndarray:
            if data is self.validation:
                return predictions
            if data is self.test and test_predictions is not None:
                return test_predictions
            return run(network, data.tokens, task.condense, world.map)

        def score(data: Dataset) -> tuple[Metrics, bool]:
            if data.targets is None:
                return {}, True
            return task.prediction_metrics(each := predict(data), data), task.beats_constant(task.decisions(each), data)

        task = self.task
        by_file = {name: score(data) for name, data in self.evaluations.items()}
        metrics, beats_constant = next(iter(by_file.values()))
        test_metrics, test_beats_constant = score(self.test) if self.test else (None, True)
        return {
            "metrics": metrics,
            "metrics_by_file": {name: each for name, (each, _) in by_file.items()} if len(by_file) > 1 else None,
            "test_metrics": test_metrics,
            "beats_constant": beats_constant and test_beats_constant,
            "positive_label": task.positive_class(self.validation) if metrics else None,
            "calibration_error": task.calibration_error(predictions, self.validation),
            "test_calibration_error": task.calibration_error(test_predictions, self.test),
            "abstention": task.abstention,
        }

    def findings(
        self, predictions: np.ndarray, test_predictions: np.ndarray | None = None, *, quoting: bool
    ) -> Findings | None:
        """Analyse the errors on `test` if its predictions are given, or else on `validation`, which alone is quoted."""
        task, data = self.task, self.validation
        mistakes = task.mistakes(predictions, data, self.texts) if quoting and data.targets is not None else []
        quotes = [Quote(self.source_lines.of(m.example), task.as_written(self.texts[m.example]), m) for m in mistakes]
        if self.test and self.test.targets is not None and test_predictions is not None:
            predictions, data = test_predictions, self.test
        if data.targets is None:
            return None
        examples, interval = len(np.unique(data.example_ids)), score_interval(task, task.decisions(predictions), data)
        answers = task.breakdown(predictions, data)
        wording, on_test = task_wording(task.name), data is self.test
        return Findings(wording, examples, answers, task.metric, interval, quotes, on_test, task.abstention)


def _folds(files: DataFiles, data: Dataset, count: int) -> list[np.ndarray]:
    groups = group_copies(text_hashes(files.data.texts), data.tokens, data.example_ids)
    if len(folds := assign_folds(groups, files.strata, count)) < 2:
        raise InputError(f"{files.data.source} has too few different rows to hold any out. Add rows, or give --eval.")
    return folds


def _class_counts(data: Examples, training: Dataset) -> Counter[str]:
    classes_in, labels = task_class(data.task).classes_in, data.labels
    return Counter(
        name for row in np.unique(training.example_ids).tolist() if labels for name in classes_in(labels[row])
    )


def _oversample(training: Dataset, files: DataFiles, counts: Mapping[str, int]) -> Dataset:
    """Repeat the rows of rare classes. Whole passes over them keep an example's windows in order."""
    repeats = oversampling_counts(files.strata, counts)[training.example_ids]
    if repeats.max() == 1:
        return training
    rare, rows = np.flatnonzero(repeats > 1), np.arange(len(repeats))
    log.info(f"Rare classes: {format_count(len(rare), 'row')} will be repeated, up to {repeats.max():,} times an epoch")
    return training.take(np.concatenate([rows, *(rare[repeats[rare] > done] for done in range(1, repeats.max()))]))


def with_length(model: Model, max_length: int | None) -> Model:
    """Truncate the model's inputs at `max_length` tokens, or where it does by itself."""
    manifest = model.manifest.with_length(max_length)
    limit_length(model.tokenizer, manifest.truncation, pair=manifest.takes_pairs)
    return replace(model, manifest=manifest)


def with_windows(model: Model, max_length: int | None) -> Model:
    """Set up a model that will be trained to read documents to their end, or up to `max_length`.

    Rows that fit the encoder need no windows, a tagger has its own, and the texts of a pair must attend to each other.
    """
    manifest, windows = model.manifest, None
    fits = max_length and max_length <= manifest.length_limit
    if not (fits or manifest.takes_pairs or task_class(manifest.task).per_token):
        windows = manifest.windows or Windows.of(model.tokenizer, manifest.max_length)
    return with_length(replace(model, manifest=replace(manifest, windows=windows, cut_length=None)), max_length)


def fit_windows(model: Model, lengths: np.ndarray) -> Model:
    """Shorten the windows if most training rows must be split anyway."""
    windows = model.manifest.windows
    if not windows or lengths.max() <= windows.size:
        return model
    if np.median(lengths) > windows.size:
        windows = replace(windows, size=min(windows.size, SHORT_WINDOW))
    long = format_count(int(np.sum(lengths > windows.size)), "training row")
    log.info(f"Long documents: {long} will be read in windows of {windows.size:,} tokens")
    return replace(model, manifest=replace(model.manifest, windows=windows))
