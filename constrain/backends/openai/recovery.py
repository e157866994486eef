"""Classifies a server's errors, and decides which request to send after each.

An error is transient, or is caused by one prompt, or would fail every request. The steps here do
no I/O, so the sync and the async transport share them.
"""

import logging
import re
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import openai

from constrain.backends.openai.remote_resolution import BUDGET_FIELDS
from constrain.backends.openai.schemas import Json
from constrain.chat.messages import create_message
from constrain.errors import BackEndFailed, ConstrainError, GenerationFailed, InvalidOption

_logger = logging.getLogger("constrain")

type Steps = Generator[Json | float, Any, Any]
"""Yields a body to post or a delay in seconds, and returns the response. The response to a body is
sent to the generator, and an `openai.APIError` is thrown into it."""

_OPTIONAL_FIELD_PATTERNS = {
    "temperature": "temperature",
    "logprobs": "logprobs",
    "top_logprobs": "(top_)?logprobs",
    "reasoning_effort": "reasoning.effort|thinking",
    "chat_template_kwargs": "chat_template(_kwargs)?",
    "stream_options": "stream_options|include_usage",
    "parallel_tool_calls": "parallel_tool_calls",
    **dict.fromkeys(BUDGET_FIELDS, r"max_(\w+_)?tokens"),
}
"""The fields that the library adds and that a valid output does not depend on, each with the names
that an error message can use for it."""
_CONTEXT_OVERFLOW = re.compile("context.length", re.IGNORECASE)
"""SGLang and vLLM reject a token limit that exceeds the remaining context."""
_UNSUPPORTED_VALUE = re.compile(
    "unsupported|unrecognized|unknown|invalid|not (support|allowed|permitted)|must be|too large",
    re.IGNORECASE,
)
_NON_OPTION_FIELDS = ("model", "messages")
_OUTPUT_ERROR_CODES = ("spoiled_value", "generation_failed")
"""The codes of the constrain server whose messages quote the output."""


class RetrySettings(NamedTuple):
    """The state that the retries of a batch row require."""

    max_tokens_field: str
    """The dialect's field for the token limit of a probe."""
    cancel_event: threading.Event
    """Setting this event ends the wait for a retry."""


class _RetryPolicy(NamedTuple):
    max_retries: int
    can_depend_on_prompt: bool = False


_INTERNAL_ERROR_POLICY = _RetryPolicy(2, can_depend_on_prompt=True)
_UNAVAILABLE_POLICY = _RetryPolicy(5)
_RETRY_POLICIES = {
    429: _RetryPolicy(10),
    **dict.fromkeys((408, 500, 504), _INTERNAL_ERROR_POLICY),
    **dict.fromkeys((409, 502, 503, 529), _UNAVAILABLE_POLICY),
}
"""By HTTP status. More retries outlast a longer outage, but delay the report of a permanent one."""
_INITIAL_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 60
_PROBE_PROMPT = "Say hello."
_PROBE_TOKEN_LIMIT = 16


def _get_status_code(error: Exception) -> int | None:
    return error.status_code if isinstance(error, openai.APIStatusError) else None


def _get_message(error: openai.APIError) -> str:
    """Return the server's message, without the other fields of the error's body."""
    return str(error.body.get("message", error.body) if isinstance(error.body, dict) else error)


def _find_named_fields(error: openai.APIError, fields: Iterable[str]) -> list[str]:
    """Return those of `fields` that `error` names as its cause."""
    if _get_status_code(error) not in (400, 403, 422) or error.code in _OUTPUT_ERROR_CODES:
        return []
    cause = str(error.param or _get_message(error))
    return [
        name
        for name in fields
        if re.search(
            rf"\b({_OPTIONAL_FIELD_PATTERNS.get(name, re.escape(name))})\b", cause, re.IGNORECASE
        )
    ]


def _is_context_overflow(error: openai.APIError) -> bool:
    return _get_status_code(error) == 400 and bool(_CONTEXT_OVERFLOW.search(_get_message(error)))


def _is_request_too_large(error: openai.APIError) -> bool:
    """Return True for a request that has more tokens than the limit per minute."""
    return _get_status_code(error) == 429 and "request too large" in _get_message(error).lower()


def is_row_error(error: Exception, user_fields: Json) -> bool:
    """Return True if `error` is specific to one prompt, so that the other prompts can succeed."""
    if not isinstance(error, openai.APIError):
        return isinstance(error, ConstrainError) and not isinstance(
            error, BackEndFailed | InvalidOption
        )
    if _is_context_overflow(error) or _is_request_too_large(error):
        return True
    is_option_rejected = _find_named_fields(error, user_fields.keys() - _NON_OPTION_FIELDS) and (
        error.param or _UNSUPPORTED_VALUE.search(_get_message(error))
    )
    return _get_status_code(error) in (400, 413, 422) and not is_option_rejected


def send_with_recovery(
    body: Json, user_fields: Json, rejected_fields: set[str], retries: RetrySettings | None
) -> Steps:
    """Post `body`, and post it again without each added field that the server rejects.

    Args:
        body: The request.
        user_fields: The fields that the caller passed, which are never dropped.
        rejected_fields: The fields that the model rejected previously. It is updated in place.
        retries: None leaves the retries of transient errors to the client.
    """
    dropped_fields = set(rejected_fields)
    while True:
        added_fields = {
            name
            for name in body.keys() & _OPTIONAL_FIELD_PATTERNS
            if body[name] != user_fields.get(name)
        }
        body = _remove_fields(body, added_fields & dropped_fields, user_fields)
        try:
            if retries is None:
                response = yield body
            else:
                response = yield from _retry_transient_errors(body, retries.max_tokens_field)
        except openai.APIError as error:
            added_fields -= dropped_fields
            names = (
                added_fields.intersection(BUDGET_FIELDS)
                if _is_context_overflow(error)
                else _find_named_fields(error, added_fields)
            )
            if not names:
                raise
            _logger.warning("retrying without %s: %s", ", ".join(sorted(names)), error)
            dropped_fields.update(names)
        else:
            # Whether a token limit is valid depends on the prompt.
            rejected_fields |= dropped_fields.difference(BUDGET_FIELDS)
            return response


def _remove_fields(body: Json, names: set[str], user_fields: Json) -> Json:
    """Return `body` with the caller's own values for `names`, if any.

    A token limit is always removed, so that the server applies the highest one that it allows.
    """
    restored_names = names.intersection(user_fields).difference(BUDGET_FIELDS)
    return {name: value for name, value in body.items() if name not in names} | {
        name: user_fields[name] for name in restored_names
    }


def _get_retry_policy(error: openai.APIError) -> _RetryPolicy | None:
    """Return the policy for a transient `error`, or None for a permanent one."""
    if isinstance(error, openai.APITimeoutError):
        return _INTERNAL_ERROR_POLICY
    if error.code == "insufficient_quota" or _is_request_too_large(error):
        return None
    return _RETRY_POLICIES.get(_get_status_code(error) or 0)


def _get_retry_delay(error: openai.APIError, retry_count: int) -> float:
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    retry_after = headers.get("retry-after", "")
    delay: float = (
        float(retry_after)
        if re.fullmatch(r"\d+(\.\d+)?", retry_after)
        else _INITIAL_RETRY_DELAY_SECONDS * 2**retry_count
    )
    return min(delay, _MAX_RETRY_DELAY_SECONDS)


def _retry_transient_errors(body: Json, max_tokens_field: str) -> Steps:
    """Post the chat request `body`, with a bounded number of retries.

    Raise `GenerationFailed` if the server keeps failing on this prompt but answers another one.
    """
    retry_count = 0
    is_server_healthy = False
    while True:
        try:
            return (yield body)
        except openai.APIError as error:
            policy = _get_retry_policy(error)
            if policy is None:
                raise
            if retry_count < policy.max_retries:
                delay = _get_retry_delay(error, retry_count)
                retry_count += 1
                _logger.warning(
                    "retry %d of %d in %.1f s: %s", retry_count, policy.max_retries, delay, error
                )
                yield delay
            elif not policy.can_depend_on_prompt:
                raise
            elif is_server_healthy:
                raise GenerationFailed(f"the server fails on this prompt: {error}") from error
            elif (yield from _probe_server(body, max_tokens_field)):
                # The server may have recovered just now, so `body` is posted once more.
                is_server_healthy = True
            else:
                raise


def _probe_server(body: Json, max_tokens_field: str) -> Generator[Json, Any, bool]:
    """Return True if the server answers `body` with a trivial prompt in place of the original."""
    token_limits = dict.fromkeys(
        body.keys() & BUDGET_FIELDS or [max_tokens_field], _PROBE_TOKEN_LIMIT
    )
    try:
        yield body | token_limits | {"messages": [create_message("user", _PROBE_PROMPT)]}
    except openai.APIError as error:
        _logger.warning("the server also fails on a trivial prompt: %s", error)
        # An error about the probe's own output, such as its truncation, shows that the model runs.
        return error.code in _OUTPUT_ERROR_CODES
    return True
