"""Error responses in OpenAI's format."""

import json
import logging
from decimal import Decimal
from typing import Any

import pydantic
import pydantic_core
from starlette.responses import Response

import constrain

_logger = logging.getLogger("constrain")

_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error for the client, with an HTTP status and OpenAI's `code` and `param` fields."""

    def __init__(self, status_code: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.code = code
        self.param = param
        self.extension_fields: dict[str, Any] = {}
        """Additional fields of the error object, which constrain's client reads."""

    @property
    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status_code >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPE_BY_STATUS.get(self.status_code, default_type)
        fields = {"message": str(self), "type": error_type, "param": self.param, "code": self.code}
        return {"error": fields | self.extension_fields}

    def to_response(self) -> Response:
        # Escape non-ASCII characters, because a message can contain a lone surrogate.
        content = json.dumps(self.body)
        return Response(
            content, self.status_code, _HEADERS_BY_STATUS.get(self.status_code), "application/json"
        )


def create_invalid_value_error(param: str, reason: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param}: {reason}", param)


def convert_validation_error(error: pydantic.ValidationError) -> ApiError:
    # A union reports one error per member. The most deeply nested error is the most specific.
    deepest_error = max(error.errors(), key=lambda details: len(details["loc"]))
    if not deepest_error["loc"]:
        return ApiError(
            400, "invalid_json", f"the body must be a JSON object: {deepest_error['msg']}"
        )
    param = str(deepest_error["loc"][0])
    field_path = ".".join(map(str, deepest_error["loc"]))
    if deepest_error["type"] == "extra_forbidden":
        return ApiError(400, "unsupported_parameter", f"{field_path} is not supported", param)
    return ApiError(400, "invalid_value", f"{field_path}: {deepest_error['msg']}", param)


def convert_exception(error: Exception) -> ApiError:
    """Return the `ApiError` to send for `error`, and log `error` if it is a server-side failure."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, constrain.BackEndFailed | constrain.ModelClosed):
        _logger.error("the model backend failed: %s", error)
        return ApiError(503, "back_end_failed", str(error))
    if isinstance(error, constrain.InvalidConstraint | constrain.EmptySchemaWarning):
        return ApiError(400, "invalid_constraint", str(error))
    if isinstance(error, constrain.PromptTooLong):
        return ApiError(400, "context_length_exceeded", str(error))
    if isinstance(error, constrain.SpoiledValue):
        return _convert_distortion_error(error)
    has_partial_output = isinstance(error, constrain.GenerationFailed) and error.text
    if has_partial_output or isinstance(error, constrain.InvalidOutput):
        return ApiError(422, "generation_failed", str(error))
    if isinstance(error, constrain.ConstrainError):
        return ApiError(400, "invalid_value", str(error))
    _logger.error("unexpected error while handling a request", exc_info=error)
    return ApiError(500, "internal_error", "internal server error; see the server log for details")


def _convert_distortion_error(error: constrain.SpoiledValue) -> ApiError:
    distortions = [
        vars(distortion) | {"is_number": isinstance(distortion.meant, Decimal)}
        for distortion in error.spoils
    ]
    details = {
        "message": error.generation.message,
        "overruled": error.overruled,
        "spoils": distortions,
    }
    api_error = ApiError(422, "spoiled_value", str(error))
    api_error.extension_fields = {
        "constrain": pydantic_core.to_jsonable_python(details, inf_nan_mode="null")
    }
    return api_error
