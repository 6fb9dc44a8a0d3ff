"""The end of a compression: the folder, its recipe, card and report, and the comparison with the original."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.compression.benchmark import BenchmarkData, OnnxModel, latencies_ms, texts_per_second, throughputs
from bertsmith.compression.embedding.output import search_scores
from bertsmith.compression.embedding.scoring import SearchDatasets, SearchSet
from bertsmith.compression.progress import SearchResult
from bertsmith.compression.recipe.file import TRAINING_NAMES, write_recipe
from bertsmith.compression.setup import CompressionSetup, ModelInputs
from bertsmith.compression.student.held_out import HeldOutTexts
from bertsmith.data.splits import rare_classes
from bertsmith.data.tokens import Tokens
from bertsmith.finetuning.abstention import fit_abstention
from bertsmith.finetuning.calibration import fit_label_threshold, fit_scale, sample_rows
from bertsmith.finetuning.datasets import Datasets
from bertsmith.finetuning.embedder.pipeline import TunedEmbedder
from bertsmith.finetuning.pipeline import FinetunedModel
from bertsmith.flags import flag_name
from bertsmith.inference.hub import ONNX_FILE, RECIPE_FILE, STUDENT_FILE
from bertsmith.inference.manifest import FORMAT_VERSION, read_manifest, write_manifest
from bertsmith.inference.predictor import Runnable
from bertsmith.inference.predictor import run as run_network
from bertsmith.inference.session import Session
from bertsmith.model.io.folder import MODEL_FILES, Model, open_model
from bertsmith.model.io.student import save_student
from bertsmith.model.network import Network
from bertsmith.model.student import Cascade, Student, TwoSided
from bertsmith.onnx_export.export import build_graph, write_onnx
from bertsmith.options import CompressOptions
from bertsmith.report.compression.page import compress_page
from bertsmith.report.scores.findings import Choices, Findings
from bertsmith.results import BuildResult, CompressResult, LinearBaseline, Measurement, SearchScores, Shape
from bertsmith.runs.cards import write_card
from bertsmith.runs.folder import DOCUMENTS, REPORT_FILE, RunFolder
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.comparison import drop_interval, losses
from bertsmith.training.metrics_log import METRICS_FILE, MetricsLog

log = logging.getLogger(__name__)

OUTPUTS = [*MODEL_FILES, METRICS_FILE, STUDENT_FILE, ONNX_FILE, RECIPE_FILE, *DOCUMENTS]
BESIDE_A_RECIPE = ("student", "teacher", "unlabelled", "max_length", "min_precision", "out_of_scope")
CLEANING_TOLERANCE = 0.05  # of the logits' size: where activations are rounded, a few ties can fall the other way


@dataclass(frozen=True)
class _Scaled:
    network: Runnable
    scale: float

    def batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return self.network.batches(lengths)

    def logits(self, tokens: Tokens) -> np.ndarray:
        return self.network.logits(tokens) * self.scale


@dataclass(frozen=True)
class MeasuredModel:
    """A model's ONNX graph, with its answers on the evaluation and test rows."""

    model: Model
    datasets: Datasets
    texts: BenchmarkData
    export: OnnxModel
    test_predictions: np.ndarray | None
    scale: float = 1.0  # the calibration that the graph lacks, and the predictions have

    @staticmethod
    def of(inputs: ModelInputs, export: OnnxModel, scale: float = 1.0) -> "MeasuredModel":
        datasets = inputs.datasets.with_thresholds(inputs.model.manifest)
        test, condense = datasets.test, datasets.task.condense
        on_test = run_network(export.session, test.tokens, lambda logits: condense(logits * scale)) if test else None
        return MeasuredModel(inputs.model, datasets, inputs.benchmark_data, export, on_test, scale)

    @property
    def predictions(self) -> np.ndarray:
        return self.datasets.task.condense(self.export.logits * self.scale)

    def findings(self, *, quoting: bool) -> Findings | None:
        return self.datasets.findings(self.predictions, self.test_predictions, quoting=quoting)

    def measurement(self, examples_per_second: float, latency_ms: float, held_out: HeldOutTexts | None) -> Measurement:
        texts = self.datasets.task.rows_of(held_out.texts if held_out else list(self.datasets.texts.values()))
        network = _Scaled(self.export.session, self.scale)
        return Measurement(
            bytes=len(self.export.graph),
            examples_per_second=examples_per_second,
            latency_ms=latency_ms,
            texts_per_second=texts_per_second(self.export, self.model, texts, examples_per_second),
            **self.datasets.scores(network, self.predictions, test_predictions=self.test_predictions),
        )


@dataclass(frozen=True)
class CompressedModel:
    setup: CompressionSetup
    options: CompressOptions
    before: MeasuredModel
    chosen: SearchResult
    baseline: LinearBaseline | None
    lines: MetricsLog
    teacher: FinetunedModel | TunedEmbedder | None = None  # in `build`

    def after_finetuning(self, teacher: FinetunedModel | TunedEmbedder) -> "CompressedModel":
        return replace(self, teacher=teacher)

    def write(self, run: RunFolder[Any]) -> Any:
        """Write the model, its recipe, card and report, and return the result of `compress` or of `build`."""
        tuning = self.teacher.result if self.teacher else None
        base = self.teacher.base if self.teacher else self.options.model
        with run.new_model() as folder:
            after = self._write_model(folder)
            self._write_recipe(folder / RECIPE_FILE)
            result = self._with_cleaning(self._compare(after), folder)

        def page() -> str:
            findings = self.before.findings(quoting=False), after.findings(quoting=self.options.report_examples)
            return compress_page(result, self.lines.lines(), *findings, tuning)

        write_card(run, after.model, result, (self.options.student if self.chosen.encoder else None) or base)
        run.document(REPORT_FILE, page)
        return BuildResult(**vars(result), finetune=tuning) if tuning else result

    def _write_model(self, folder: Path) -> MeasuredModel:
        setup, chosen, options = self.setup, self.chosen, self.options
        inputs = replace(setup.student, model=chosen.encoder) if chosen.encoder else setup.teachers[0]
        model = self._calibrate_encoder(inputs)
        inputs = replace(inputs, model=model)
        model.save(folder)
        network: Network | None = chosen.student
        if chosen.student:
            scale = self._student_scale(chosen.student, model)
            chosen.student.spec = replace(chosen.student.spec, logit_scale=scale)
            if chosen.threshold is not None:
                network = Cascade(chosen.student, inputs.model.classifier(), chosen.threshold)
            save_student(folder, inputs.model.manifest, chosen.student, chosen.threshold)
        elif chosen.query_student:
            network = TwoSided(chosen.query_student, model.classifier())
            save_student(folder, model.manifest, chosen.query_student, None, queries_only=True)
            inputs = replace(inputs, model=replace(model, manifest=read_manifest(folder) or model.manifest))
        network, int8 = network or inputs.model.classifier(), chosen.recipe.exports_int8
        sample = inputs.benchmark_data.verification_sample(network)
        write_onnx(network, folder / ONNX_FILE, sample, int8=int8, processor=options.processor)
        return self._with_threshold(MeasuredModel.of(inputs, inputs.benchmark_data.load(folder / ONNX_FILE)), folder)

    @property
    def _has_unseen_labels(self) -> bool:
        """Whether the validation rows can tell how often a model is right."""
        datasets, recorded = self.before.datasets, self.before.model.manifest.held_out
        split = datasets.split
        held_out = split.held_out.rows and (split.unseen or recorded == split.held_out)
        return bool(self.setup.files.evaluations or held_out) and datasets.validation.targets is not None

    def _calibrate_encoder(self, inputs: ModelInputs) -> Model:
        """Calibrate the encoder on all validation rows. The few that a cascade defers would leave it to chance."""
        chosen, model, data, task = self.chosen, inputs.model, inputs.datasets.validation, self.before.datasets.task
        if not task.has_classes:
            return model.with_logit_scale(1)
        network: Runnable = self.before.export.session
        if chosen.encoder:
            int8, processor = chosen.recipe.exports_int8, self.options.processor
            network = Session(build_graph(inputs.model.classifier(), int8=int8, processor=processor))
        rows = sample_rows(data, len(task.labels))
        logits, label_threshold = run_network(network, data.tokens.take(rows)), task.label_threshold
        if task.has_label_threshold and self._has_unseen_labels:  # a student learns the same one with the logits
            label_threshold = fit_label_threshold(task, logits, data.take(rows))
        model = replace(model, manifest=replace(model.manifest, label_threshold=label_threshold))
        return model.with_logit_scale(self._fit_scale(model, logits, data, rows))

    def _student_scale(self, student: Student, encoder: Model) -> float:
        """Calibrate the student on the rows that it answers."""
        if not self.before.datasets.task.has_classes:
            return 1.0
        data, threshold = self.before.datasets.validation, self.chosen.threshold
        rows = sample_rows(data, student.outputs)
        if threshold is not None:
            rows = rows[student.all_doubts(data.tokens.take(rows)) <= threshold]
        return self._fit_scale(encoder, run_network(student, data.tokens.take(rows)), data, rows) if len(rows) else 1.0

    def _fit_scale(self, model: Model, logits: np.ndarray, data: Dataset, rows: np.ndarray) -> float:
        """Fit to the labels of these validation rows, or failing that to the original's scores."""
        before, sample, reference = self.before, data.take(rows), None
        if not self._has_unseen_labels:
            # Another tokenizer can split a tagger's examples into other rows, but they have the same words.
            reference = before.export.logits[data.tokens.answer_indices(rows)] * before.scale
        return fit_scale(before.datasets.with_thresholds(model.manifest).task, logits, sample, reference)

    def _with_threshold(self, after: MeasuredModel, folder: Path) -> MeasuredModel:
        """Choose the threshold for abstaining from the shipped graph's own scores, and store it."""
        manifest = replace(after.model.manifest, abstention=self.before.model.manifest.abstention)
        datasets = after.datasets.with_thresholds(manifest)
        predictions = after.predictions if self._has_unseen_labels else None
        abstention = fit_abstention(datasets, after.export.session, predictions, self.options.min_precision)
        if abstention and (stored := read_manifest(folder)):
            write_manifest(folder, replace(stored, abstention=abstention, format_version=FORMAT_VERSION))
        return replace(after, datasets=datasets.with_thresholds(replace(manifest, abstention=abstention)))

    def _write_recipe(self, path: Path) -> None:
        options, recipe = self.options, self.chosen.recipe
        if self.chosen.encoder:
            names = set(TRAINING_NAMES) - {"epochs", "steps", "minutes"}
            given = {each.name: getattr(options, each.name) for each in fields(options) if each.name in names}
            training = {name: value for name, value in given.items() if value != getattr(CompressOptions, name)}
            recipe = replace(recipe, training=training)
        needed = [flag_name(name) for name in BESIDE_A_RECIPE if getattr(options, name)]
        needed += ["--processor"] * (options.processor != "any" and recipe.exports_int8)
        write_recipe(path, recipe, f"Give the same {', '.join(needed)} with it." if needed else "")

    def _compare(self, after: MeasuredModel) -> CompressResult:
        options, chosen, sides = self.options, self.chosen, (self.before, after)
        # A cascade is sure of the rows that it was trained on, which would flatter its speed.
        texts = [side.texts.evaluation if chosen.student else side.texts.training for side in sides]
        sessions = [side.export.session for side in sides]
        rates = chosen.throughputs or throughputs(sessions, texts)
        held_out = chosen.held_out
        old, new = map(MeasuredModel.measurement, sides, rates, latencies_ms(sessions, texts), [held_out] * 2)
        speedup = rates[1] / rates[0]
        if too_slow := speedup < (options.speedup or 0):
            log.warning(
                f"--speedup {options.speedup:g} cannot be met here. Kept the fastest found: {speedup:.1f} times."
            )
        if not chosen.within_drop:
            log.warning("The student may lose more than --max-drop allows. It is kept all the same.")

        task, data, spec = after.datasets.task, after.datasets.validation, after.model.config.spec
        decisions = [task.decide(side.export.logits) for side in sides]
        on_test = [task.decisions(side.test_predictions) for side in sides if side.test_predictions is not None]
        deferred = 0.0 if chosen.student else 1.0
        if chosen.student and chosen.threshold is not None:
            deferred = float(np.mean(chosen.student.all_doubts((held_out or data).tokens) > chosen.threshold))
        return CompressResult(
            before=old,
            after=new,
            speedup=speedup,
            target_met=new.beats_constant and chosen.within_drop and not too_slow,
            method="prune" if not chosen.student else "student" if chosen.threshold is None else "cascade",
            deferred=deferred,
            held_out_texts=len(held_out.texts) if held_out else 0,
            all_deferred_per_second=chosen.all_deferred_speedup and chosen.all_deferred_speedup * rates[0],
            cascade_curve=chosen.curve,
            baseline=self.baseline,
            agreement=task.agreement(decisions[0], decisions[1], data),
            drop_interval=_drop_interval(task, decisions, data, options.seed),
            test_drop_interval=_drop_interval(task, on_test, after.datasets.test, options.seed),
            drop_metric=task.metric,
            rare_classes=_rare_classes(*(side.datasets.findings(side.predictions, quoting=False) for side in sides)),
            int8=chosen.student.spec.int8 if chosen.student and not deferred else chosen.recipe.exports_int8,
            heads=spec.heads,
            widths=spec.intermediate_sizes,
            steps=chosen.steps,
            train_seconds=chosen.train_seconds,
            candidates=chosen.candidates,
            original=_shape(self.before.model),
            compressed=_shape(after.model),
            layers=self.setup.kept_layers,
            search=self._search_scores(after),
        )

    def _search_scores(self, after: MeasuredModel) -> SearchScores | None:
        if not isinstance(after.datasets, SearchDatasets):
            return None
        old, new = ((side.model, side.export) for side in (self.before, after))
        return search_scores(after.datasets, self.chosen, old, new, after.test_predictions)

    def _with_cleaning(self, result: CompressResult, folder: Path) -> CompressResult:
        """Add the scores of the encoder under a recipe's rules, and after they were made permanent."""
        if (uncleaned := self.chosen.uncleaned_logits) is None:
            return result
        task, data = self.setup.student.datasets.task, self.setup.student.datasets.validation
        cleaned = run_network(open_model(folder).with_logit_scale(1).classifier(), data.tokens)
        error = np.sqrt(np.square(cleaned - uncleaned).mean() / max(1, np.square(uncleaned).mean()))
        if error > CLEANING_TOLERANCE:
            log.warning(f"Cleaning has changed the logits by {error:.0%}. Compare the scores before and after it.")
        original = task.decide(self.before.export.logits)
        before, after = (
            {"agreement": task.agreement(original, each, data)} if data.targets is None else task.metrics(each, data)
            for each in (task.decide(uncleaned), task.decide(cleaned))
        )
        return replace(result, metrics_before_cleaning=before, metrics_after_cleaning=after)


def _drop_interval(
    task: Task, decisions: list[np.ndarray], data: Dataset | None, seed: int
) -> tuple[float, float] | None:
    if data is None or data.targets is None or (isinstance(data, SearchSet) and not data.judgments):
        return None
    return drop_interval(losses(task, decisions[0], decisions[1], data), seed)


def _rare_classes(before: Findings | None, after: Findings | None) -> dict[str, tuple[int, float, float]]:
    """Give each rare class's count and its recall before and after, with the largest loss first."""
    if not (before and after and isinstance(before.answers, Choices) and isinstance(after.answers, Choices)):
        return {}
    old, new = before.answers.classes, after.answers.classes
    rare = rare_classes({name: counts.target for name, counts in old.items()})
    ranked = sorted(rare, key=lambda name: new[name].recall - old[name].recall)
    return {name: (old[name].target, old[name].recall, new[name].recall) for name in ranked}


def _shape(model: Model) -> Shape:
    spec, (bits, density) = model.config.spec, zip(*model.layer_storage(), strict=True)
    return Shape(
        heads=spec.heads,
        widths=spec.intermediate_sizes,
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        weights_bytes=model.weights_bytes(),
        bits=bits,
        density=density,
    )
