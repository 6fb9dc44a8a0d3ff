"""What an embedder's compression reads, checked and tokenized into the same setup as a classifier's."""

import logging
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.compression.constraint import warn_of_few_rows
from bertsmith.compression.embedding.scoring import Search, SearchDatasets, SearchSet
from bertsmith.compression.embedding.texts import (
    LONGEST_QUERY,
    SearchTexts,
    as_search,
    excerpts,
    hold_out,
    read_texts,
    texts_of,
)
from bertsmith.compression.inputs import CompressionInputs, choose_method
from bertsmith.compression.recipe.file import read_recipe
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.compression.setup import CompressionSetup, prepare
from bertsmith.data.examples import Examples, Text
from bertsmith.data.repeats import text_hashes
from bertsmith.data.schema.columns import Columns
from bertsmith.data.splits import HeldOut, fingerprint
from bertsmith.data.tokens import Tokens, locate_rows
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, Split, with_length
from bertsmith.finetuning.embedder.files import SearchFiles
from bertsmith.flags import as_list, flag_name
from bertsmith.inference.embedding.vectors import embedding_settings
from bertsmith.model.io.folder import Model
from bertsmith.options import BuildOptions, CompressOptions
from bertsmith.retrieval.beir import for_validation
from bertsmith.retrieval.evaluation import uses_cosine
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.embedding.task import Embedding

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 1_500_000  # the most that pruning trains on by default
EXCERPT_CHARACTERS = 90  # for each long document, so that a pruned encoder also trains on rows as short as queries


@dataclass(frozen=True)
class EmbedderInputs:
    data: SearchTexts
    evaluations: dict[str, SearchTexts]
    test: SearchTexts | None
    unlabelled: SearchTexts | None  # only trained on: in a search, they might be answers that nobody has judged
    recipe: Recipe | None
    tuned_on: SearchFiles | None  # in `build`

    @staticmethod
    def read(options: CompressOptions | BuildOptions, files: SearchFiles | None = None) -> "EmbedderInputs":
        """Read the files, other than those that fine-tuning has read."""
        if files:
            data, evaluations = texts_of(files.data), {name: texts_of(each) for name, each in files.evaluations.items()}
            test = texts_of(files.test, is_test=True) if files.test else None
        else:
            data = read_texts(options.data, options)
            evaluations = {str(path): read_texts(for_validation(path), options) for path in as_list(options.eval)}
            test = read_texts(options.test, options, is_test=True) if options.test else None
        plain = replace(options, text=(), label=None, layout=None)
        unlabelled = read_texts(options.unlabelled, plain) if options.unlabelled else None
        recipe = read_recipe(Path(options.recipe)) if options.recipe else None
        return EmbedderInputs(data, evaluations, test, unlabelled, recipe, files)

    def fingerprints(self) -> dict[str, Any]:
        return {
            "data": self.data.fingerprint,
            "eval": [each.fingerprint for each in self.evaluations.values()],
            "test": self.test.fingerprint if self.test else None,
            "unlabelled": self.unlabelled.fingerprint if self.unlabelled else None,
            "recipe": fingerprint([asdict(self.recipe)]) if self.recipe else None,
        } | (self.tuned_on.fingerprints() if self.tuned_on else {})

    def _warn_if_trained_on(self, model: Model) -> None:
        trained = model.manifest.trained_texts
        for texts in (*self.evaluations.values(), *([self.test] if self.test else [])):
            if (
                trained
                and texts.judgments
                and (count := trained.estimate(text_hashes(list(zip(texts.queries.values())))))
            ):
                log.warning(
                    f"{texts.source}: {model.name} was trained on about {count:,} of {len(texts.queries):,} queries. "
                    "Scores on them will be too high."
                )

    def _check(self, model: Model, options: CompressOptions) -> None:
        """Refuse what would take the vectors out of the original's space, or cannot apply to them."""
        recipe, manifest = self.recipe or Recipe(), model.manifest
        for name in ("student", "teacher", "vocab_size", "min_precision", "out_of_scope"):
            if getattr(options, name):
                raise InputError(f"{flag_name(name)} does not work with an embedding model. Leave it out.")
        if recipe.vocab_size or {each.hidden_size for each in recipe.rounds} - {None, model.spec.hidden_size}:
            raise InputError(
                "An embedding model keeps its vocabulary and its width. "
                "Leave vocab_size and hidden_size out of the recipe."
            )
        if choose_method(options, self.recipe, manifest) == "cascade":
            raise InputError(
                "An embedding model has no cascade: a student cannot tell which of its vectors are wrong. "
                "Leave out --method to get a student for queries beside the encoder, or use --method student."
            )
        uses_cosine(embedding_settings(manifest).similarity, model.name)

    def prepare(self, model: Model, options: CompressOptions) -> CompressionSetup:
        """Hold a search out, and tokenize."""
        self._check(model, options)
        if not self.tuned_on:  # which has warned of it
            self._warn_if_trained_on(model)
        model, seed = with_length(model, options.max_length), options.seed
        test = as_search(self.test, seed, whole=True) if self.test else None
        searches = {name: as_search(each, seed) for name, each in self.evaluations.items()}
        scored = [*searches.values(), *([test] if test else [])]
        training = self.data.without_queries_of(scored)
        if not searches:
            training, searches["held out"] = hold_out(training, model.manifest.trained_texts, seed)
        if self.unlabelled:
            training = training.with_texts_of(self.unlabelled.without_queries_of([*scored, *searches.values()]))
        if not training.documents:
            raise InputError(f"Every text of {training.source} is a query that is scored. Add others to train on.")
        first = next(iter(searches.values()))
        measure = "nDCG@10" if first.judgments else "agreement with the original's neighbours"
        log.info(
            f"Candidates are judged by {measure}: {len(first.queries):,} queries, {len(first.documents):,} documents"
        )

        if options.targets_max_drop and first.judgments:
            warn_of_few_rows(options, len(first.queries), "queries")

        documents, queries = list(training.documents.values()), list(training.queries.values())
        long = [text for text in documents if len(text) > LONGEST_QUERY]
        short = excerpts(long, queries, EXCERPT_CHARACTERS * len(long), np.random.default_rng(seed))
        tokens = tokenize_side(model, documents, query=False, source=training.source)
        if queries or short:
            tokens = tokens.followed_by(tokenize_side(model, [*queries, *short], query=True))
        evaluations = {name: _search_set(model, each) for name, each in searches.items()}
        queries_only = choose_method(options, self.recipe, model.manifest) == "student"
        task = Search((), measure=next(iter(evaluations.values())).metric, queries_only=queries_only)
        datasets = SearchDatasets(
            task,
            Split(HeldOut(training.fingerprint, []), unseen=True),
            Dataset(tokens, np.arange(len(tokens)), None),
            dict(evaluations),
            _search_set(model, test) if test else None,
            dict(enumerate(zip((first.queries if queries_only else first.documents).values()))),
            query_texts=list(first.queries.values()),
            training_texts=(documents, queries),
        )
        rows: list[Text] = list(zip([*documents, *queries, *short]))
        files = DataFiles(Examples(training.source, Columns(("text",), None), rows, None, task.name), {}, None)
        setup = prepare(model, CompressionInputs(files, self.recipe, []), datasets, options)
        if setup.steps and not (options.steps or options.epochs or options.recipe):
            step_tokens = tokens.lengths.mean() * setup.student.rows_per_step(options.batch_size)
            setup = replace(setup, steps=min(setup.steps, math.ceil(DEFAULT_TOKENS / step_tokens)))
        return setup


def tokenize_side(model: Model, texts: Iterable[str], *, query: bool, source: str | None = None) -> Tokens:
    """Tokenize queries or documents as `embed` does, with their prompt."""
    settings, rows = embedding_settings(model.manifest), [(text.strip(),) for text in texts]
    task = Embedding.of(settings, settings.search_prompt(query=query))
    with locate_rows(lambda row: f"The text {rows[row][0][:40]!r}"):
        tokens = task.unlabelled(model.tokenizer, rows, source).tokens
    if not tokens.lengths.all():  # only a tokenizer that adds no special tokens leaves a row with none
        raise InputError(f"The text {rows[tokens.lengths.argmin()][0][:40]!r} has no tokens. Leave it out.")
    return tokens


def _search_set(model: Model, texts: SearchTexts) -> SearchSet:
    queries = tokenize_side(model, texts.queries.values(), query=True)
    tokens = queries.followed_by(tokenize_side(model, texts.documents.values(), query=False))
    return SearchSet(
        tokens,
        np.arange(len(tokens)),
        np.zeros(len(tokens)),  # a search can always be scored, by judgments or by the original's neighbours
        queries=list(texts.queries),
        documents=list(texts.documents),
        judgments=texts.judgments,
        cosine=embedding_settings(model.manifest).similarity == "cosine",
    )
