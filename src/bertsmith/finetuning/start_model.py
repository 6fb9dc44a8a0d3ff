"""Chooses the default model for a text, and checks that a model suits the data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tokenizers import Tokenizer

from bertsmith.choices import DEFAULT_MODEL, MULTILINGUAL_MODEL, Location
from bertsmith.data.coverage import NOTABLE_UNKNOWN, check_readable, fertility, sample_words, unknown_share
from bertsmith.data.examples import Examples
from bertsmith.data.formats.header import quote_names
from bertsmith.data.schema.labels import are_unnamed, matches
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles
from bertsmith.inference.files import read_tokenizer
from bertsmith.inference.hub import locate
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import FinetuneOptions, ProfileOptions
from bertsmith.registry import TASKS, LabelKind
from bertsmith.tasks.base import task_class

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=FinetuneOptions | ProfileOptions)

# English has 1.0 to 1.2 tokens a word, and up to this the other tokenizer need not be downloaded.
ENGLISH_FERTILITY = 1.25
# The English tokenizer's tokens for each of the multilingual one's: under 1 in English, jargon too; 1.8 in Indonesian.
CLEARLY_WORSE = 1.15


def with_default_model(options: OptionsT, files: DataFiles | None) -> OptionsT:
    """Fill in --model if it was not given."""
    if options.model:
        return options
    model = choose_model(files.data.source, sample_words(files.data.texts)) if files else DEFAULT_MODEL
    return replace(options, model=model)


def open_to_measure(
    given: Location | None, source: str, words: Sequence[str], open_: Callable[[Location], Model]
) -> Model | None:
    """Open the start model for `check`, which only warns of what would stop training. None without the default."""
    try:
        model = open_(given or choose_model(source, words))
    except InputError as error:
        if given:
            raise
        log.warning(f"Lengths in tokens were not measured. {error}")
        return None
    try:
        check_readable(model.name, model.tokenizer, source, words)
    except InputError as error:
        log.warning(f"Training would stop here. {error}")
    return model


def choose_model(source: str, words: Sequence[str]) -> str:
    """Choose between the English and the multilingual default, by their tokenizers alone."""
    english = _load_tokenizer(DEFAULT_MODEL)
    if (unknown := unknown_share(english, words)) >= NOTABLE_UNKNOWN:
        reason = f"cannot read {unknown:.0%} of its characters"
    elif (pieces := fertility(english, words)) > ENGLISH_FERTILITY and pieces > CLEARLY_WORSE * (
        fewer := fertility(_load_tokenizer(MULTILINGUAL_MODEL), words)
    ):
        reason = f"needs {pieces:.1f} tokens a word, and this one {fewer:.1f}"
    else:
        return DEFAULT_MODEL
    log.info(f"{source}: the default model is {MULTILINGUAL_MODEL}, since the English one {reason}.")
    return MULTILINGUAL_MODEL


def check_ids_are_named(model: Model, data: Examples, labels: Sequence[str]) -> None:
    """Refuse ids that may stand for the classes of the model's head, in an order that nothing states."""
    head = model.manifest
    ids = list(map(str, range(len(head.labels))))
    if head.task == data.task and head.make_task().has_classes and list(labels) == ids and not are_unnamed(head.labels):
        raise InputError(
            f"{data.source} has ids for labels, and {model.name} has the classes {quote_names(head.labels, 5)}. "
            "To train its head on, give --classes FILE, with the name of each id on a line. For other classes, add "
            "--new-head."
        )


def lone_new_class(data: Examples, options: FinetuneOptions) -> list[str]:
    """Name the file's only class, if --model is a classifier that can gain it. No new head could be trained on it."""
    classes = list(set(task_class(data.task).classes(data))) if TASKS[data.task] is LabelKind.CLASS else []
    if len(classes) != 1 or options.new_head or options.from_scratch or not options.model:
        return []
    model = open_model(options.model)
    return classes if grown_labels(model, data, classes) else []


def grown_labels(model: Model, data: Examples, labels: Sequence[str]) -> list[str] | None:
    """Return the head's labels and then the file's new ones, if the file continues the head's work.

    It does if half of either side's classes are the other's too. One shared name, such as "other", is chance. Ids
    count only if all of the head's recur. A file of one class can mean nothing else.
    """
    head = model.manifest
    alone = len(labels) == 1 and TASKS[data.task] is LabelKind.CLASS
    if not head.labels or head.task != data.task or not (alone or head.make_task().matches(data)):
        return None
    new = [label for label in labels if not matches([label], head.labels)]
    shared, grown = len(labels) - len(new), [*head.labels, *new]
    least = len(head.labels) if are_unnamed(head.labels) else min(len(labels), len(head.labels)) / 2 * (not alone)
    return grown if new and shared >= least and replace(head, labels=grown).make_task().fits(data) else None


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        tokenizer = read_tokenizer(locate(name))
    except InputError as error:
        raise InputError(f"{error} It is needed to choose the default model; --model names one instead.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
