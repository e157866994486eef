"""The ASGI application: its routes, and the limits on queue size and request bodies."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import pydantic
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import constrain
from constrain_server import errors
from constrain_server.access_control import AccessControlMiddleware
from constrain_server.bodies import ChatBody, CompletionBody, GenerationBody
from constrain_server.errors import ApiError
from constrain_server.metrics import Metrics
from constrain_server.replies import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    JsonDict,
    ResponseBuilder,
)
from constrain_server.request_handler import GenerationRequestHandler, run_until_disconnect
from constrain_server.responses.body import ResponsesBody
from constrain_server.responses.reply import ResponsesApiBuilder
from constrain_server.responses.store import ResponseStore
from constrain_server.settings import Settings

_BODY_READ_TIMEOUT_SECONDS = 10
"""The timeout for each body chunk. Without it, a stalled client would block server shutdown."""

type _RequestParser = Callable[[bytes], tuple[GenerationBody, ResponseBuilder]]


class _OutputQueue:
    """A bounded counter of running and waiting outputs. Only the event loop accesses it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.size = 0

    @contextlib.contextmanager
    def reserve_outputs(self, output_count: int) -> Iterator[None]:
        """Reserve capacity for `output_count` outputs until the context exits.

        Raises:
            ApiError: With status 400 if the request alone exceeds the limit, or 429 if the
                remaining capacity is insufficient.
        """
        if output_count > self._limit:
            raise errors.create_invalid_value_error(
                "n",
                f"{output_count} outputs exceed max_queue={self._limit}; "
                "reduce n or the number of prompts",
            )
        if self.size + output_count > self._limit:
            raise ApiError(
                429,
                "queue_full",
                f"the queue holds {self.size} outputs and max_queue={self._limit}; retry later",
            )
        self.size += output_count
        try:
            yield
        finally:
            self.size -= output_count


class _Service:
    """The state and the route handlers of a server for one model."""

    def __init__(self, llm: constrain.LLM, model_name: str, settings: Settings) -> None:
        self._llm = llm
        self._settings = settings
        self._queue = _OutputQueue(settings.max_queue)
        self._model_name = model_name
        self._start_timestamp = int(time.time())
        self._store = ResponseStore()
        self.metrics = Metrics()
        self.metrics.queue_size_gauge.set_function(lambda: self._queue.size)

    @contextlib.asynccontextmanager
    async def manage_lifespan(self, app: Starlette) -> AsyncIterator[None]:
        # With asyncio's small default pool, slow constraints would block all other compilations.
        executor = ThreadPoolExecutor(self._settings.max_queue, "constrain-server")
        asyncio.get_running_loop().set_default_executor(executor)
        yield

    async def get_health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "outputs": self._queue.size})

    def _describe_model(self) -> JsonDict:
        model = {"id": self._model_name, "object": "model", "created": self._start_timestamp}
        return model | {"owned_by": "constrain"}

    async def list_models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def retrieve_model(self, request: Request) -> Response:
        if request.path_params["id"] != self._model_name:
            raise ApiError(404, "model_not_found", f"the only model is {self._model_name}", "model")
        return JSONResponse(self._describe_model())

    def parse_chat_request(self, raw_body: bytes) -> tuple[GenerationBody, ResponseBuilder]:
        body = ChatBody.model_validate_json(raw_body)
        return body, ChatResponseBuilder(self._model_name, body)

    def parse_completion_request(self, raw_body: bytes) -> tuple[GenerationBody, ResponseBuilder]:
        body = CompletionBody.model_validate_json(raw_body)
        return body, CompletionResponseBuilder(self._model_name, body)

    def parse_responses_request(self, raw_body: bytes) -> tuple[GenerationBody, ResponseBuilder]:
        body = ResponsesBody.model_validate_json(raw_body)
        response_builder = ResponsesApiBuilder(self._model_name, body, self._store)
        return response_builder.chat_body, response_builder

    async def handle_stored_response(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        if request.method != "DELETE":
            return JSONResponse(self._store.get_response(response_id))
        self._store.delete_response(response_id)
        return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})

    async def handle_generation(
        self, parse_request: _RequestParser, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            body, response_builder = parse_request(await self._read_body(Request(scope, receive)))
        except pydantic.ValidationError as error:
            raise errors.convert_validation_error(error) from None
        except ClientDisconnect:
            return
        with self._queue.reserve_outputs(len(body.get_prompts()) * body.n):
            handler = GenerationRequestHandler(self._llm, body, response_builder, self.metrics)
            await run_until_disconnect(handler.send_response(scope, receive, send), receive)

    async def _read_body(self, request: Request) -> bytes:
        """Return the body of `request`. Raise `ApiError` if it is too large or times out."""
        limit = self._settings.max_body_bytes
        raw_body = bytearray()
        chunks = request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(chunks), _BODY_READ_TIMEOUT_SECONDS):
                raw_body += chunk
                if len(raw_body) > limit:
                    raise ApiError(
                        413,
                        "body_too_large",
                        f"the request body exceeds the limit of {limit:,} bytes",
                    )
        except TimeoutError:
            message = f"the request body stalled for {_BODY_READ_TIMEOUT_SECONDS} seconds"
            raise ApiError(408, "body_timed_out", message) from None
        return bytes(raw_body)

    async def handle_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path}"
            error = ApiError(error.status_code, "unknown_route", message)
        api_error = errors.convert_exception(error)
        self.metrics.record_error(api_error)
        return api_error.to_response()


class _GenerationEndpoint:
    """A raw ASGI endpoint, which can detect a client disconnect before the response starts."""

    def __init__(self, service: _Service, parse_request: _RequestParser) -> None:
        self._service = service
        self._parse_request = parse_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.handle_generation(self._parse_request, scope, receive, send)


def create_app(llm: constrain.LLM, model_name: str, settings: Settings | None = None) -> Starlette:
    """Return an ASGI app that serves `llm` under the model ID `model_name`."""
    settings = settings or Settings()
    if settings.batch_size is not None:
        constrain.set_batch_size(llm, settings.batch_size)
    service = _Service(llm, model_name, settings)
    routes = [
        Route("/health", service.get_health),
        Route("/metrics", service.metrics.handle_metrics_request),
        Route("/v1/models", service.list_models),
        Route("/v1/models/{id:path}", service.retrieve_model),
        Route(
            "/v1/chat/completions",
            _GenerationEndpoint(service, service.parse_chat_request),
            methods=["POST"],
        ),
        Route(
            "/v1/completions",
            _GenerationEndpoint(service, service.parse_completion_request),
            methods=["POST"],
        ),
        Route(
            "/v1/responses",
            _GenerationEndpoint(service, service.parse_responses_request),
            methods=["POST"],
        ),
        Route("/v1/responses/{id}", service.handle_stored_response, methods=["GET", "DELETE"]),
    ]
    handled_exceptions = (ApiError, HTTPException, Exception)
    return Starlette(
        routes=routes,
        middleware=[Middleware(AccessControlMiddleware, settings, service.metrics)],
        exception_handlers=dict.fromkeys(handled_exceptions, service.handle_error),
        lifespan=service.manage_lifespan,
    )
