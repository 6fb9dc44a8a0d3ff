"""Prepare a compression's teachers, student, tokenized data and recipe, and refuse wrong input before training."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np

from bertsmith.choices import Location, Method
from bertsmith.compression.benchmark import BenchmarkData
from bertsmith.compression.budget import check_length, planned_steps
from bertsmith.compression.constraint import rare_excerpts
from bertsmith.compression.distill.pairing import pair_hidden_states, resolve_matches
from bertsmith.compression.inputs import CompressionInputs, choose_method
from bertsmith.compression.prune.narrowing import possible_widths
from bertsmith.compression.prune.vocabulary import prune_vocabulary
from bertsmith.compression.qat.schedules import has_rules
from bertsmith.compression.qat.targets import check_rules
from bertsmith.compression.recipe.schema import UNPRUNED, Distillation, Recipe
from bertsmith.compression.search import Replay
from bertsmith.data.documents import Windows, rows_per_step, window_lengths
from bertsmith.data.examples import Text
from bertsmith.data.formats.header import quote_names
from bertsmith.data.repeats import text_hashes
from bertsmith.data.splits import HeldOut
from bertsmith.data.tokens import locate_rows
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, Datasets, with_length
from bertsmith.flags import as_list
from bertsmith.inference.ranking import can_rerank
from bertsmith.model.io.folder import Model, open_model
from bertsmith.model.spec import Spec
from bertsmith.options import CompressOptions
from bertsmith.registry import ranks
from bertsmith.report.terminal import only_errors
from bertsmith.tasks.base import Dataset

log = logging.getLogger(__name__)

DEFAULT_NOISE = 0.1  # the share of tokens that are replaced in distillation
EMBEDDER_ROW_TOKENS = 48  # an embedder's longer rows count as several in --batch-size


@dataclass(frozen=True)
class ModelInputs:
    """A model, and the data as its tokenizer reads it."""

    model: Model
    datasets: Datasets
    texts: Dataset  # the training rows and then the unlabelled ones, all without targets
    rare: Dataset | None  # excerpts of the rows of rare classes

    def rows_per_step(self, batch_size: int) -> int:
        if self.model.manifest.embedding:  # every token is taught, so more steps gain more than larger ones
            return min(batch_size, math.ceil(batch_size * EMBEDDER_ROW_TOKENS / self.texts.tokens.lengths.mean()))
        return rows_per_step(batch_size, self.texts.tokens.lengths, self.model.manifest.windows)

    def is_aligned_with(self, other: "ModelInputs") -> bool:
        """Tell whether both models have as many tokens in each row, and in each of its windows."""
        own, others = (window_lengths(each.texts.tokens.lengths, each.model.manifest.windows) for each in (self, other))
        return np.array_equal(self.texts.tokens.lengths, other.texts.tokens.lengths) and np.array_equal(own, others)

    @property
    def benchmark_data(self) -> BenchmarkData:
        return BenchmarkData(self.texts.tokens, self.datasets.validation.tokens)


@dataclass(frozen=True)
class CompressionSetup:
    """All that a compression starts from, checked and tokenized."""

    recipe: Recipe  # with the flags' choices, and a mode of distillation
    teachers: list[ModelInputs]  # MODEL is the first
    student: ModelInputs
    kept_layers: tuple[int, ...] | None  # MODEL's, if the student is a copy of it
    steps: int | None  # of pruning; None under --minutes
    method: Method  # auto only where a student is among the candidates
    files: DataFiles
    unlabelled: list[Text]  # the last rows of each model's `texts`

    @property
    def pairs(self) -> list[int]:
        """The teacher's hidden state that each of the student's is matched with."""
        return pair_hidden_states(self.student.model.config.spec, self.teachers[0].model.config.spec, self.kept_layers)

    def with_original(self, model: Model) -> "CompressionSetup":
        """Put the fine-tuned model in the place of the one that it started from, which has the same tokenizer."""
        first, student = self.teachers[0], self.student
        if self.kept_layers is not None:
            start = replace(_starting_model(model, first.texts, self.recipe), manifest=student.model.manifest)
            student = replace(student, model=start)
        return replace(self, teachers=[replace(first, model=model), *self.teachers[1:]], student=student)


def _starting_model(model: Model, texts: Dataset, recipe: Recipe) -> Model:
    """Keep the layers and the vocabulary that the recipe asks for."""
    model = model.plain().with_logit_scale(1)
    model = model.with_layers(recipe.layers) if recipe.layers else model
    return prune_vocabulary(model, texts.tokens.ids, recipe.vocab_size) if recipe.vocab_size else model


def prepare(model: Model, inputs: CompressionInputs, encoded: Datasets, options: CompressOptions) -> CompressionSetup:
    """Open the other models and tokenize for them. `encoded` is the data as `model` reads it."""
    files, recipe = inputs.files, inputs.recipe or Recipe(int8=True)
    recipe = replace(recipe, vocab_size=options.vocab_size or recipe.vocab_size)
    if recipe.student and recipe.rounds == Recipe().rounds and not has_rules(recipe):
        recipe = replace(recipe, rounds=UNPRUNED)
    method = choose_method(options, inputs.recipe, model.manifest)
    if options.processor != "any" and not recipe.exports_int8:
        raise InputError(f"--processor {options.processor} is about int8. Leave it out, or give the recipe int8: true.")
    if model.manifest.split_text:  # compression takes each text once, without fine-tuning's extra cuts
        with only_errors():
            encoded = Datasets.encode(files, model, options.layout, encoded.split)
    unlabelled = _unlabelled_for_training(inputs, encoded.split.held_out)
    if encoded.out_of_scope and (options.distill or recipe.distillation.mode) != "none":
        unlabelled = encoded.out_of_scope.texts + unlabelled
    excerpts = rare_excerpts(files.data, options.seed) if options.targets_max_drop else None

    def tokenize_for(reader: Model) -> ModelInputs:
        datasets = encoded if reader is model else Datasets.encode(files, reader, options.layout, encoded.split)
        tokens, example_ids = datasets.training.tokens, datasets.training.example_ids
        if unlabelled:
            with locate_rows(lambda row: f"{options.unlabelled}, in the text {unlabelled[row][0][:40]!r}"):
                extra = datasets.task.unlabelled(reader.tokenizer, unlabelled, str(options.unlabelled))
            tokens, example_ids = (
                tokens.followed_by(extra.tokens),
                np.append(example_ids, extra.example_ids + len(files.data.texts)),
            )
        with only_errors():
            rare = datasets.task.encode(reader.tokenizer, excerpts) if excerpts else None
        return ModelInputs(reader, datasets, Dataset(tokens, example_ids, None), rare)

    def tokenize_quietly(reader: Model) -> ModelInputs:
        with only_errors():  # the data's warnings have been given for the first model
            return tokenize_for(reader)

    teachers = [
        tokenize_for(model),
        *(tokenize_quietly(_open_teacher(each, model, files)) for each in as_list(options.teacher)),
    ]
    student = tokenize_quietly(_open_student(options.student, model, files)) if options.student else teachers[0]
    if not student.model.is_plain and not recipe.weight_quantization:
        log.warning(f"{student.model.name} is stored packed, and only a recipe's rules would pack it again.")
    kept_layers = None if options.student else recipe.layers or tuple(range(len(model.config.spec.heads)))
    start = _starting_model(student.model, student.texts, recipe)
    student = tokenize_quietly(start) if recipe.vocab_size else replace(student, model=start)

    recipe = replace(recipe, distillation=_resolve_distillation(recipe.distillation, teachers[0], student, options))
    steps = planned_steps(
        options, recipe, math.ceil(len(student.texts.tokens) / student.rows_per_step(options.batch_size))
    )
    if steps != 0 or method != "prune":
        # Without a record, MODEL may have been trained on the rows that are held out now. In `build`, it has one.
        unseen = bool(encoded.split.unseen) or model.manifest.held_out == encoded.split.held_out
        datasets = replace(encoded, split=replace(encoded.split, unseen=unseen))
        manifest = datasets.record_training(student.model.manifest, files)
        student = replace(student, model=replace(student.model, manifest=manifest))
    if steps == 0 and options.student and "head.weight" not in student.model.weights:
        raise InputError(f"--student {options.student} has no head for these labels, so it needs steps of training.")
    setup = CompressionSetup(recipe, teachers, student, kept_layers, steps, method, files, unlabelled)
    _check_recipe(setup)
    return setup


def _unlabelled_for_training(inputs: CompressionInputs, held_out: HeldOut) -> list[Text]:
    """Return the --unlabelled texts without validation and test rows, which would flatter a student's score."""
    files = inputs.files
    if not inputs.unlabelled:
        return []
    scored = list(chain((files.data.texts[row] for row in held_out.rows), *(e.texts for e in files.others.values())))
    texts = list(compress(inputs.unlabelled, ~np.isin(text_hashes(inputs.unlabelled), text_hashes(scored))))
    if left_out := len(inputs.unlabelled) - len(texts):
        log.warning(f"{left_out:,} of the --unlabelled texts are also evaluation or test rows, and are left out.")
    out_of_scope = set(files.out_of_scope)  # some set the threshold, and the others are added with their own targets
    return [text for text in texts if text not in out_of_scope]


def _open_teacher(location: Location, model: Model, files: DataFiles) -> Model:
    """Open a further teacher, and refuse one with other outputs than `model`."""
    files.warn_if_trained_on(other := open_model(location))
    if not _has_same_outputs(other, model):
        actual, expected = other.manifest, model.manifest
        outputs = f"{actual.task} with {quote_names(actual.labels, 5)}" if actual.labels else "no trained head"
        raise InputError(
            f"--teacher {location} has {outputs}, and {model.name} has {expected.task} with "
            f"{quote_names(expected.labels, 5)}. Fine-tune it on the same labels first."
        )
    return _align_with(other, model, keep_head=True)


def _open_student(location: Location, model: Model, files: DataFiles) -> Model:
    files.warn_if_trained_on(other := open_model(location))
    return _align_with(other, model, keep_head=_has_same_outputs(other, model))


def _has_same_outputs(other: Model, model: Model) -> bool:
    actual, expected = other.manifest, model.manifest
    if ranks(expected.task):
        return can_rerank(actual)
    same_labels = sorted(actual.labels) == sorted(expected.labels) or not expected.make_task().has_classes
    return bool(actual.labels) and actual.task == expected.task and same_labels


def _align_with(other: Model, model: Model, *, keep_head: bool) -> Model:
    """Make `other` read the same columns as `model`, and give the same outputs in the same order."""
    actual, expected = other.manifest, model.manifest
    if keep_head and expected.make_task().has_classes and actual.labels != expected.labels:
        order = list(map(actual.labels.index, expected.labels))
        head = {name: other.weights[name][order] for name in ("head.weight", "head.bias")}
        other = replace(other.plain(), weights={**other.weights, **head})
    other = other.with_logit_scale(1).for_task(expected.task, expected.labels, keep_head=keep_head)
    limit = actual.length_limit
    windows = expected.windows and Windows.of(other.tokenizer, min(expected.windows.size, limit))
    manifest = replace(expected, max_length=min(expected.max_length, limit), length_limit=limit, windows=windows)
    return with_length(replace(other, manifest=replace(manifest, logit_scale=1.0)), None)


def _resolve_distillation(
    given: Distillation, teacher: ModelInputs, student: ModelInputs, options: CompressOptions
) -> Distillation:
    """Merge the flags into the recipe's distillation, choose a default mode, and refuse what cannot work."""
    settings = replace(given, temperature=options.temperature or given.temperature)
    if options.distill:
        settings = replace(settings, mode=options.distill, matches=None)
    aligned = teacher.is_aligned_with(student)
    has_labels = student.datasets.training.targets is not None
    if settings.mode is None and options.recipe:
        plain = (
            has_labels and settings == Distillation() and not (options.teacher or options.unlabelled or options.student)
        )
        settings = replace(settings, mode="none" if plain and not options.out_of_scope else "logits")
    elif settings.mode is None:
        settings = replace(settings, mode="hidden" if aligned else "logits")
        if not aligned:
            log.info("Student and teacher split the text into other tokens, so only logits are distilled.")

    mode, hint, allows_noise = settings.mode, "Use --distill logits.", aligned and not options.teacher
    if not options.recipe and mode == "hidden" and allows_noise:
        settings = replace(settings, noise=DEFAULT_NOISE)
    if not options.recipe and has_labels and mode not in ("none", "layerwise"):
        settings = replace(settings, hard_weight=student.datasets.task.label_weight)
    if settings.noise and (mode == "none" or not allows_noise):
        raise InputError("The recipe's noise needs one teacher, which reads the student's tokens. Leave it out.")
    if not aligned and (mode not in ("none", "logits") or settings.matches):
        raise InputError(f"Student and teacher split the text into other tokens, so no states can be matched. {hint}")
    if mode == "layerwise" and "head.weight" not in student.model.weights and options.student:
        raise InputError(f"--distill layerwise trains no head, and --student has none for these labels. {hint}")
    if mode in ("none", "layerwise") and (settings.matches or options.teacher):
        raise InputError(f"--distill {mode} has no use for matches or for --teacher. {hint}")
    if mode == "none" and options.unlabelled:
        raise InputError(f"--distill none learns from labels alone, and has no use for --unlabelled. {hint}")
    if not has_labels and options.steps != 0 and (mode == "none" or np.any(settings.hard_weight)):
        raise InputError(f"{options.data} has no labels to learn from. Give --label, or distil without a hard weight.")
    if mode == "logits" and not (np.any(settings.soft_weight) or np.any(settings.hard_weight) or settings.matches):
        raise InputError("The recipe's distillation has no match, and both of its weights are 0. Raise one.")
    return settings


def _check_recipe(setup: CompressionSetup) -> None:
    """Refuse rounds, matches and rules that do not fit the student's shapes or the planned steps."""
    recipe, config, teacher = setup.recipe, setup.student.model.config, setup.teachers[0].model.config.spec
    spec = config.spec
    if len({each.steps is None for each in recipe.rounds}) > 1:
        raise InputError("Only some of the recipe's rounds have steps. Give them to all, or to none.")
    for number, each in enumerate(recipe.rounds, start=1):
        heads, widths = each.heads or spec.heads, each.widths or spec.intermediate_sizes
        for name, sizes, present in (("heads", heads, spec.heads), ("widths", widths, spec.intermediate_sizes)):
            if len(sizes) != len(present) or np.any(np.greater(sizes, present)):
                raise InputError(
                    f"The recipe's round {number} has the {name} {list(sizes)}, and the model then has "
                    f"{list(present)}. Give one number for each layer, and none that is larger."
                )
        spec = _narrow_spec(
            replace(spec, heads=heads, intermediate_sizes=widths), each.hidden_size or spec.hidden_size, number
        )
        if recipe.distillation.mode == "layerwise" and spec.hidden_size != teacher.hidden_size:
            raise InputError("--distill layerwise needs a student as wide as its teacher. Use --distill hidden.")
        resolve_matches(recipe.distillation, spec, teacher, setup.pairs)
    check_rules(recipe, replace(config, spec=replace(spec, task=setup.student.model.manifest.task)), len(config.labels))
    if (steps := setup.steps) is not None:
        for done in range(len(recipe.rounds) - 1):
            steps -= round(Replay(recipe.rounds).part(done) * steps)
        check_length(recipe, steps)
        if recipe.distillation.mode == "layerwise" and 0 < steps < len(spec.heads):
            log.warning(f"--distill layerwise trains a layer a step, so {steps} leave out some of {len(spec.heads)}.")


def _narrow_spec(spec: Spec, width: int, number: int) -> Spec:
    """Return the shapes after round `number` has pruned the hidden size to `width`, and refuse an impossible one."""
    if spec.norm_first and width != spec.hidden_size:
        raise InputError(
            f"The recipe's round {number} has a hidden_size of {width}, but a model whose norms come first, as "
            "ModernBERT's do, cannot be narrowed. Leave hidden_size out."
        )
    possible = [
        each for each in possible_widths(spec) if each >= min(spec.hidden_size, max(spec.heads) * spec.head_size)
    ]
    if width not in possible:
        raise InputError(
            f"The recipe's round {number} has a hidden_size of {width}. With its heads, these work: {possible}."
        )
    embedding_size = width if spec.embedding_size == spec.hidden_size else spec.embedding_size
    return replace(spec, hidden_size=width, embedding_size=embedding_size)
