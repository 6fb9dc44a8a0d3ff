"""The end of a compression: the folder, its recipe, card and report, and the comparison with the original."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.compression.benchmark import BenchmarkData, OnnxModel, latencies_ms, throughputs
from bertsmith.compression.distill.data import DistillationData
from bertsmith.compression.distill.trainer import RoundResult
from bertsmith.compression.progress import Progress
from bertsmith.compression.recipe.file import TRAINING_NAMES, write_recipe
from bertsmith.compression.recipe.schema import Recipe, Round
from bertsmith.compression.setup import CompressionSetup, ModelInputs
from bertsmith.data.splits import rare_classes
from bertsmith.finetuning.datasets import Datasets
from bertsmith.finetuning.pipeline import FinetunedModel
from bertsmith.inference.hub import ONNX_FILE, RECIPE_FILE
from bertsmith.inference.predictor import run as run_network
from bertsmith.model.io.folder import MODEL_FILES, Model, open_model
from bertsmith.options import CompressOptions, Processor, spelled
from bertsmith.report.compression.page import compress_page
from bertsmith.report.scores.findings import Choices, Findings
from bertsmith.results import BuildResult, CompressResult, Measurement, Shape
from bertsmith.runs.cards import write_card
from bertsmith.runs.folder import DOCUMENTS, REPORT_FILE, RunFolder
from bertsmith.tasks.comparison import drop_interval, losses
from bertsmith.training.metrics_log import METRICS_FILE, MetricsLog

log = logging.getLogger(__name__)

OUTPUTS = [*MODEL_FILES, METRICS_FILE, ONNX_FILE, RECIPE_FILE, *DOCUMENTS]
BESIDE_A_RECIPE = ("student", "teacher", "unlabelled", "max_length")
CLEANING_TOLERANCE = 0.05  # of the logits' size: where activations are rounded, a few ties can fall the other way


@dataclass(frozen=True)
class MeasuredModel:
    model: Model
    datasets: Datasets
    texts: BenchmarkData
    export: OnnxModel
    scores: dict[str, Any]

    @staticmethod
    def of(
        party: ModelInputs, *, int8: bool, processor: Processor = "any", folder: Path | None = None
    ) -> "MeasuredModel":
        texts, datasets = BenchmarkData(party.texts.tokens, party.datasets.validation.tokens), party.datasets
        export = texts.export(party.model.classifier(), int8=int8, processor=processor, folder=folder)
        return MeasuredModel(
            party.model, datasets, texts, export, datasets.scores(export.session, datasets.task.condense(export.logits))
        )

    def findings(self, *, quoting: bool) -> Findings | None:
        return self.datasets.findings(self.datasets.task.condense(self.export.logits), quoting=quoting)


@dataclass(frozen=True)
class CompressedModel:
    setup: CompressionSetup
    options: CompressOptions
    course: DistillationData
    before: MeasuredModel
    kept: RoundResult | None  # None if no candidate was good enough
    progress: Progress
    lines: MetricsLog
    teacher: FinetunedModel | None = None  # in `build`

    def after_finetuning(self, teacher: FinetunedModel) -> "CompressedModel":
        return replace(self, teacher=teacher)

    def write(self, run: RunFolder[Any]) -> Any:
        """Write the model, its recipe, card and report, and return the result of `compress` or of `build`."""
        tuning = self.teacher.result if self.teacher else None
        start = self.teacher.base if self.teacher else self.options.model
        with run.new_model() as folder:
            after, result = self._write_model(folder)

        def page() -> str:
            findings = self.before.findings(quoting=False), after.findings(quoting=self.options.report_examples)
            return compress_page(result, self.lines.lines(), *findings, tuning)

        write_card(run, after.model, result, (self.options.student if self.kept else None) or start)
        run.document(REPORT_FILE, page)
        return BuildResult(**vars(result), finetune=tuning) if tuning else result

    def _write_model(self, folder: Path) -> tuple[MeasuredModel, CompressResult]:
        setup, kept = self.setup, self.kept
        if not kept:
            least = "int8 and --vocab-size" if setup.recipe.vocab_size else "int8"
            log.warning(
                f"Even {least} alone may lose more than --max-drop allows, so the model stays whole and in fp32."
            )
        party = replace(setup.student, model=kept.model) if kept else setup.teachers[0]
        party.model.save(folder)
        recipe = self._recipe()
        needed = [spelled(name) for name in BESIDE_A_RECIPE if getattr(self.options, name)]
        needed += ["--processor"] * (self.options.processor != "any" and recipe.exports_int8)
        write_recipe(folder / RECIPE_FILE, recipe, f"Give the same {', '.join(needed)} with it." if needed else "")
        after = MeasuredModel.of(party, int8=recipe.exports_int8, processor=self.options.processor, folder=folder)
        result = self._compare(after, recipe)
        if kept and kept.uncleaned_logits is not None:
            result = self._with_cleaning(result, kept.uncleaned_logits, folder)
        return after, result

    def _recipe(self) -> Recipe:
        """What was done, without the candidates that were refused and without anything left to a clock."""
        if not self.kept:
            return Recipe(rounds=(Round(steps=0),))
        names = set(TRAINING_NAMES) - {"epochs", "steps", "minutes"}
        chosen = {each.name: getattr(self.options, each.name) for each in fields(self.options) if each.name in names}
        training = {name: value for name, value in chosen.items() if value != getattr(CompressOptions, name)}
        return replace(self.setup.recipe, rounds=tuple(self.progress.kept.values()), training=training)

    def _compare(self, after: MeasuredModel, recipe: Recipe) -> CompressResult:
        options, progress, sides = self.options, self.progress, (self.before, after)
        sessions, texts = [side.export.session for side in sides], [side.texts.training for side in sides]
        rates = progress.throughputs or throughputs(sessions, texts)  # the kept candidate's file had the same bytes
        measurements = [
            Measurement(bytes=side.export.bytes, examples_per_second=rate, latency_ms=ms, **side.scores)
            for side, rate, ms in zip(sides, rates, latencies_ms(sessions, texts), strict=True)
        ]
        speedup = rates[1] / rates[0]
        if too_slow := speedup < (options.speedup or 0):
            log.warning(
                f"--speedup {options.speedup:g} cannot be met here. Kept the fastest found: {speedup:.1f} times."
            )
        if refused := any(progress.candidates[number - 1].accepted is False for number in progress.kept):
            log.warning("The student may lose more than --max-drop allows. It is kept all the same.")
        task, data, spec = self.course.task, self.course.evaluation, after.model.config.spec
        old, new = (task.decide(side.export.logits) for side in sides)
        return CompressResult(
            before=measurements[0],
            after=measurements[1],
            speedup=speedup,
            target_met=measurements[1].beats_constant and not (too_slow or refused),
            agreement=task.agreement(old, new, data),
            drop_interval=None if data.targets is None else drop_interval(losses(task, old, new, data), options.seed),
            drop_metric=task.metric,
            rare_classes=_rare_classes(*(side.findings(quoting=False) for side in sides)),
            int8=recipe.exports_int8,
            heads=spec.heads,
            widths=spec.widths,
            steps=progress.steps,
            train_seconds=progress.train_seconds,
            candidates=tuple(progress.candidates),
            original=_shape(self.before.model),
            compressed=_shape(after.model),
            layers=self.setup.kept_layers,
        )

    def _with_cleaning(self, result: CompressResult, uncleaned: np.ndarray, folder: Path) -> CompressResult:
        cleaned = run_network(open_model(folder).classifier(), self.course.evaluation.tokens)
        error = np.sqrt(np.square(cleaned - uncleaned).mean() / max(1, np.square(uncleaned).mean()))
        if error > CLEANING_TOLERANCE:
            log.warning(f"Cleaning has changed the logits by {error:.0%}. Compare the scores before and after it.")
        before, after = (
            {name: value for name, value in self.course.metrics(logits).items() if not name.startswith("teacher_")}
            for logits in (uncleaned, cleaned)
        )
        return replace(result, metrics_before_cleaning=before, metrics_after_cleaning=after)


def _rare_classes(before: Findings | None, after: Findings | None) -> dict[str, tuple[int, float, float]]:
    """Give each rare class's count and its recall before and after, with the largest loss first."""
    if not (before and after and isinstance(before.answers, Choices) and isinstance(after.answers, Choices)):
        return {}
    old, new = before.answers.classes, after.answers.classes
    rare = rare_classes({name: counts.wanted for name, counts in old.items()})
    ranked = sorted(rare, key=lambda name: new[name].recall - old[name].recall)
    return {name: (old[name].wanted, old[name].recall, new[name].recall) for name in ranked}


def _shape(model: Model) -> Shape:
    spec, (bits, density) = model.config.spec, zip(*model.layer_storage(), strict=True)
    return Shape(
        heads=spec.heads,
        widths=spec.widths,
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        weights_bytes=model.weights_bytes(),
        bits=bits,
        density=density,
    )
