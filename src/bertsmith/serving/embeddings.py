"""Answers a batch of requests to /embed and /v1/embeddings with one pass of the model."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from pydantic_core import to_json

from bertsmith.data.tokens import MAX_TOKENS, Tokens, encodable_sample
from bertsmith.errors import InputError
from bertsmith.inference.embedding.vectors import embed_texts, embedding_settings, for_side, named_prompts
from bertsmith.inference.predictor import LoadedModel, Runnable, make_batch_map, run
from bertsmith.serving.protocol import (
    EmbedRequest,
    Failure,
    Function,
    OpenAIEmbedding,
    OpenAIRequest,
    OpenAIResponse,
    RequestError,
    Usage,
)
from bertsmith.tasks.embedding.settings import QUERY
from bertsmith.tasks.embedding.task import Embedding, normalize


class Vectors(NamedTuple):
    """The reply to a request."""

    vectors: np.ndarray  # [rows, dimensions]
    tokens: int

    def for_tei(self) -> bytes:
        return to_json(self.vectors.tolist())

    def for_openai(self, request: OpenAIRequest, model: str) -> bytes:
        as_base64 = request.encoding_format == "base64"
        rows = [b64encode(row).decode() for row in self.vectors.astype("<f4")] if as_base64 else self.vectors.tolist()
        data = [OpenAIEmbedding(row, index) for index, row in enumerate(rows)]
        return to_json(OpenAIResponse(data, model, Usage(self.tokens, self.tokens)))


class EmbedService:
    """Checks requests against an embedder, and answers them. Several threads may call it at once."""

    def __init__(self, model: LoadedModel, max_inputs: int) -> None:
        self._model = model
        self._settings = replace(embedding_settings(model.manifest), prompts=named_prompts(model.manifest))
        self._query_network = for_side(model, query=True).network
        self.max_tokens = max(MAX_TOKENS, max_inputs * model.manifest.max_length)
        self.function: Function = "none"
        self.texts_per_input = [1]
        self.sample = EmbedRequest(inputs=encodable_sample(model.tokenizer, "a b"))
        # A model that cannot run is refused now, and any other is warm for the first request.
        embed_texts(model, self.sample.rows)

    def check(self, request: EmbedRequest) -> None:
        """Refuse what this model does not take, before it joins a batch."""
        settings = self._settings
        if request.prompt_name not in (None, *settings.prompts):
            known = f"Its prompts are: {', '.join(settings.prompts)}."
            raise RequestError(Failure.INVALID, f"prompt_name: the model has no such prompt. {known}")
        if (request.dimensions or 0) > settings.dimensions:
            raise RequestError(Failure.INVALID, f"dimensions: the model's vectors have only {settings.dimensions}.")

    def answer(self, requests: Sequence[EmbedRequest]) -> list[Vectors]:
        """Run the queries and the other texts apart, if the model has a side for each."""
        networks = [self._query_network if each.prompt_name in QUERY else self._model.network for each in requests]
        replies = {
            network: iter(
                self._answer(network, [r for r, own in zip(requests, networks, strict=True) if own is network])
            )
            for network in set(networks)
        }
        return [next(replies[network]) for network in networks]

    def _answer(self, network: Runnable, requests: Sequence[EmbedRequest]) -> list[Vectors]:
        each_tokens = list(map(self._tokenize, requests))
        with make_batch_map(network) as batch_map:
            vectors = run(network, reduce(Tokens.followed_by, each_tokens), batch_map=batch_map)
        if not np.isfinite(vectors).all():
            raise FloatingPointError("a vector is not finite")
        replies, parts = [], np.split(vectors, np.cumsum(list(map(len, each_tokens)))[:-1])
        for request, tokens, own in zip(requests, each_tokens, parts, strict=True):
            kept = own[:, : request.dimensions]
            replies.append(Vectors(normalize(kept) if request.normalize else kept, len(tokens.ids)))
        return replies

    def _tokenize(self, request: EmbedRequest) -> Tokens:
        """Tokenize a request's texts with its prompt. After a refusal, the batcher tries each request alone."""
        settings, tokenizer = self._settings, self._model.tokenizer
        task = Embedding.of(settings, None if request.prompt_name is None else settings.prompts[request.prompt_name])
        data = task.unlabelled(tokenizer, [(text.strip(),) for text in request.rows])
        if not data.tokens.lengths.all():  # only a tokenizer that adds no special tokens leaves a row with none
            raise InputError("A text has no tokens, so this model cannot answer it.")
        side = tokenizer.truncation["direction"] if tokenizer.truncation else "right"
        if data.truncated and (request.truncate is False or (request.truncation_direction or side).lower() != side):
            raise RequestError(
                Failure.INVALID,
                f"An input has more than the {self._model.manifest.max_length} tokens that the model reads. "
                f"Shorten it, or allow a cut on the {side}: leave out truncate and truncation_direction.",
            )
        return data.tokens
