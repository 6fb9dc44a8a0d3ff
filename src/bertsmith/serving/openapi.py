"""The OpenAPI document, from the types that the routes read and write."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import getdoc
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from bertsmith.serving.protocol import JSON, ErrorResponse, Failure

REFERENCE = "#/components/schemas/{model}"


class Operation(NamedTuple):
    """A route of the API. It is a POST if it has a `request`, and its handler's docstring describes it."""

    path: str
    handler: Callable[[Request], Awaitable[Response]]
    request: Any = None
    response: Any = None  # the type of its JSON; None for plain text
    failures: Sequence[Failure] = ()
    public: bool = False  # it needs no key

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


def document(operations: Sequence[Operation], version: str, *, has_key: bool) -> dict[str, Any]:
    schemas: dict[str, Any] = {}

    def content(kind: Any) -> dict[str, Any]:
        if kind is None:
            return {"text/plain": {"schema": {"type": "string"}}}
        schema = TypeAdapter(kind).json_schema(ref_template=REFERENCE)
        schemas.update(schema.pop("$defs", {}))
        if isinstance(kind, type):
            schemas[kind.__name__], schema = schema, {"$ref": REFERENCE.format(model=kind.__name__)}
        return {JSON: {"schema": schema}}

    def describe(operation: Operation) -> dict[str, Any]:
        needs_key = has_key and not operation.public
        failures = {*operation.failures, Failure.WRONG_HOST, *[Failure.NO_KEY] * needs_key}
        responses = {"200": {"description": "The answer.", "content": content(operation.response)}}
        for status in sorted({each.status for each in failures}):
            reasons = " ".join(each.description for each in Failure if each in failures and each.status == status)
            responses[str(status)] = {"description": reasons, "content": content(ErrorResponse)}
        entry = {
            "operationId": operation.handler.__name__,
            "summary": getdoc(operation.handler),
            "responses": responses,
        }
        body = {"requestBody": {"required": True, "content": content(operation.request)}} if operation.request else {}
        return entry | body | ({"security": [{"key": []}]} if needs_key else {})

    return {
        "openapi": "3.1.0",
        "info": {"title": "bertsmith", "version": version},
        "paths": {each.path: {each.method.lower(): describe(each)} for each in operations},
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
