"""Access control: API key authentication and the Host and Origin checks."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from constrain_server.errors import ApiError
from constrain_server.metrics import Metrics
from constrain_server.settings import Settings, is_loopback

_ADDRESS_PATTERN = re.compile(r"(?:https?://)?(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


def _is_loopback_address(address: str) -> bool:
    match = _ADDRESS_PATTERN.fullmatch(address)
    return match is not None and is_loopback(match["ipv6"] or match["name"])


class AccessControlMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check_access(scope) if scope["type"] == "http" else None
        if error is not None:
            self._metrics.record_error(error)
        await (self._app if error is None else error.to_response())(scope, receive, send)

    def _check_access(self, scope: Scope) -> ApiError | None:
        """Return the error that rejects the request in `scope`, or None if it is allowed."""
        headers = Headers(scope=scope)
        if is_loopback(self._settings.host):
            # Any web page can make a browser send a request to loopback, including under the
            # page's host name (DNS rebinding).
            if not _is_loopback_address(headers.get("host", "")):
                return ApiError(
                    403, "foreign_host", "the Host header must be localhost or a loopback address"
                )
            if not _is_loopback_address(headers.get("origin", "localhost")):
                return ApiError(
                    403,
                    "foreign_origin",
                    "the Origin header must be localhost or a loopback address",
                )

        api_key = self._settings.api_key
        if api_key is None or scope["path"] == "/health":
            return None
        scheme, _, request_key = headers.get("authorization", "").partition(" ")
        is_key_valid = hmac.compare_digest(request_key.encode("latin-1"), api_key.strip().encode())
        if is_key_valid and scheme.lower() == "bearer":
            return None
        return ApiError(
            401,
            "invalid_api_key",
            "the API key is missing or wrong; send it in the header Authorization: Bearer KEY",
        )
