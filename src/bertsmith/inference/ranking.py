"""Tell which models can rerank, and when a model and its data imply --task ranking."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.inference.files import read_json
from bertsmith.inference.hub import locate
from bertsmith.inference.manifest import Manifest, class_labels, read_manifest
from bertsmith.options import CheckOptions, CompressOptions, EvaluateOptions, FinetuneOptions
from bertsmith.registry import RANKING_TASK, ranks
from bertsmith.tasks.ranking.reading import USUAL_COLUMNS, holds_passages
from bertsmith.tasks.ranking.task import Ranking

log = logging.getLogger(__name__)

Options = TypeVar("Options", bound=FinetuneOptions | CheckOptions | CompressOptions | EvaluateOptions)


def can_rerank(manifest: Manifest) -> bool:
    """Tell whether the model gives a pair of texts one number."""
    takes_pairs = not manifest.columns or len(manifest.columns.text) == 2
    return takes_pairs and len(manifest.labels) == 1 and not manifest.make_task().has_classes


def as_ranker(manifest: Manifest, name: Location) -> Manifest:
    """Return the manifest of a cross-encoder as that of a reranker, and refuse any other model."""
    if not can_rerank(manifest):
        raise InputError(
            f"{name} cannot rerank: it does not give a pair of texts one score. "
            f"Train it first: bertsmith finetune --task {RANKING_TASK}."
        )
    if ranks(manifest.task):
        return manifest
    # A regressor's record is of pairs, and says nothing of queries.
    columns = manifest.columns or USUAL_COLUMNS
    return replace(manifest, task=RANKING_TASK, columns=columns, layout=None, held_out=None, trained_texts=None)


def with_implied_ranking(options: Options) -> Options:
    """Fill in --task for a reranker, and for a cross-encoder that is given queries with passages.

    With --text, such a file has been a classifier's or a regressor's pairs since 0.1.0, and stays so.
    """
    if options.task or not options.model:
        return options
    suits = holds_passages(options, options.data)
    with suppress(InputError):  # opening the model says what is wrong with it
        if not (suits or Path(options.model).is_dir()):
            return options
        manifest = read_manifest(locate(options.model))
        if manifest and ranks(manifest.task):
            starts_anew = getattr(options, "new_head", False) and not suits
            return options if starts_anew else replace(options, task=RANKING_TASK)
        if suits and is_cross_encoder(options.model):
            if not as_list(options.text) and not (manifest and manifest.columns):
                return replace(options, task=RANKING_TASK)
            log.info(f"{options.data} is read as separate pairs. To rank each query's passages, add --task ranking.")
    return options


def is_cross_encoder(model: Location) -> bool:
    """Tell, without its weights, whether a model gives a pair of texts one number."""
    if manifest := read_manifest(folder := locate(model)):
        return can_rerank(manifest)
    config = read_json(folder / "config.json")
    return len(class_labels(config)) == 1 and Ranking.architecture in str(config.get("architectures"))
