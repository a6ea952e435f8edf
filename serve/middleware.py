"""ASGI middleware: limits that apply before a request's body is read, and errors for requests that shutdown aborts."""

import asyncio
import hmac
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longreach.serve.protocol import build_error_response, format_error, format_sse

MAX_BODY_BYTES = 32_000_000
BODY_TOO_LARGE = f"the request body exceeds the limit of {MAX_BODY_BYTES:,} bytes"
SHUTTING_DOWN = "the server is shutting down: retry the request"
ERROR_DELIVERY_TIMEOUT = 2  # seconds


def get_bearer_token(headers: Headers) -> str:
    return headers.get("authorization", "").partition(" ")[2]


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


class RequestValidationMiddleware:
    """Rejects a request for a wrong API key, a foreign origin, an oversized body or a full queue."""

    def __init__(self, app: ASGIApp, api_keys: Sequence[str], is_local: bool, max_waiting: int) -> None:
        self.app, self.api_keys, self.is_local, self.max_waiting = app, api_keys, is_local, max_waiting
        self.open_request_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if (rejection := self._validate_request(Headers(scope=scope), scope["method"])) is not None:
            return await rejection(scope, receive, send)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            """A chunked body has no Content-Length."""
            nonlocal received_bytes
            message = await receive()
            if (received_bytes := received_bytes + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, BODY_TOO_LARGE)
            return message

        self.open_request_count += 1
        try:
            return await self.app(scope, receive_within_limit, send)
        finally:
            self.open_request_count -= 1

    def _validate_request(self, headers: Headers, method: str) -> Response | None:
        if self.api_keys:
            token = get_bearer_token(headers).encode("latin-1")
            if not any(hmac.compare_digest(token, api_key.encode()) for api_key in self.api_keys):
                return build_error_response(401, "the API key is missing or wrong", code="invalid_api_key")
        elif self.is_local:  # any web page can reach loopback from the user's browser, directly or by DNS rebinding
            origins = [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")]
            if not all(map(_is_loopback_url, origins)):
                return build_error_response(403, "a non-loopback Host or Origin requires a server with --api-key")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return build_error_response(413, BODY_TOO_LARGE)
        if method == "POST" and self.open_request_count > self.max_waiting:
            return build_error_response(429, f"the queue of {self.max_waiting} requests is full", code="queue_full")
        return None


class ShutdownMiddleware:
    """Sends a 503 error for each request that uvicorn cancels when its graceful shutdown times out."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.open_requests: set[asyncio.Future[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            return await self._handle_request(scope, receive, send)

        async def receive_after_requests() -> Message:
            """The process exits after the lifespan's shutdown event, so the errors must be sent before it."""
            message = await receive()
            if self.open_requests:
                await asyncio.wait(self.open_requests, timeout=ERROR_DELIVERY_TIMEOUT)
            return message

        return await self.app(scope, receive_after_requests, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_message: Message | None = None

        async def send_and_record(message: Message) -> None:
            nonlocal last_message
            await send(message)
            last_message = message

        completion = asyncio.get_running_loop().create_future()
        self.open_requests.add(completion)
        try:
            await self.app(scope, receive, send_and_record)
        except asyncio.CancelledError:
            if last_message is None:
                await build_error_response(503, SHUTTING_DOWN, code="server_shutdown")(scope, receive, send)
            elif last_message.get("more_body"):  # an event stream, whose status was already sent
                events = format_sse(format_error(503, SHUTTING_DOWN, code="server_shutdown")) + format_sse("[DONE]")
                await send({"type": "http.response.body", "body": events.encode()})
            else:
                raise
        finally:
            self.open_requests.remove(completion)
            completion.set_result(None)
