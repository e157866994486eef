"""Adds the constraint to a client request inside an activation, and validates the response."""

import json
import re
from collections.abc import Iterator
from typing import Any

from constrain.activation.activation import Activation
from constrain.backends.openai import request_builder
from constrain.backends.openai.constraint_serialization import Route
from constrain.backends.openai.parameters import adapt_fields, serialize_options
from constrain.backends.openai.protocol import ResponseChunk, parse_response_chunk
from constrain.backends.openai.response_parser import ResponseAccumulator
from constrain.backends.openai.schemas import Json
from constrain.constraints.base import Constraint
from constrain.constraints.tools import ToolsConstraint, tools
from constrain.decoding.options import Dialect
from constrain.errors import BackEndFailed, InvalidOption
from constrain.results import Generation

_CONSTRAINT_FIELDS = ("response_format", "json_schema", "grammar", "structured_outputs")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_TEXT_FORMAT = {"type": "text"}
_EVENT_SEPARATOR = re.compile(rb"\r?\n\r?\n")


def create_activation_requests(
    activation: Activation, user_body: Json, dialect: Dialect, route: Route
) -> tuple[request_builder.RequestSequence, Json]:
    """Return the requests that apply `activation` to `user_body`, and the caller's own fields."""
    _reject_constraint_fields(user_body)
    constraint = _merge_request_tools(activation, user_body)
    option_fields = serialize_options(activation.settings, dialect, route)
    user_fields = adapt_fields(request_builder.merge_bodies(user_body, option_fields), dialect)
    body = {key: value for key, value in user_fields.items() if key not in _TOOL_FIELDS}
    requests = request_builder.create_request_sequence(
        body, constraint, activation.settings, dialect, route
    )
    return requests, user_fields


class InterceptedRequestBody(dict[str, Any]):
    """A request body that holds the validation state for its response.

    The client passes the same object to the response hook.
    """

    def __init__(
        self, activation: Activation, user_body: Json, final_request: request_builder.FinalRequest
    ) -> None:
        super().__init__(final_request.body)
        self.accumulator = ResponseAccumulator(
            _merge_request_tools(activation, user_body),
            activation.settings,
            final_request.expectations,
        )
        self._has_emitted_text = False
        self._results = activation.results
        self._buffer = b""
        self._deferred_events: list[tuple[bytes, Any]] = []
        self._is_finished = False

    def process_response(self, content: bytes) -> bytes:
        """Validate the `content` of a non-streaming response, and return the content to deliver."""
        payload = _parse_json(content)
        is_split = self._add_chunk(parse_response_chunk(payload), payload)
        results = self._collect_results()
        has_new_usage = self.accumulator.previous_usage.add_to_response(payload)
        if is_split or not self._has_emitted_text:
            return json.dumps(_replace_output_texts(payload, results)).encode()
        return json.dumps(payload).encode() if has_new_usage else content

    def _add_chunk(self, response_chunk: ResponseChunk, payload: Json) -> bool:
        """Accumulate `response_chunk`, and record whether its output can be delivered unchanged.

        An answer that arrives in a scalar wrapper or as reasoning must be rewritten. Reasoning
        in `content` is moved to its own field of `payload`, and True is returned in that case.
        """
        chunks = self.accumulator.add_chunk(response_chunk)
        has_direct_output = (
            any(chunk.text or chunk.tool_calls for chunk in chunks)
            and not self.accumulator.has_scalar_wrapper
        )
        self._has_emitted_text |= has_direct_output
        is_split = any(
            chunk.text != (choice.message.content or choice.text)
            for chunk, choice in zip(chunks, response_chunk.choices, strict=True)
        )
        if is_split and "choices" in payload:
            for choice, chunk in zip(payload["choices"], chunks, strict=True):
                _write_choice(choice, chunk.text, chunk.reasoning)
        return is_split

    def process_stream_data(self, data: bytes) -> Iterator[bytes]:
        """Parse `data` from a stream, and yield the events that can be delivered.

        The events that end the stream are deferred until the output has been validated.
        """
        *events, self._buffer = _EVENT_SEPARATOR.split(self._buffer + data)
        for event in events:
            data_lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
            event_data = b"\n".join(data_lines).strip()
            if event_data == b"[DONE]":
                yield from self.finish_stream()
            if event_data in (b"", b"[DONE]"):
                yield event + b"\n\n"
            elif delivered_event := self._process_event(event, _parse_json(event_data)):
                yield delivered_event + b"\n\n"

    def _process_event(self, event: bytes, payload: Any) -> bytes | None:
        """Accumulate `payload`. Return the event to deliver, or None if it was deferred."""
        if isinstance(payload, dict) and payload.get("error"):
            if error := self.accumulator.convert_server_error(payload["error"]):
                raise error
            # The `openai` client raises this error itself.
            return event
        response_chunk = parse_response_chunk(payload)
        if self._add_chunk(response_chunk, payload):
            event = _replace_event_data(event, payload)
        has_finish_reason = any(choice.finish_reason for choice in response_chunk.choices)
        is_deferred = (
            self.accumulator.has_scalar_wrapper
            or has_finish_reason
            or bool(self._deferred_events and not response_chunk.choices)
        )
        if not is_deferred:
            return event
        self._deferred_events.append((event, payload))
        return None

    def finish_stream(self) -> Iterator[bytes]:
        """Validate the output and yield the deferred events. Later calls yield nothing."""
        if self._is_finished:
            return
        results = self._collect_results()
        for event, payload in self._deferred_events:
            has_new_usage = self.accumulator.previous_usage.add_to_response(
                payload.get("response", payload)
            )
            if not self._has_emitted_text:
                event = b"data: " + json.dumps(_replace_output_texts(payload, results)).encode()
            elif has_new_usage:
                event = _replace_event_data(event, payload)
            yield event + b"\n\n"

    def _collect_results(self) -> dict[int, Generation]:
        self._is_finished = True
        results = self.accumulator.get_results()
        self._results += results.values()
        return results


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise BackEndFailed(f"the server's response is not JSON: {content!r:.200}") from None


def _replace_event_data(event: bytes, payload: Json) -> bytes:
    fields = [line for line in event.splitlines() if not line.startswith(b"data:")]
    return b"\n".join([*fields, b"data: " + json.dumps(payload).encode()])


def _write_choice(choice: Json, text: str, reasoning: str = "") -> None:
    """Set the text of `choice` in place, and its reasoning if it is a chat's choice."""
    if "text" in choice:
        choice["text"] = text
        return
    message = choice.get("message") or choice.setdefault("delta", {})
    message["content"] = text
    if reasoning:
        message["reasoning_content"] = reasoning


def _replace_output_texts(payload: Json, results: dict[int, Generation]) -> Json:
    """Write the text of each of `results` into `payload`, in place, and return `payload`.

    A choice receives its complete text on its first occurrence, which removes it from `results`,
    and empty text afterwards.
    """
    response = payload.get("response", payload)
    for item in response.get("output") or ():
        for part in item.get("content") or ():
            if part["type"] == "output_text":
                part["text"] = results[0].text
    if payload.get("type") in ("response.output_text.delta", "response.output_text.done"):
        raise InvalidOption(
            "on this server, /responses with stream=True supports only a JSON object constraint; "
            "use /chat/completions"
        )
    for choice in payload.get("choices") or ():
        result = results.pop(choice.get("index", 0), None)
        _write_choice(choice, result.text if result else "")
    return payload


def _reject_constraint_fields(body: Json) -> None:
    """Raise `InvalidOption` if `body` specifies a constraint in addition to the active one."""
    constraint_fields = {name: body.get(name) for name in _CONSTRAINT_FIELDS}
    constraint_fields["text.format"] = (body.get("text") or {}).get("format")
    for name, value in constraint_fields.items():
        if value not in (None, _TEXT_FORMAT):
            raise InvalidOption(
                f"{name} conflicts with the active constraint; remove it from the call"
            )


def _merge_request_tools(activation: Activation, body: Json) -> Constraint:
    """Return the constraint of `activation`, combined with the tools in `body`.

    If the constraint already defines tools, `body` may only repeat them.
    """
    constraint = activation.constraint
    assert constraint is not None
    request_tools = body.get("tools") or ()
    tool_choice = body.get("tool_choice") or "auto"
    if isinstance(constraint, ToolsConstraint):
        for name in {tool.get("function", tool).get("name") for tool in request_tools}:
            if name not in constraint.argument_constraints:
                raise InvalidOption(
                    f"the tool {name} is not in the active constraint; add it to constrain.tools()"
                )
        if tool_choice != "auto":
            raise InvalidOption(
                f"tool_choice={tool_choice!r} conflicts with the active constraint; "
                "pass choice= to constrain.tools() instead"
            )
        return constraint
    if not request_tools:
        return constraint
    if isinstance(tool_choice, dict):
        tool_choice = tool_choice.get("function", tool_choice).get("name") or str(
            tool_choice.get("type")
        )
    parallel = body.get("parallel_tool_calls") is not False
    return tools(request_tools, choice=tool_choice, parallel=parallel, answer=constraint)
