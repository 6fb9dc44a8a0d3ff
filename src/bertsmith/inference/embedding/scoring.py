"""`evaluate` for an embedder, alone or against another."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bertsmith.choices import Location
from bertsmith.errors import InputError
from bertsmith.inference.embedding.vectors import embed_texts, embedding_settings
from bertsmith.inference.predictor import CutRows, LoadedModel
from bertsmith.inference.session import Session
from bertsmith.options import EvaluateOptions
from bertsmith.results import Difference, EvaluateResult
from bertsmith.retrieval.collection import ScoredPairs, SearchData, Triplets
from bertsmith.retrieval.evaluation import Evaluation, evaluate_embedder, uses_cosine
from bertsmith.retrieval.reading import read_search_data
from bertsmith.retrieval.splits import query_hashes
from bertsmith.tasks.comparison import drop_interval

log = logging.getLogger(__name__)


class _Scored(NamedTuple):
    result: EvaluateResult
    found: Evaluation
    seen: np.ndarray  # [examples]: whether the model may have been trained on each


def score_embedders(model: LoadedModel, other: LoadedModel | None, options: EvaluateOptions) -> EvaluateResult:
    """Score an embedder. With an `other`, each searches with its own vectors, and they are compared query by query."""
    if other and not other.manifest.embedding:
        raise InputError(f"{options.against} is no embedding model. Give --against one, or add --task embedding.")
    if options.out is not None:
        raise InputError("--out takes the rows whose label changes, and an embedding model gives none. Leave it out.")
    data = read_search_data(options.data, options)
    new = _score(model, options.model, data)
    if not (other and options.against):
        return new.result
    old = _score(other, options.against, data)
    gains, unseen = new.found.contributions - old.found.contributions, ~new.seen & ~old.seen

    def difference(part: np.ndarray) -> Difference:
        interval = drop_interval(part, seed=0)
        return Difference(metric=new.found.metric, value=float(part.mean()), interval=interval, examples=len(part))

    has_unseen = 0 < unseen.sum() < len(unseen) and not isinstance(data, ScoredPairs)
    on_unseen = difference(gains[unseen]) if has_unseen else None
    return replace(new.result, against=old.result, difference=difference(gains), unseen_difference=on_unseen)


def _score(model: LoadedModel, name: Location, data: SearchData) -> _Scored:
    cosine, cuts = uses_cosine(embedding_settings(model.manifest).similarity, name), CutRows()
    found = evaluate_embedder(
        lambda texts, query: embed_texts(model, texts, query=query, cuts=cuts), data, cosine=cosine
    )
    cuts.report(data.source, model.manifest)
    hashes, trained = query_hashes(data), model.manifest.trained_texts
    if isinstance(data, Triplets):
        places = {query: at for at, query in enumerate(data.queries)}
        hashes = hashes[[places[row[0]] for row in data.rows]]
    trained_on, seen, unseen_metrics = trained.estimate(hashes) if trained else 0, np.zeros(len(hashes), bool), None
    if trained and trained_on:
        log.warning(
            f"{data.source}: {name} was trained on about {trained_on:,} of {len(hashes):,} examples, so its scores on "
            "the whole file are too high. Evaluate it on some that it has not seen."
        )
        seen = trained.contains(hashes)
        if not seen.all() and not isinstance(data, ScoredPairs):  # a correlation is no mean over the pairs
            unseen_metrics = {metric: float(found.by_example[metric][~seen].mean()) for metric in found.metrics}
    result = EvaluateResult(
        examples=found.examples,
        metrics=found.metrics,
        backend="onnx" if isinstance(model.network, Session) else "torch",
        trained_on=trained_on,
        unseen_metrics=unseen_metrics,
    )
    return _Scored(result, found, seen)
