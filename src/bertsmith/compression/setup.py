"""The models of a compression, each with the data as it reads them, and the recipe. All wrong input is refused here."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.compression.budget import check_length, planned_steps
from bertsmith.compression.constraint import rare_excerpts
from bertsmith.compression.distill.pairing import matches_for, paired_states
from bertsmith.compression.prune.narrowing import possible_widths
from bertsmith.compression.prune.vocabulary import with_vocabulary
from bertsmith.compression.qat.targets import check_rules
from bertsmith.compression.recipe.file import read_recipe
from bertsmith.compression.recipe.schema import Distillation, Recipe
from bertsmith.compression.search import Replay
from bertsmith.data.examples import Text, stream_texts
from bertsmith.data.formats.header import shown
from bertsmith.data.repeats import text_hashes
from bertsmith.data.schema.opening import Known
from bertsmith.data.splits import HeldOut, fingerprint
from bertsmith.data.tokens import naming_rows
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import Files, Sets, with_length
from bertsmith.model.io.folder import Model, open_model
from bertsmith.model.spec import Spec
from bertsmith.options import BuildOptions, CompressOptions, Location, listed
from bertsmith.report.terminal import only_errors
from bertsmith.tasks.base import Labelled

log = logging.getLogger(__name__)

NOISE = 0.1


@dataclass(frozen=True)
class Sources:
    files: Files
    recipe: Recipe | None
    unlabelled: list[Text]

    @staticmethod
    def read(files: Files, options: CompressOptions | BuildOptions, known: Known) -> "Sources":
        texts: list[Text] = []
        if options.unlabelled:
            rows = stream_texts(options.unlabelled, replace(options, text=(), label=None), known)
            if not (texts := [row for row in rows if any(row)]):
                raise InputError(f"--unlabelled {options.unlabelled} holds no text. Leave it out.")
        return Sources(files, read_recipe(Path(options.recipe)) if options.recipe else None, texts)

    def fingerprints(self) -> dict[str, Any]:
        return self.files.fingerprints() | {
            "recipe": fingerprint([asdict(self.recipe)]) if self.recipe else None,
            "unlabelled": fingerprint(self.unlabelled) if self.unlabelled else None,
        }


@dataclass(frozen=True)
class Party:
    model: Model
    sets: Sets
    texts: Labelled  # the training rows and then the unlabelled ones, all without targets
    rare: Labelled | None  # excerpts of the rows of rare classes


@dataclass(frozen=True)
class Parties:
    recipe: Recipe  # with the flags' choices, and a mode of distillation
    teachers: list[Party]  # MODEL is the first
    student: Party
    kept_layers: tuple[int, ...] | None  # MODEL's, if the student is a copy of it
    steps: int | None  # None under --minutes

    @property
    def pairs(self) -> list[int]:
        return paired_states(self.student.model.config.spec, self.teachers[0].model.config.spec, self.kept_layers)


def gather(model: Model, sources: Sources, encoded: Sets, options: CompressOptions) -> Parties:
    """`encoded` is the data as `model` reads it."""
    files, recipe = sources.files, sources.recipe or Recipe(int8=True)
    recipe = replace(recipe, vocab_size=options.vocab_size or recipe.vocab_size)
    if options.processor != "any" and not recipe.exports_int8:
        raise InputError(f"--processor {options.processor} is about int8. Leave it out, or give the recipe int8: true.")
    unlabelled = _unseen(sources, encoded.split.held_out)
    excerpts = rare_excerpts(files.data, options.seed) if options.seeks_drop else None

    def party(reader: Model) -> Party:
        sets = encoded if reader is model else Sets.encode(files, reader, options.layout, encoded.split)
        tokens, owners = sets.training.tokens, sets.training.owners
        if unlabelled:
            with naming_rows(lambda row: f"{options.unlabelled}, in the text {unlabelled[row][0][:40]!r}"):
                more = sets.task.unlabelled(reader.tokenizer, unlabelled, str(options.unlabelled))
            tokens, owners = tokens.followed_by(more.tokens), np.append(owners, more.owners + len(files.data.texts))
        with only_errors():
            rare = sets.task.encode(reader.tokenizer, excerpts) if excerpts else None
        return Party(reader, sets, Labelled(tokens, owners, None), rare)

    def quiet_party(reader: Model) -> Party:
        with only_errors():  # the first has said what there is to say of the data
            return party(reader)

    teachers = [party(model), *(quiet_party(_teacher(each, model)) for each in listed(options.teacher))]
    student = quiet_party(_student(options.student, model)) if options.student else teachers[0]
    if not student.model.is_plain and not recipe.weight_quantization:
        log.warning(f"{student.model.name} is stored packed, and only a recipe's rules would pack it again.")
    start = student.model.plain()
    kept_layers = None if options.student else recipe.layers or tuple(range(len(start.config.spec.heads)))
    student = replace(student, model=start.with_layers(recipe.layers) if recipe.layers else start)
    if recipe.vocab_size:
        student = quiet_party(with_vocabulary(student.model, student.texts.tokens.ids, recipe.vocab_size))

    recipe = replace(recipe, distillation=_distillation(recipe.distillation, teachers[0], student, options))
    steps = planned_steps(options, recipe, math.ceil(len(student.texts.tokens) / options.batch_size))
    if steps != 0:
        # Without a record, MODEL may have been trained on the rows that are held out now.
        sets = replace(encoded, split=replace(encoded.split, unseen=bool(encoded.split.unseen)))
        manifest = sets.record_training(student.model.manifest, files)
        student = replace(student, model=replace(student.model, manifest=manifest))
    if steps == 0 and options.student and "head.weight" not in student.model.weights:
        raise InputError(f"--student {options.student} has no head for these labels, so it needs steps of training.")
    parties = Parties(recipe, teachers, student, kept_layers, steps)
    _check_recipe(parties)
    return parties


def _unseen(sources: Sources, held_out: HeldOut) -> list[Text]:
    """A student that was taught the texts on which it is scored would seem better than it is."""
    files = sources.files
    if not sources.unlabelled:
        return []
    scored = list(chain((files.data.texts[row] for row in held_out.rows), *(e.texts for e in files.others.values())))
    texts = list(compress(sources.unlabelled, ~np.isin(text_hashes(sources.unlabelled), text_hashes(scored))))
    if left_out := len(sources.unlabelled) - len(texts):
        log.warning(f"{left_out:,} of the --unlabelled texts are also evaluation or test rows, and are left out.")
    return texts


def _teacher(location: Location, model: Model) -> Model:
    other = open_model(location)
    if not _has_same_outputs(other, model):
        own, wanted = other.manifest, model.manifest
        found = f"{own.task} with {shown(own.labels, 5)}" if own.labels else "no trained head"
        raise InputError(
            f"--teacher {location} has {found}, and {model.name} has {wanted.task} with {shown(wanted.labels, 5)}. "
            "Fine-tune it on the same labels first."
        )
    return _answering_like(other, model, keep_head=True)


def _student(location: Location, model: Model) -> Model:
    other = open_model(location)
    return _answering_like(other, model, keep_head=_has_same_outputs(other, model))


def _has_same_outputs(other: Model, model: Model) -> bool:
    own, wanted = other.manifest, model.manifest
    same_labels = sorted(own.labels) == sorted(wanted.labels) or wanted.task == "regression"
    return bool(own.labels) and own.task == wanted.task and same_labels


def _answering_like(other: Model, model: Model, *, keep_head: bool) -> Model:
    """It reads the same columns, and has the same outputs in the same order."""
    own, wanted = other.manifest, model.manifest
    if keep_head and wanted.task != "regression" and own.labels != wanted.labels:
        order = list(map(own.labels.index, wanted.labels))
        head = {name: other.weights[name][order] for name in ("head.weight", "head.bias")}
        other = replace(other.plain(), weights={**other.weights, **head})
    other = other.for_task(wanted.task, wanted.labels, keep_head=keep_head)
    manifest = replace(wanted, length_limit=own.length_limit)
    return with_length(replace(other, manifest=manifest), min(wanted.max_length, own.length_limit))


def _distillation(given: Distillation, teacher: Party, student: Party, options: CompressOptions) -> Distillation:
    settings = replace(given, temperature=options.temperature or given.temperature)
    if options.distill:
        settings = replace(settings, mode=options.distill, matches=None)
    aligned = np.array_equal(teacher.texts.tokens.lengths, student.texts.tokens.lengths)
    has_labels, more = student.sets.training.targets is not None, options.teacher or options.unlabelled
    if settings.mode is None and options.recipe:
        plain = has_labels and settings == Distillation() and not (more or options.student)
        settings = replace(settings, mode="none" if plain else "logits")
    elif settings.mode is None:
        settings = replace(settings, mode="hidden" if aligned else "logits")
        if not aligned:
            log.info("Student and teacher split the text into other tokens, so only logits are distilled.")

    mode, hint, alone = settings.mode, "Use --distill logits.", aligned and not options.teacher
    if not options.recipe and mode == "hidden" and alone:
        settings = replace(settings, noise=NOISE)
    if settings.noise and (mode == "none" or not alone):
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


def _check_recipe(parties: Parties) -> None:
    recipe, config, teacher = parties.recipe, parties.student.model.config, parties.teachers[0].model.config.spec
    spec = config.spec
    if len({each.steps is None for each in recipe.rounds}) > 1:
        raise InputError("Only some of the recipe's rounds have steps. Give them to all, or to none.")
    for number, each in enumerate(recipe.rounds, start=1):
        heads, widths = each.heads or spec.heads, each.widths or spec.widths
        for name, wanted, present in (("heads", heads, spec.heads), ("widths", widths, spec.widths)):
            if len(wanted) != len(present) or np.any(np.greater(wanted, present)):
                raise InputError(
                    f"The recipe's round {number} has the {name} {list(wanted)}, and the model then has "
                    f"{list(present)}. Give one number for each layer, and none that is larger."
                )
        spec = _narrowed(replace(spec, heads=heads, widths=widths), each.hidden_size or spec.hidden_size, number)
        if recipe.distillation.mode == "layerwise" and spec.hidden_size != teacher.hidden_size:
            raise InputError("--distill layerwise needs a student as wide as its teacher. Use --distill hidden.")
        matches_for(recipe.distillation, spec, teacher, parties.pairs)
    check_rules(recipe, replace(config, spec=spec), len(config.labels))
    if (steps := parties.steps) is not None:
        for done in range(len(recipe.rounds) - 1):
            steps -= round(Replay(recipe.rounds).part(done) * steps)
        check_length(recipe, steps)
        if recipe.distillation.mode == "layerwise" and 0 < steps < len(spec.heads):
            log.warning(f"--distill layerwise trains a layer a step, so {steps} leave out some of {len(spec.heads)}.")


def _narrowed(spec: Spec, width: int, number: int) -> Spec:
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
