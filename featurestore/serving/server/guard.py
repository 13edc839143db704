"""What every request passes before its route: who may ask, how much may be sent, and the metrics."""

import asyncio
import hmac
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from featurestore.serving.server import limits
from featurestore.serving.server.access import check_access, is_loopback
from featurestore.serving.server.messages import Refusal

BODY = "fstore.body"  # where in the scope a route finds the body
OPEN_ROUTES = ("/health",)  # an orchestrator's probes carry no token
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


def refused(refusal: Refusal) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
    return Response(refusal.body(), refusal.status, headers.get(refusal.status), "application/json")


class Metrics:
    """Prometheus's figures, in a registry of this server's own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter("fstore_requests", "Replies.", ["route", "status"], registry=self.registry)
        self.seconds = Histogram(
            "fstore_request_seconds", "Time to reply.", ["route"], registry=self.registry, buckets=SECONDS
        )
        self.batch_rows = Histogram(
            "fstore_batch_rows", "Rows that ran together.", registry=self.registry, buckets=[2**n for n in range(12)]
        )
        self.queued_rows = Gauge("fstore_queued_rows", "Rows that wait or run.", registry=self.registry)


class Guard:
    """ASGI middleware. It reads a body only once the request is allowed, and only as far as the limit."""

    def __init__(self, app: ASGIApp, host: str, token: str | None, metrics: Metrics, routes: Collection[str]) -> None:
        check_access(host, token)
        self.app = app
        self.local_only = is_loopback(host)
        self.token = token and token.encode()
        self.metrics = metrics
        self.routes = routes
        self._known_host: bytes | None = None
        self._queued_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status = 500
        body = bytearray()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = dict(scope["headers"])
            self._admit(scope["path"], headers)
            if scope["method"] == "POST":
                await self._read(body, int(headers.get(b"content-length", 0)), receive)
            scope[BODY] = body
            await self.app(scope, receive, noting_status)
        except Refusal as refusal:
            await refused(refusal)(scope, receive, noting_status)
        finally:
            self._queued_bytes -= len(body)
            route = scope["path"] if scope["path"] in self.routes else "other"  # or labels would grow without end
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _admit(self, path: str, headers: dict[bytes, bytes]) -> None:
        if self.local_only:
            # A web page can point a name of its own at 127.0.0.1, or simply post to it.
            host = headers.get(b"host", b"")
            if host != self._known_host and not _names_loopback(b"//" + host):
                raise Refusal(403, "The Host header must be localhost or a loopback address.", "wrong_host")
            self._known_host = host
            if b"origin" in headers and not _names_loopback(headers[b"origin"]):
                raise Refusal(403, "Pages of other sites may not call this server.", "wrong_origin")
        if self.token and path not in OPEN_ROUTES:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self.token):
                raise Refusal(401, "Send the server's token, as `Authorization: Bearer TOKEN`.", "invalid_api_key")

    async def _read(self, body: bytearray, announced: int, receive: Receive) -> None:
        self._check_room(announced, announced)
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                message: Message = {"more_body": True}
                while message.get("more_body"):
                    message = await receive()
                    piece = message.get("body", b"")
                    self._check_room(len(body) + len(piece), len(piece))
                    body += piece
                    self._queued_bytes += len(piece)
        except TimeoutError:
            raise Refusal(408, f"The body took over {limits.BODY_SECONDS} seconds to arrive.", "timeout") from None

    def _check_room(self, size: int, more: int) -> None:
        if size > limits.BODY_BYTES:
            raise Refusal(413, f"A body may have {limits.BODY_BYTES:,} bytes. Send fewer rows.", "too_large")
        if self._queued_bytes + more > limits.QUEUED_BYTES:
            raise Refusal(503, "The server holds too many large requests. Try again in a moment.", "queue_full")


def _names_loopback(url: bytes) -> bool:
    try:
        return is_loopback(urlsplit(url.decode()).hostname)
    except ValueError:
        return False
