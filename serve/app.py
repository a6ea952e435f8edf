"""The HTTP routes. Requests queue for a single worker thread, which runs the model."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from longreach.common.errors import InputError
from longreach.serve.engine import Cancelled, Engine, GenerationResult, Job
from longreach.serve.middleware import RequestValidationMiddleware, ShutdownMiddleware, get_bearer_token
from longreach.serve.protocol import (
    ChatRequest,
    CompletionRequest,
    FieldError,
    GenerationRequest,
    ResponseBuilder,
    TextDelta,
    build_error_response,
    format_error,
    format_sse,
)

INTERNAL_ERROR = "internal server error: the server's log has the cause"

GenerationEvent = TextDelta | GenerationResult


def build_app(
    load: Callable[[], Engine], name: str, api_keys: str | Sequence[str] | None, is_local: bool, max_waiting: int
) -> FastAPI:
    app, worker = FastAPI(openapi_url=None), ThreadPoolExecutor(1)
    # Each thread that computes gets its own OpenMP threads, and once those outnumber the cores they sleep between
    # matmuls, which halves the speed of decoding. So the worker loads the model too.
    engine = worker.submit(load).result()
    api_keys = [api_keys] if isinstance(api_keys, str) else api_keys or []
    app.add_middleware(RequestValidationMiddleware, api_keys=api_keys, is_local=is_local, max_waiting=max_waiting)
    app.add_middleware(ShutdownMiddleware)
    model_info = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "longreach"}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_info]}

    @app.get("/v1/models/{model:path}")
    async def get_model(model: str) -> Response:
        if model != name:
            return build_error_response(404, "no such model", code="model_not_found")
        return JSONResponse(model_info)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await run_request(request, ChatRequest)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await run_request(request, CompletionRequest)

    async def run_request(request: Request, schema: type[GenerationRequest]) -> Response:
        body = schema.model_validate_json(await request.body())
        jobs = await asyncio.to_thread(body.build_jobs, engine, get_bearer_token(request.headers))
        builder = ResponseBuilder(name, schema is ChatRequest, len(jobs), body.n or 1)
        events = _generate_events(engine, worker, jobs, request)
        first_chunk = builder.add_event(await anext(events))  # an error during prefill still sets the HTTP status
        if not body.stream:
            async for event in events:
                builder.add_event(event)
            return JSONResponse(builder.build_response())
        include_usage = bool((body.stream_options or {}).get("include_usage"))
        chunks = _stream_chunks(builder, first_chunk, events, include_usage)
        return StreamingResponse(chunks, media_type="text/event-stream")

    for error_class in (InputError, ValidationError, HTTPException, Cancelled, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _handle_error)
    return app


async def _generate_events(
    engine: Engine, worker: ThreadPoolExecutor, jobs: list[Job], request: Request
) -> AsyncIterator[GenerationEvent]:
    """Yield each job's text deltas and then its result. Generation is cancelled if the client disconnects."""
    loop, cancelled = asyncio.get_running_loop(), Event()
    queue: asyncio.Queue[GenerationEvent | Exception] = asyncio.Queue()

    def put_event(event: GenerationEvent | Exception) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, event)

    def put_text(field: Literal["content", "reasoning_content"], text: str) -> None:
        put_event(TextDelta(field, text))

    def run_jobs() -> None:
        try:
            for job in jobs:
                on_content, on_reasoning = partial(put_text, "content"), partial(put_text, "reasoning_content")
                put_event(engine.reply(job, on_content, cancelled, on_reasoning))
        except Cancelled:
            pass
        except Exception as error:
            put_event(error)

    def cancel_jobs() -> None:
        cancelled.set()
        future.cancel()
        jobs.clear()  # the worker's queue references a cancelled task until it is dequeued

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel_jobs()
        queue.put_nowait(Cancelled())

    unfinished_count, future = len(jobs), worker.submit(run_jobs)
    disconnect_task = asyncio.create_task(cancel_on_disconnect())
    try:
        while unfinished_count:
            if isinstance(event := await queue.get(), Exception):
                raise event
            unfinished_count -= isinstance(event, GenerationResult)
            yield event
    finally:
        cancel_jobs()
        disconnect_task.cancel()


async def _stream_chunks(
    builder: ResponseBuilder, first_chunk: dict[str, Any], events: AsyncIterator[GenerationEvent], include_usage: bool
) -> AsyncIterator[str]:
    yield format_sse(first_chunk)
    try:
        async for event in events:
            yield format_sse(builder.add_event(event))
    except Cancelled:
        return
    except InputError as error:
        yield format_sse(format_error(400, str(error)))
    except Exception:
        logging.exception("Generation failed during a stream")
        yield format_sse(format_error(500, INTERNAL_ERROR))
    else:
        if include_usage:
            yield format_sse(builder.build_usage_chunk())
    yield format_sse("[DONE]")


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        param = str(details["loc"][0]) if details["loc"] else None
        return build_error_response(400, f"{param or 'the body'}: {details['msg']}", param)
    if isinstance(error, HTTPException):
        return build_error_response(error.status_code, error.detail)
    if isinstance(error, InputError | Cancelled | ClientDisconnect):
        return build_error_response(400, str(error), error.param if isinstance(error, FieldError) else None)
    return build_error_response(500, INTERNAL_ERROR)
