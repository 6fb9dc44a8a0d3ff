"""What a request must pass before the model sees it: the Host header, the key, and the limits on size and load."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import lru_cache

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bertsmith.serving.protocol import JSON, Failure, RequestError

KEY_VARIABLE = "BERTSMITH_API_KEY"
BODY_SECONDS = 30  # a client that stalls would keep its place in the queue, and hold up a shutdown
HEADER_BYTES = 65_536
QUEUED_BODIES = 16  # the queue holds as many bytes as this number of the largest bodies
HTTP2_OFFER = re.compile(rb"(\r\nupgrad)e(: h2c\r\n)", re.IGNORECASE)
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")


class HttpProtocol(HttpToolsProtocol):
    """Parses HTTP as uvicorn does, but limits the URL and headers, which are kept before any key is checked."""

    _pending = 0  # bytes that have come since a body's last one, or a request's

    def data_received(self, data: bytes) -> None:
        self._pending += len(data)
        # Java's client offers HTTP/2 in this header, and the parser would then drop the body. JSON has no such line.
        super().data_received(HTTP2_OFFER.sub(rb"\1_\2", data) if b"h2c" in data else data)
        if self._pending > HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {HEADER_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._pending = 0
        super().on_message_complete()


class AccessControl:
    """ASGI middleware that checks the Host header and the key.

    Any web page can point a name of its own at 127.0.0.1, and then read a local server's answers. Its requests carry
    that name as their Host.
    """

    def __init__(self, app: ASGIApp, *, loopback_name: str | None, key: bytes, public: Collection[str]) -> None:
        """`loopback_name` is --host, or None on another address. The `public` paths need no key for a GET."""
        self._app, self._loopback_name, self._key, self._public = app, loopback_name, key, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refuse(scope)
        await (error.response() if error else self._app)(scope, receive, send)

    def _refuse(self, scope: Scope) -> RequestError | None:
        headers = dict(scope["headers"])
        if self._loopback_name and not _is_local(headers.get(b"host", b""), self._loopback_name):
            return RequestError(Failure.WRONG_HOST, "The Host header must be localhost or a loopback address.")
        if self._key and not (scope["method"] in ("GET", "HEAD") and scope["path"] in self._public):
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._key):
                return RequestError(Failure.NO_KEY, "Send the server's key in the header Authorization: Bearer KEY.")
        return None


@lru_cache(maxsize=16)
def _is_local(host: bytes, own_name: str) -> bool:
    """Tell whether a Host header names this machine. Any port will do, since a tunnel has its own."""
    match = HOST.fullmatch(host.decode("latin-1").lower())
    name = match[1] or match[2] if match else ""
    try:
        return name in ("localhost", own_name.lower()) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Admission:
    """Bounds the requests that are being read, waiting or running, by their number and by their bytes."""

    def __init__(self, max_requests: int, max_body: int) -> None:
        self._max_requests, self._max_body = max_requests, max_body
        self.requests = self._bytes = 0

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """Read a JSON body, which counts towards the limits until the block ends."""
        # A browser sends the other types to any address without asking the server first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != JSON:
            raise RequestError(Failure.WRONG_TYPE, f"Send the header Content-Type: {JSON}.")
        self._check_size(int(request.headers.get("content-length", 0)))
        if self.requests >= self._max_requests:
            raise RequestError(Failure.OVERLOADED, "Model is overloaded")
        body = bytearray()
        self.requests += 1
        try:
            await self._read(request, body)
            yield body
        finally:
            self.requests -= 1
            self._bytes -= len(body)

    async def _read(self, request: Request, body: bytearray) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    self._check_size(len(body) + len(part))  # a chunked body states no length
                    if self._bytes + len(part) > QUEUED_BODIES * self._max_body:
                        raise RequestError(Failure.OVERLOADED, "Model is overloaded")
                    body += part
                    self._bytes += len(part)
        except (TimeoutError, ClientDisconnect):
            raise RequestError(Failure.TOO_SLOW, f"The body did not arrive within {BODY_SECONDS} seconds.") from None

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise RequestError(Failure.TOO_LARGE, f"The body is over the limit of {self._max_body:,} bytes.")
