"""Decides whether a file has few labels, and gathers what adds to them: the classes' names and unlabelled texts."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bertsmith.data.batching import take_within
from bertsmith.data.examples import Examples
from bertsmith.data.formats.table import format_count
from bertsmith.data.repeats import text_hashes
from bertsmith.data.splits import HeldOut, fingerprint
from bertsmith.data.tokens import locate_rows, tokenize
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, Datasets, FewLabels, Split
from bertsmith.finetuning.few_labels.pooling import can_pool_mean
from bertsmith.inference.manifest import trained_rows
from bertsmith.model.io.folder import Model
from bertsmith.options import BuildOptions, FinetuneOptions
from bertsmith.registry import TASKS, LabelKind

log = logging.getLogger(__name__)

MOST_ROWS_PER_CLASS = 50  # on average
MOST_DOCUMENTS_PER_CLASS = 20  # from more, excerpts find a deciding sentence, which a mean of all tokens hides
MOST_ROWS = 5000
MOST_UNLABELLED_ROWS, MOST_UNLABELLED_TOKENS = 20_000, 400_000
FOLDS = 5
ENOUGH_VALIDATION_ROWS = 200  # as many as a file of 2,000 rows holds out


def has_few_labels(model: Model, files: DataFiles, options: FinetuneOptions) -> bool:
    """Tell whether a new classifier is to start from few labels or none. Refuse none where that cannot be."""
    data = files.data
    obstacles = {
        f"--task {data.task}": TASKS[data.task] is not LabelKind.CLASS,
        "pairs of texts": len(data.columns.text) > 1 or bool(options.split_text),
        "random weights": options.from_scratch or options.head_init == "random",
        "--patience or --eval-every": bool(options.patience or options.eval_every),  # tuning has no head to score
        "--recipe": isinstance(options, BuildOptions) and bool(options.recipe),  # it counts on the model's own layers
        f"{model.name}, which cannot pool its tokens' mean": not options.from_scratch and not can_pool_mean(model),
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), None)
    if data.labels is None and obstacle:
        raise InputError(f"{data.source} has no labels, and the names of classes do not do for {obstacle}.")
    if data.labels is None and files.out_of_scope:
        raise InputError(f"{data.source} has no labels, and --out-of-scope needs some. Leave it out.")
    if obstacle or "head.weight" in model.weights:
        return False
    if data.labels is None:
        return True
    per_class = len(data.texts) / len(model.manifest.labels)
    if len(data.texts) > MOST_ROWS or per_class > MOST_ROWS_PER_CLASS:
        return False
    return per_class <= MOST_DOCUMENTS_PER_CLASS or not _has_long_documents(model, data, options.max_length)


def _has_long_documents(model: Model, data: Examples, max_length: int | None) -> bool:
    """Tell whether most rows will be read in windows."""
    if max_length and max_length <= model.manifest.length_limit:
        return False
    with locate_rows(data.place):  # the tokenizer may still cut them at the model's length
        return bool(np.median(tokenize(model.tokenizer, data.texts).lengths) >= model.manifest.max_length)


def cross_validation(model: Model, files: DataFiles, options: FinetuneOptions) -> Split | None:
    """Plan to validate on every row in turn, unless something needs rows that the final model has never seen.

    Compression does, to judge what it ships, and --minutes is the time of one training.
    """
    data = files.data
    needs_rows = isinstance(options, BuildOptions) or options.minutes
    if needs_rows or files.evaluations or data.labels is None or trained_rows(data, model.manifest)[1]:
        return None
    # With more folds than a class has rows, each would lack rows of just the classes that it is scored on.
    folds = int(np.clip(np.median(list(Counter(files.strata).values())), 2, FOLDS))
    return Split(HeldOut(fingerprint(data.texts), []), unseen=True, folds=folds)


def with_enough_folds(datasets: Datasets, options: FinetuneOptions) -> Datasets:
    """Keep the first folds that have enough rows, since each costs a training. A threshold needs all the rows."""
    ends = np.cumsum([len(fold) for fold in datasets.folds])
    count = 1 + int(np.searchsorted(ends, ENOUGH_VALIDATION_ROWS))
    if count < len(ends) and options.steps != 0 and not (options.min_precision or options.out_of_scope):
        rows = np.sort(np.concatenate(datasets.folds[:count]))
        evaluations = {name: data.take(rows) for name, data in datasets.evaluations.items()}
        folds = [np.searchsorted(rows, fold) for fold in datasets.folds[:count]]
        datasets = replace(datasets, evaluations=evaluations, folds=folds)
    if datasets.folds:
        validated, folds_of = len(datasets.validation.tokens), format_count(len(datasets.folds), "fold")
        log.info(f"Few labels: validating on {validated:,} rows in {folds_of}, then training on all {ends[-1]:,}")
    return datasets


def with_other_texts(datasets: Datasets, model: Model, files: DataFiles, options: FinetuneOptions) -> Datasets:
    """Tokenize the names of the classes, and a sample of the unlabelled texts that are scored nowhere."""
    data, task = files.data, datasets.task
    described = class_texts(task.labels, files.descriptions)
    if data.labels is None and (unread := [name for at, name in enumerate(task.labels) if at not in described]):
        raise InputError(
            f"{data.source} has no labels, and the class {unread[0]!r} of --classes has no words of its own to go by. "
            "Describe it after a colon, as in 'P1: the service is down'."
        )
    names = None
    if described:
        names = task.unlabelled(model.tokenizer, [(text,) for text in described.values()])
        names = replace(names, example_ids=-1 - np.arange(len(described)), targets=np.array(list(described)))

    own = [] if data.labels else [data.texts[row] for row in datasets.training.example_ids.tolist()]
    texts = [*own, *files.unlabelled]
    scored = [data.texts[row] for row in datasets.split.held_out.rows] if own else data.texts
    scored = [*scored, *(text for each in files.others.values() for text in each.texts)]
    usable = np.flatnonzero(~np.isin(text_hashes(texts), text_hashes(scored)))
    if left_out := len(texts) - len(usable):
        log.info(f"Self-training leaves out {left_out:,} unlabelled texts that are labelled or scored elsewhere")
    texts = [texts[row] for row in np.random.default_rng(options.seed).permutation(usable)[:MOST_UNLABELLED_ROWS]]
    tokens = None
    if texts:
        with locate_rows(lambda row: f"The unlabelled text {texts[row][0][:40]!r}"):
            tokens = task.unlabelled(model.tokenizer, texts).tokens
        tokens = tokens.take(take_within(np.arange(len(tokens)), tokens.lengths, MOST_UNLABELLED_TOKENS, min_rows=1))
    return replace(datasets, few_labels=FewLabels(names, tokens))


def class_texts(labels: Sequence[str], descriptions: Mapping[str, str]) -> dict[int, str]:
    """Write each class as a text, by its index. A name such as 3, c12 or LABEL_0 says nothing, and gives none."""
    words = [" ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_/|.-]", " ", label).lower().split()) for label in labels]
    letters = ["".join(filter(str.isalpha, each)) for each in words]
    counts, texts = Counter(letters), {}
    for index, (label, name, own) in enumerate(zip(labels, words, letters, strict=True)):
        is_word = counts[own] == 1 and len(own.encode()) >= 3
        if text := ": ".join(filter(None, [name if is_word else "", descriptions.get(label)])):
            texts[index] = text
    return texts
