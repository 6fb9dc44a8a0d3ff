"""`audit`, from the examples to the ranked file: encode once, predict each fold from the others, score, write."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bertsmith.auditing.features import encoder_features, join_sides, keyword_features, tfidf_features
from bertsmith.auditing.regression import Folds, View, blend, cross_fit
from bertsmith.auditing.review import Review
from bertsmith.auditing.scores import MIN_TEXTS, SUSPECT, Verdicts, judge, rare_outputs
from bertsmith.data.coverage import check_readable, sample_words
from bertsmith.data.documents import SHORT_WINDOW
from bertsmith.data.examples import Examples
from bertsmith.data.formats.header import quote_names
from bertsmith.data.formats.table import format_count
from bertsmith.data.repeats import report_repeats, text_hashes
from bertsmith.data.schema.layouts import LAYOUTS
from bertsmith.data.splits import assign_folds, group_copies
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import with_windows
from bertsmith.finetuning.start import starting_network
from bertsmith.finetuning.start_model import choose_model
from bertsmith.inference.manifest import trained_rows
from bertsmith.inference.writers import CELLS
from bertsmith.model.io.folder import Model, open_model
from bertsmith.options import AuditOptions
from bertsmith.results import AuditResult
from bertsmith.tasks.base import Dataset, Task, task_class
from bertsmith.tasks.head import make_head
from bertsmith.training.device import choose_device, choose_dtype

log = logging.getLogger(__name__)

FOLDS = 5
MIN_DIFFERENT_TEXTS = 2 * FOLDS
MAX_LOGITS = 100_000_000  # answers times outputs; about ten arrays of that size are held at once
ENCODER_PENALTY, TFIDF_PENALTY, KEYWORD_PENALTY = 0.4, 0.1, 3.0  # fixed, since the blend rescales the logits
MAX_CONFUSIONS = 5


def audit(review: Review, out: Path, options: AuditOptions) -> AuditResult:
    examples, device = review.examples, choose_device(options.device)
    task = _make_task(examples, options)
    report_repeats(examples, {})
    model = _open_encoder(examples, task, options)
    sides = _encode_sides(examples, task, model)
    data, groups = sides[0], _group_copies(examples, sides)
    task = replace(task, positive_label=task.positive_class(data))
    log.info(f"Task: {task.name} of {format_count(len(groups), 'row')}, read by {model.name}")

    owners = np.repeat(data.example_ids, data.tokens.answers)  # [answers]: each one's example
    folds = _make_folds(examples, task, groups, owners)
    rare = rare_outputs(task, data, groups[owners])
    if rare.all():
        raise InputError(f"No class of {examples.source} has {MIN_TEXTS} different texts to learn from. Add rows.")
    logits = _predict_out_of_sample(examples, sides, model, task, folds, rare, device)
    verdicts = judge(task, logits, data, rare)

    scores = np.array([each.max() for each in data.by_example(verdicts.scores)])  # a sentence's is its worst word's
    _write(review, out, scores, verdicts, data if task.per_token else None)
    return AuditResult(
        examples=len(scores),
        task=task.name,
        model=model.name,
        metrics=task.metrics(verdicts.decisions, data),
        beats_constant=task.beats_constant(verdicts.decisions, data),
        positive_label=task.positive_label,
        suspects=int(np.sum(scores > SUSPECT)),
        confusions=[(*pair, count) for pair, count in verdicts.confusions.most_common(MAX_CONFUSIONS)],
        too_rare=_report_rare(task, examples, data, rare),
    )


def _make_task(examples: Examples, options: AuditOptions) -> Task:
    """Build the file's task. Without a segmentation, a tagger has one answer for each of the file's own words."""
    kind = task_class(examples.task)
    task = kind(kind.new_labels(examples), first_metrics=LAYOUTS[options.layout].metrics if options.layout else ())
    answers = sum(map(len, examples.texts)) if task.per_token else len(examples.texts)
    if answers * len(task.labels) > MAX_LOGITS:
        raise InputError(
            f"{examples.source} has {answers:,} labels to judge and {len(task.labels):,} classes, and the limit for "
            f"their product is {MAX_LOGITS:,}. Audit it in parts."
        )
    return task


def _open_encoder(examples: Examples, task: Task, options: AuditOptions) -> Model:
    words = sample_words(examples.texts)
    model = open_model(options.model or choose_model(examples.source, words))
    if trained_on := trained_rows(examples, model.manifest)[1]:
        raise InputError(
            f"{model.name} was trained on about {trained_on:,} rows of {examples.source}, and would vouch for their "
            "wrong labels. Leave out --model, or give the model that it started from."
        )
    check_readable(model.name, model.tokenizer, examples.source, words)
    model = model.plain().for_task(task.name, list(task.labels), keep_head=False)
    config = replace(model.config, spec=replace(model.config.spec, mean_pooling=True))
    manifest = replace(model.manifest, columns=None, split_text=False)  # a pair's texts are read one by one
    model = with_windows(replace(model, config=config, manifest=manifest), options.max_length)
    windows = model.manifest.windows
    short = windows and replace(windows, size=min(windows.size, SHORT_WINDOW))
    return replace(model, manifest=replace(model.manifest, windows=short))


def _encode_sides(examples: Examples, task: Task, model: Model) -> list[Dataset]:
    """Tokenize the texts, or each side of the pairs: a frozen encoder makes little of a joined pair."""
    if task.per_token:
        return [task.encode(model.tokenizer, examples)]
    sides = zip(*examples.texts, strict=True)
    return [task.encode(model.tokenizer, replace(examples, texts=list(zip(side)))) for side in sides]


def _group_copies(examples: Examples, sides: Sequence[Dataset]) -> np.ndarray:
    """Give each example a hash that it shares with its copies."""
    rows = join_sides(sides)
    # A pair in the other order is a copy too.
    texts = examples.texts if len(sides) == 1 else [tuple(sorted(pair, key=str.casefold)) for pair in examples.texts]
    groups = group_copies(text_hashes(texts), rows.tokens, rows.example_ids)
    if len(distinct := np.unique(groups)) < MIN_DIFFERENT_TEXTS:
        raise InputError(
            f"{examples.source} has {format_count(len(distinct), 'different text')}, and each label is judged from "
            f"the others. Give at least {MIN_DIFFERENT_TEXTS}."
        )
    return groups


def _make_folds(examples: Examples, task: Task, groups: np.ndarray, owners: np.ndarray) -> Folds:
    first_rows: dict[object, int] = {}
    for row, key in enumerate(zip(groups.tolist(), examples.labels or (), strict=True)):
        first_rows.setdefault(key, row)
    held = [np.flatnonzero(np.isin(owners, rows)) for rows in assign_folds(groups, task.strata(examples), FOLDS)]
    return Folds(held, np.isin(owners, list(first_rows.values())))


def _predict_out_of_sample(
    examples: Examples,
    sides: Sequence[Dataset],
    model: Model,
    task: Task,
    folds: Folds,
    rare: np.ndarray,
    device: torch.device,
) -> np.ndarray:
    """Return logits [answers, outputs], each from regressions that were fitted on the other `folds` of answers."""
    data, head = sides[0], make_head(task, sides[0], smoothing=0)
    network = starting_network(model, head, seed=0).to(device).eval()
    states = encoder_features(network, sides, choose_dtype("auto", device, model.spec.hidden_size))
    terms = tfidf_features(examples.texts, sides, len(task.labels))
    views: list[tuple[View, float]] = [(lambda _: states, ENCODER_PENALTY), (lambda _: terms, TFIDF_PENALTY)]
    if not task.per_token and np.median(sum(side.tokens.lengths for side in sides)) > SHORT_WINDOW:
        views.append((partial(keyword_features, task, sides), KEYWORD_PENALTY))

    log.info(f"Predicting each of {FOLDS} folds from the others")
    targets = head.targets(data)
    logits = [cross_fit(view, penalty, targets, folds, head) for view, penalty in views]
    learnable = ~rare[targets] if task.has_classes and targets.ndim == 1 else np.ones(len(targets), bool)
    return blend(logits, targets, learnable & folds.distinct, head) * head.unit


def _write(review: Review, out: Path, scores: np.ndarray, verdicts: Verdicts, tagged: Dataset | None) -> None:
    order = np.argsort(-scores, kind="stable").tolist()
    added = {
        "suggested": [review.label(at, verdicts.suggested[at]) for at in order],
        "score": [CELLS["score"](scores[at]) for at in order],
    }
    if tagged:
        doubts = tagged.by_example(np.where(verdicts.decisions == tagged.truth, 0, verdicts.scores))
        added["words"] = [_doubtful_words(review.examples.texts[at], doubts[at]) for at in order]
    review.write(out, order, added)
    log.info(f"Wrote {format_count(len(order), 'row')} to {out}, the likeliest errors first")


def _doubtful_words(words: Sequence[str], doubts: np.ndarray) -> str:
    """List the words whose tag is suspect, or else the most doubtful one, each with its position from 1."""
    chosen = (doubts > SUSPECT) | ((doubts == doubts.max()) & (doubts > 0))
    return "|".join(f"{words[at]} ({at + 1})" for at in np.flatnonzero(chosen).tolist())


def _report_rare(task: Task, examples: Examples, data: Dataset, rare: np.ndarray) -> list[str]:
    """Warn of the classes whose rows cannot be judged, and return their names."""
    given = np.isin(np.arange(len(rare)), data.truth) & task.has_classes
    names = [task.labels[at] for at in np.flatnonzero(rare & given).tolist()]
    if names:
        log.warning(
            f"{examples.source}: fewer than {MIN_TEXTS} different texts have {quote_names(names, 5)}, so those labels "
            "cannot be judged and are not among the suspects. Check them by hand."
        )
    return names
