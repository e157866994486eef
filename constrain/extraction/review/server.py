"""The loopback HTTP server for the review page, which rejects requests from other origins."""

import contextlib
import io
import json
import os
import secrets
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from constrain import ConstrainError, InvalidOption
from constrain.extraction.review import exports, page, table
from constrain.extraction.review.review import EditRequest, RecordPendingError, ReviewService
from constrain.extraction.runs import state

_LOOPBACK_ADDRESS = "127.0.0.1"
_SECURITY_HEADERS = [
    ("cache-control", "no-store"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("cross-origin-resource-policy", "same-origin"),
]
_XLSX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"


def _create_json_response(value: Any) -> Response:
    # Starlette's JSONResponse fails on an unpaired surrogate.
    return Response(json.dumps(value), media_type="application/json")


def _create_routes(review: ReviewService) -> list[Route]:
    def get_page_image(request: Request) -> Response:
        buffer = io.BytesIO()
        page_number = int(request.query_params["number"])
        review.render_page(request.query_params["key"], page_number).save(
            buffer, "jpeg", quality=85
        )
        return Response(buffer.getvalue(), media_type="image/jpeg")

    async def post_edit(request: Request) -> Response:
        edit_request = EditRequest.model_validate_json(await request.body())
        return _create_json_response(await run_in_threadpool(review.apply_edit, edit_request))

    def get_workbook(_: Request) -> Response:
        reviewed_output = review.refresh_output()
        view = reviewed_output.constraint.view if reviewed_output.constraint else None
        records, warnings = reviewed_output.apply_corrections()
        sheets = table.build_sheets(records, view, include_provenance=False)
        headers = {"constrain-warnings": json.dumps([warning[:300] for warning in warnings[:5]])}
        return Response(exports.export_xlsx(sheets), media_type=_XLSX_MEDIA_TYPE, headers=headers)

    return [
        Route("/{token}/", lambda _: HTMLResponse(page.render_server_page())),
        Route("/{token}/version", lambda _: _create_json_response(review.refresh_output().version)),
        Route(
            "/{token}/records",
            lambda request: _create_json_response(
                review.list_records(request.query_params.get("q", ""))
            ),
        ),
        Route(
            "/{token}/record",
            lambda request: _create_json_response(review.get_record(request.query_params["key"])),
        ),
        Route("/{token}/page", get_page_image),
        Route("/{token}/edit", post_edit, methods=["POST"]),
        Route("/{token}/workbook", get_workbook),
    ]


def _create_error_handler(status: int) -> Callable[[Request, Exception], Response]:
    return lambda _, error: PlainTextResponse(str(error), status)


class _AuthenticatedApp:
    """ASGI app that validates Host, Origin and the URL token, against CSRF and DNS rebinding."""

    def __init__(self, review: ReviewService, token: str, port: int) -> None:
        # The page retries an edit after a 503 response.
        status_by_error_type: dict[type[Exception], int] = {
            ConstrainError: 409,
            OSError: 503,
            pydantic.ValidationError: 400,
            KeyError: 400,
        }
        status_by_error_type[RecordPendingError] = 425
        handlers = {
            error_type: _create_error_handler(status)
            for error_type, status in status_by_error_type.items()
        }
        self._app = Starlette(routes=_create_routes(review), exception_handlers=handlers)
        self._token = token.encode()
        self._allowed_hosts = (f"{_LOOPBACK_ADDRESS}:{port}", f"localhost:{port}")

    def _is_authorized(self, request: Request) -> bool:
        host = request.headers.get("host")
        origin = request.headers.get("origin")
        is_same_origin = origin == f"http://{host}" or (origin is None and request.method == "GET")
        token = request.scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
        return (
            host in self._allowed_hosts
            and is_same_origin
            and secrets.compare_digest(token, self._token)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                security_headers = [
                    (name.encode(), value.encode()) for name, value in _SECURITY_HEADERS
                ]
                message["headers"] = [*message["headers"], *security_headers]
            await send(message)

        forbidden_response = PlainTextResponse("Open the URL that constrain review printed.", 403)
        app = self._app if self._is_authorized(Request(scope)) else forbidden_response
        await app(scope, receive, send_with_headers)


def _create_listener(output_path: Path, port: int | None) -> tuple[socket.socket, str]:
    """Return a listening socket and the URL token.

    The previous port and token are reused if possible, so that an open page can reconnect. Raises
    `InvalidOption` if an explicit `port` is unavailable.
    """
    sidecar_path = state.get_sidecar_path(output_path, "review")
    previous_endpoint: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
        # Ignore a file that other users can access, such as one in a directory that was received
        # from someone else, because they may know its token.
        is_private = os.name != "posix" or not sidecar_path.stat().st_mode & 0o077
        previous_endpoint = json.loads(sidecar_path.read_bytes()) if is_private else {}
    try:
        listener = socket.create_server(
            (_LOOPBACK_ADDRESS, previous_endpoint.get("port", 0) if port is None else port)
        )
    except OSError as error:
        if port is not None:
            raise InvalidOption(
                f"cannot listen on port {port}: {error.strerror}; pass another --port"
            ) from None
        # Use a new token, because the process on the previous port may have received the old one.
        return socket.create_server((_LOOPBACK_ADDRESS, 0)), secrets.token_urlsafe(24)
    token = str(previous_endpoint.get("token") or secrets.token_urlsafe(24))
    sidecar_path.unlink(missing_ok=True)
    with open(os.open(sidecar_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump({"port": listener.getsockname()[1], "token": token}, file)
    return listener, token


def serve_review(
    review: ReviewService, output_path: Path, port: int | None, on_start: Callable[[str], None]
) -> None:
    """Serve the review page until interrupted. `on_start` is called with the page's URL."""
    listener, token = _create_listener(output_path, port)
    port = listener.getsockname()[1]
    config = uvicorn.Config(
        _AuthenticatedApp(review, token, port),
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2,
    )
    stop_event = threading.Event()
    preload_thread = threading.Thread(target=review.preload_texts, args=(stop_event,), daemon=True)
    preload_thread.start()
    with listener:
        on_start(f"http://{_LOOPBACK_ADDRESS}:{port}/{token}/")
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop_event.set()
            preload_thread.join()
