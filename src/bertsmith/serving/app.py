"""The routes: the API, its OpenAPI document, and the pages."""

import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path, PurePath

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
from bertsmith.inference.predictor import LoadedModel
from bertsmith.inference.session import Session
from bertsmith.options import ServeOptions
from bertsmith.report.terminal import printable
from bertsmith.results import EntitiesPrediction, LabelScore
from bertsmith.serving.batcher import BATCH_BYTES, Batcher
from bertsmith.serving.guards import AccessControl, Admission
from bertsmith.serving.metrics import Metrics
from bertsmith.serving.openapi import Operation, document
from bertsmith.serving.predictions import PredictService, Reply
from bertsmith.serving.protocol import (
    JSON,
    EntityGroup,
    ErrorResponse,
    Failure,
    Info,
    Labels,
    PredictRequest,
    RequestError,
)

PAGES = {"/": "index.html", "/docs": "docs.html"}
PAGES |= {f"/static/{name}": name for name in ("index.js", "docs.js", "shared.js", "style.css")}
DOCUMENT_PATHS = ("/openapi.json", "/api-doc/openapi.json")  # the second is TEI's
OTHER_MODELS_PATHS = ("/embed", "/rerank", "/v1/embeddings")  # TEI answers these with 424 for a classifier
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
        self._service = PredictService(model, options.max_client_batch_size)
        self._session = model.network if isinstance(model.network, Session) else None
        workers = self._session.workers if self._session else 1
        self._batcher = Batcher(self._answer, workers, is_quick=bool(self._session and model.manifest.student))
        # Long documents take seconds, so they have a queue and threads of their own, and short texts do not wait.
        self._large_batcher = Batcher(self._answer, workers, is_quick=False)
        self._admission = Admission(options.max_concurrent_requests, options.payload_limit)
        self._metrics = Metrics(model, lambda: self._admission.requests)
        self._has_failed = False

    def operations(self) -> list[Operation]:
        answers = list[LabelScore] | list[list[LabelScore]]
        entities = EntitiesPrediction | list[EntitiesPrediction] | list[EntityGroup] | list[list[EntityGroup]]
        response = entities if self._model.manifest.make_task().per_token else answers
        failures = [each for each in Failure if each not in (Failure.UNHEALTHY, Failure.NO_KEY, Failure.WRONG_MODEL)]
        return [
            Operation("/predict", self.predict, PredictRequest, response, failures),
            Operation("/info", self.info, response=Info),
            Operation("/health", self.health, failures=[Failure.UNHEALTHY], public=True),
            Operation("/metrics", self.metrics),
        ]

    async def predict(self, request: Request) -> Response:
        """Answer a text, a pair or a batch: with each label's score, best first, or with a tagger's entities."""
        started = time.perf_counter()
        try:
            async with self._admission.body(request) as body:
                parsed = PredictRequest.parse(body, self._options.max_client_batch_size)
                self._service.check(parsed)
                batcher = self._batcher if len(body) <= BATCH_BYTES else self._large_batcher
                reply = await batcher.submit(parsed, len(body))
        except RequestError as error:
            return self._fail(error)
        if isinstance(reply, RequestError):
            return self._fail(reply)
        self._metrics.count_answer(reply.predictions, time.perf_counter() - started)
        return Response(reply.body, media_type=JSON)

    async def info(self, _: Request) -> Response:
        """Describe the model and the server's limits."""
        manifest, options, session = self._model.manifest, self._options, self._session
        ids = {label: index for index, label in enumerate(manifest.labels)}
        name = Path(options.model).resolve().name if Path(options.model).is_dir() else str(options.model)
        longest = self._service.max_tokens if manifest.make_task().per_token else min(manifest.truncation, MAX_TOKENS)
        info = Info(
            model_id=printable(name),  # where the folder lies is not the clients' business
            model_dtype="int8" if session and session.is_int8 else "float32",
            model_type={"classifier": Labels({str(index): label for index, label in enumerate(manifest.labels)}, ids)},
            max_concurrent_requests=options.max_concurrent_requests,
            max_input_length=longest,
            max_batch_tokens=max(manifest.max_length, session.batch_tokens if session else PASS_TOKENS),
            max_client_batch_size=options.max_client_batch_size,
            auto_truncate=True,
            tokenization_workers=self._batcher.workers,
            version=__version__,
            task=manifest.task,
            scores=self._service.function,
            texts_per_input=self._service.texts_per_input,
            payload_limit=options.payload_limit,
            max_request_tokens=self._service.max_tokens,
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

    def _answer(self, requests: Sequence[PredictRequest]) -> list[Reply | RequestError]:
        self._metrics.batch_rows.observe(sum(len(request.rows) for request in requests))
        return self._service.answer(requests)

    def _fail(self, error: RequestError) -> Response:
        self._has_failed |= error.failure is Failure.MODEL_FAILED
        self._metrics.count_error(error.failure.status)
        return error.response()


def make_app(api: Api, *, loopback_name: str | None, key: bytes) -> ASGIApp:
    """Route requests to the API and the pages, behind the checks of `AccessControl`."""
    operations, static = api.operations(), resources.files("bertsmith.serving") / "static"
    routes = [Route(each.path, each.handler, methods=[each.method]) for each in operations]
    # As in TEI, the root stands for the model's main route. InferenceClient posts there.
    routes.append(Route("/", operations[0].handler, methods=["POST"]))
    routes += [Route(path, _wrong_model, methods=["POST"]) for path in OTHER_MODELS_PATHS]
    files = {path: ((static / name).read_bytes(), MEDIA_TYPES[PurePath(name).suffix]) for path, name in PAGES.items()}
    files |= dict.fromkeys(DOCUMENT_PATHS, (to_json(document(operations, __version__, has_key=bool(key))), JSON))

    async def send_file(request: Request) -> Response:
        body, media_type = files[request.scope["path"]]
        return Response(body, headers=PAGE_HEADERS, media_type=media_type)

    routes += [Route(path, send_file) for path in files]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    public = {*files, *(each.path for each in operations if each.public)}
    return AccessControl(app, loopback_name=loopback_name, key=key, public=public)


async def _wrong_model(_: Request) -> Response:
    return RequestError(Failure.WRONG_MODEL).response()


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    body = to_json(ErrorResponse(f"{error.detail}. The routes are listed at /docs.", "Validation"))
    return Response(body, error.status_code, error.headers, JSON)
