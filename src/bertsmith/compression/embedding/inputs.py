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
from bertsmith.compression.embedding.texts import LONGEST_QUERY, SearchTexts, as_search, excerpts, hold_out, read_texts
from bertsmith.compression.inputs import CompressionInputs, choose_method
from bertsmith.compression.recipe.file import read_recipe
from bertsmith.compression.recipe.schema import Recipe
from bertsmith.compression.setup import CompressionSetup, prepare
from bertsmith.data.examples import Examples, Text
from bertsmith.data.schema.columns import Columns
from bertsmith.data.splits import HeldOut, fingerprint
from bertsmith.data.tokens import Tokens, locate_rows
from bertsmith.errors import InputError
from bertsmith.finetuning.datasets import DataFiles, Split, with_length
from bertsmith.flags import as_list, flag_name
from bertsmith.inference.embedding.vectors import embedding_settings
from bertsmith.model.io.folder import Model
from bertsmith.options import CompressOptions
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.embedding.task import Embedding

log = logging.getLogger(__name__)

DEFAULT_TOKENS = 1_500_000  # the most that pruning trains on by default
EXCERPT_CHARACTERS = 90  # for each long document, so that a pruned encoder also trains on rows as short as queries


@dataclass(frozen=True)
class EmbedderInputs:
    data: SearchTexts  # with the texts of --unlabelled among its documents
    evaluations: dict[str, SearchTexts]
    test: SearchTexts | None
    recipe: Recipe | None

    @staticmethod
    def read(options: CompressOptions) -> "EmbedderInputs":
        data = read_texts(options.data, options)
        if options.unlabelled:
            more = read_texts(options.unlabelled, replace(options, text=(), label=None, layout=None))
            texts = [*more.documents.values(), *more.queries.values()]
            data = replace(data, documents=dict(zip(texts, texts, strict=True)) | dict(data.documents))
        evaluations = {str(path): read_texts(path, options) for path in as_list(options.eval)}
        test = read_texts(options.test, options, is_test=True) if options.test else None
        return EmbedderInputs(data, evaluations, test, read_recipe(Path(options.recipe)) if options.recipe else None)

    def fingerprints(self) -> dict[str, Any]:
        return {
            "data": self.data.fingerprint,
            "eval": [each.fingerprint for each in self.evaluations.values()],
            "test": self.test.fingerprint if self.test else None,
            "recipe": fingerprint([asdict(self.recipe)]) if self.recipe else None,
        }

    def check(self, model: Model, options: CompressOptions) -> None:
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
        if (similarity := embedding_settings(manifest).similarity) not in ("cosine", "dot", "dot_product"):
            raise InputError(f"{options.model} compares vectors by {similarity}. Only cosine and dot can be scored.")

    def prepare(self, model: Model, options: CompressOptions) -> CompressionSetup:
        """Hold a search out, and tokenize."""
        self.check(model, options)
        model, seed = with_length(model, options.max_length), options.seed
        test = as_search(self.test, seed, whole=True) if self.test else None
        searches = {name: as_search(each, seed) for name, each in self.evaluations.items()}
        training = self.data.without_queries_of([*searches.values(), *([test] if test else [])])
        if not searches:
            training, searches["held out"] = hold_out(training, model.manifest.trained_texts, seed)
        if not training.documents:
            raise InputError(f"Every text of {training.source} is a query that is scored. Add others to train on.")
        first = next(iter(searches.values()))
        measure = "nDCG@10" if first.judgments else "agreement with the original's neighbours"
        log.info(
            f"Candidates are judged by {measure}: {len(first.queries):,} queries, {len(first.documents):,} documents"
        )

        if options.targets_max_drop and first.judgments:
            warn_of_few_rows(options, len(first.queries))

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
