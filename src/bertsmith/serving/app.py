"""The routes: the API, its OpenAPI document, and the pages."""

import time
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path, PurePath
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from bertsmith import __version__
from bertsmith.data.batching import PASS_TOKENS
from bertsmith.data.tokens import MAX_TOKENS
from bertsmith.inference.embedding.vectors import has_query_side, named_prompts
from bertsmith.inference.predictor import LoadedModel
from bertsmith.inference.ranking import can_rerank
from bertsmith.inference.session import Session
from bertsmith.inference.text_model import ACTIVATIONS, rank
from bertsmith.options import ServeOptions
from bertsmith.report.terminal import printable
from bertsmith.results import EntitiesPrediction, LabelScore
from bertsmith.serving.batcher import BATCH_BYTES, Batcher
from bertsmith.serving.embeddings import EmbedService, Vectors
from bertsmith.serving.guards import AccessControl, Admission
from bertsmith.serving.metrics import Metrics
from bertsmith.serving.openapi import Operation, document
from bertsmith.serving.predictions import PredictService, Reply
from bertsmith.serving.protocol import (
    JSON,
    AbstainingScore,
    Body,
    EmbeddingModel,
    EmbedRequest,
    EntityGroup,
    ErrorResponse,
    Failure,
    Info,
    Labels,
    ModelKind,
    OpenAIRequest,
    OpenAIResponse,
    PredictRequest,
    RankedText,
    RequestError,
    RerankRequest,
)

BodyT = TypeVar("BodyT", bound=Body)

PAGES = {"/": "index.html", "/docs": "docs.html"}
PAGES |= {f"/static/{name}": name for name in ("index.js", "docs.js", "shared.js", "style.css")}
DOCUMENT_PATHS = ("/openapi.json", "/api-doc/openapi.json")  # the second is TEI's
MODEL_PATHS = ("/predict", "/embed", "/v1/embeddings", "/rerank")  # TEI answers those of other models with 424
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class Api:
    """The handlers of one model's routes. Their docstrings go into the OpenAPI document."""

    def __init__(self, model: LoadedModel, options: ServeOptions) -> None:
        self._model, self._options = model, options
        name = Path(options.model).resolve().name if Path(options.model).is_dir() else str(options.model)
        self._name = printable(name)  # where the folder lies is not the clients' business
        service = EmbedService if model.manifest.embedding else PredictService
        self._service: EmbedService | PredictService = service(model, options.max_client_batch_size)
        self._session = model.network if isinstance(model.network, Session) else None
        workers = self._session.workers if self._session else 1
        is_quick = bool(self._session and model.manifest.student and not has_query_side(model.manifest))
        self._batcher = Batcher(self._answer, workers, is_quick=is_quick)
        # Long documents take seconds, so they have a queue and threads of their own, and short texts do not wait.
        self._large_batcher = Batcher(self._answer, workers, is_quick=False)
        self._admission = Admission(options.max_concurrent_requests, options.payload_limit)
        self._metrics = Metrics(model, lambda: self._admission.requests)
        self._has_failed = False

    def operations(self) -> list[Operation]:
        """List the routes that this model answers, with its main one first."""
        manifest = self._model.manifest
        failures = [each for each in Failure if each not in (Failure.UNHEALTHY, Failure.NO_KEY, Failure.WRONG_MODEL)]
        if manifest.embedding:
            own = [
                Operation("/embed", self.embed, EmbedRequest, list[list[float]], failures),
                Operation("/v1/embeddings", self.openai_embed, OpenAIRequest, OpenAIResponse, failures),
            ]
        else:
            answers: object = list[LabelScore] | list[list[LabelScore]]
            if manifest.abstention:
                answers = list[AbstainingScore] | list[list[AbstainingScore]]
            entities = EntitiesPrediction | list[EntitiesPrediction] | list[EntityGroup] | list[list[EntityGroup]]
            response = entities if manifest.make_task().per_token else answers
            own = [Operation("/predict", self.predict, PredictRequest, response, failures)]
        if can_rerank(manifest):
            own.append(Operation("/rerank", self.rerank, RerankRequest, list[RankedText], failures))
        return [
            *own,
            Operation("/info", self.info, response=Info),
            Operation("/health", self.health, failures=[Failure.UNHEALTHY], public=True),
            Operation("/metrics", self.metrics),
        ]

    async def predict(self, request: Request) -> Response:
        """Answer a text, a pair or a batch: with each label's score, best first, or with a tagger's entities."""
        return await self._respond(request, PredictRequest, lambda body: body, lambda _, reply: reply.body)

    async def embed(self, request: Request) -> Response:
        """Give a vector for each text."""
        return await self._respond(request, EmbedRequest, lambda body: body, lambda _, reply: reply.for_tei())

    async def openai_embed(self, request: Request) -> Response:
        """Give a vector of length 1 for each text, as OpenAI's API does."""
        return await self._respond(
            request,
            OpenAIRequest,
            lambda body: EmbedRequest(inputs=body.input, dimensions=body.dimensions),
            lambda body, reply: reply.for_openai(body, self._name),
        )

    async def rerank(self, request: Request) -> Response:
        """Score each text as an answer to the query, and give them best first."""

        def as_pairs(body: RerankRequest) -> PredictRequest:
            if not body.query:
                raise RequestError(Failure.EMPTY, "`query` cannot be empty")
            return PredictRequest(inputs=body.rows, **body.model_dump(include={"truncate", "truncation_direction"}))

        def write(body: RerankRequest, reply: Reply) -> bytes:
            ranks = rank(reply.predictions, ACTIVATIONS["Identity" if body.raw_scores else "Sigmoid"])
            if not body.return_text:
                return to_json(ranks)
            return to_json([RankedText(each.index, each.score, body.texts[each.index]) for each in ranks])

        return await self._respond(request, RerankRequest, as_pairs, write)

    async def _respond(
        self, request: Request, kind: type[BodyT], ask: Callable[[BodyT], Any], write: Callable[[BodyT, Any], bytes]
    ) -> Response:
        """Answer a body of this `kind`. `ask` makes the service's request of it, and `write` the JSON of the reply."""
        started = time.perf_counter()
        try:
            async with self._admission.body(request) as body:
                parsed = kind.parse(body, self._options.max_client_batch_size)
                self._service.check(asked := ask(parsed))
                batcher = self._batcher if len(body) <= BATCH_BYTES else self._large_batcher
                reply = await batcher.submit(asked, len(body))
        except RequestError as error:
            return self._fail(error, kind)
        if isinstance(reply, RequestError):
            return self._fail(reply, kind)
        answer = write(parsed, reply)
        predictions = reply.predictions if isinstance(reply, Reply) else ()
        self._metrics.count_answer(len(parsed.rows), predictions, time.perf_counter() - started)
        return Response(answer, media_type=JSON)

    async def info(self, _: Request) -> Response:
        """Describe the model and the server's limits."""
        manifest, options, session, service = self._model.manifest, self._options, self._session, self._service
        ids = {label: index for index, label in enumerate(manifest.labels)}
        labels = Labels({str(index): label for index, label in enumerate(manifest.labels)}, ids)
        own = manifest.embedding
        embedding = EmbeddingModel("+".join(own.modes), own.dimensions, list(named_prompts(manifest))) if own else None
        longest = service.max_tokens if manifest.make_task().per_token else min(manifest.truncation, MAX_TOKENS)
        kind: ModelKind = "embedding" if embedding else "reranker" if can_rerank(manifest) else "classifier"
        info = Info(
            model_id=self._name,
            model_dtype="int8" if session and session.is_int8 else "float32",
            model_type={kind: embedding or labels},
            max_concurrent_requests=options.max_concurrent_requests,
            max_input_length=longest,
            max_batch_tokens=max(manifest.max_length, session.batch_tokens if session else PASS_TOKENS),
            max_client_batch_size=options.max_client_batch_size,
            auto_truncate=True,
            tokenization_workers=self._batcher.workers,
            version=__version__,
            task=manifest.task,
            scores=service.function,
            label_threshold=manifest.label_threshold if manifest.make_task().has_label_threshold else None,
            texts_per_input=service.texts_per_input,
            payload_limit=options.payload_limit,
            max_request_tokens=service.max_tokens,
        )
        return Response(to_json(info), media_type=JSON)

    async def health(self, _: Request) -> Response:
        """Tell whether the model works. After it has failed on a request, it is tried on a sample text."""
        if self._has_failed:
            self._has_failed = isinstance(await self._batcher.submit(self._service.sample, 0), RequestError)
        return RequestError(Failure.UNHEALTHY).response() if self._has_failed else PlainTextResponse()

    async def metrics(self, _: Request) -> Response:
        """Give the metrics in Prometheus's text format."""
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def close(self) -> None:
        self._batcher.close()
        self._large_batcher.close()

    def _answer(self, requests: Sequence[Any]) -> Sequence[Reply | Vectors | RequestError]:
        self._metrics.batch_rows.observe(sum(len(request.rows) for request in requests))
        return self._service.answer(requests)

    def _fail(self, error: RequestError, kind: type[Body]) -> Response:
        self._has_failed |= error.failure is Failure.MODEL_FAILED
        self._metrics.count_error(error.failure.status)
        return error.response(for_openai=kind is OpenAIRequest)


def make_app(api: Api, *, loopback_name: str | None, key: bytes) -> ASGIApp:
    """Route requests to the API and the pages, behind the checks of `AccessControl`."""
    operations, static = api.operations(), resources.files("bertsmith.serving") / "static"
    routes = [Route(each.path, each.handler, methods=[each.method]) for each in operations]
    # As in TEI, the root stands for the model's main route. InferenceClient posts there.
    routes.append(Route("/", operations[0].handler, methods=["POST"]))
    own = [each.path for each in operations if each.request]

    async def wrong_model(_: Request) -> Response:
        return RequestError(
            Failure.WRONG_MODEL, f"{Failure.WRONG_MODEL.description} Use {' or '.join(own)}."
        ).response()

    routes += [Route(path, wrong_model, methods=["POST"]) for path in MODEL_PATHS if path not in own]
    files = {path: ((static / name).read_bytes(), MEDIA_TYPES[PurePath(name).suffix]) for path, name in PAGES.items()}
    files |= dict.fromkeys(DOCUMENT_PATHS, (to_json(document(operations, __version__, has_key=bool(key))), JSON))

    async def send_file(request: Request) -> Response:
        body, media_type = files[request.scope["path"]]
        return Response(body, headers=PAGE_HEADERS, media_type=media_type)

    routes += [Route(path, send_file) for path in files]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    public = {*files, *(each.path for each in operations if each.public)}
    return AccessControl(app, loopback_name=loopback_name, key=key, public=public)


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    body = to_json(ErrorResponse(f"{error.detail}. The routes are listed at /docs.", "Validation"))
    return Response(body, error.status_code, error.headers, JSON)
