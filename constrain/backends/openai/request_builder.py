"""Builds the requests for one output, so that the server's mask cannot distort a value.

A server does not expose its logits, so a distortion could not be detected. A JSON Schema is
therefore sent without its limits, which are validated locally. Any other answer is resolved first,
as on a local model, and the final request only generates the resolved value.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

from constrain.backends.openai.constraint_serialization import Route, serialize_constraint
from constrain.backends.openai.dialects import DIALECTS
from constrain.backends.openai.remote_resolution import (
    BUDGET_FIELDS,
    PROMPT_FIELDS,
    RemoteResolution,
)
from constrain.backends.openai.response_parser import ResponseExpectations
from constrain.backends.openai.schemas import Json
from constrain.constraints.base import Constraint
from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.reply import ReplySpec
from constrain.constraints.text import choice
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import Dialect, Options
from constrain.errors import InvalidOption
from constrain.faithfulness.resolution import requires_resolution
from constrain.matchers.segments.formats import ReplyFormat


class FinalRequest(NamedTuple):
    """The request that generates the output, and the checks for its response."""

    body: Json
    expectations: ResponseExpectations


type RequestSequence = Generator[Json, Any, FinalRequest]
"""A generator that yields the body of each preliminary request and receives its response."""


def create_request_sequence(
    body: Json, constraint: Constraint, options: Options, dialect: Dialect, route: Route
) -> RequestSequence:
    """Yield the preliminary request bodies, and return the final request.

    `body` contains the prompt and the options. Raise `InvalidOption` if it has a field that
    `dialect` ignores.
    """
    if isinstance(constraint, ToolsConstraint) and not constraint.tool_choice.matcher_factories:
        constraint = constraint.answer_constraint
    for name in DIALECTS[dialect].ignored_fields:
        if body.get(name):
            raise InvalidOption(f"a server with dialect={dialect!r} would ignore {name}; omit it")
    prevent_distortion = dialect != "constrain" and options.on_spoiled == "raise"
    serialized_constraint = serialize_constraint(
        constraint, dialect, route, omit_limits=prevent_distortion
    )

    stop_strings: Any = ()
    if (
        dialect != "constrain"
        and not constraint.is_unconstrained
        and not isinstance(constraint, ToolsConstraint)
    ):
        # Check stop strings locally, because the server does not report that one truncated the
        # output.
        stop_strings = body.get("stop") or ()
        body = {key: value for key, value in body.items() if key != "stop"}
    resolution = None
    prompt = body.get(PROMPT_FIELDS[route])
    remote_resolution = RemoteResolution(body, constraint, dialect, route)
    if prevent_distortion and _requires_resolution(constraint, options):
        allow_direct_answer = options.answer_first is not True and not options.thinking
        resolution = yield from remote_resolution.run_steps(allow_direct_answer)
        if resolution.text is not None:
            serialized_constraint = serialize_constraint(
                _restrict_to_answer(resolution.text, constraint), dialect, route, False
            )
        else:
            body = remote_resolution.create_output_body(resolution)

    token_limit = next(filter(None, map(body.get, BUDGET_FIELDS)), None)
    has_unreported_token_limit = (
        route == "responses" and DIALECTS[dialect].has_unreported_token_limit
    )
    expectations = ResponseExpectations(
        wrapper_kind=serialized_constraint.wrapper_kind,
        resolution=resolution,
        previous_usage=remote_resolution.usage,
        has_omitted_limits=prevent_distortion,
        stop_strings=(stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings),
        unreported_token_limit=token_limit if has_unreported_token_limit else None,
        prompt=prompt,
        can_truncate_prompt=DIALECTS[dialect].can_truncate_prompt,
        model=body.get("model"),
        # The text deltas of /responses are delivered unchanged, so they are validated unchanged.
        split_content=dialect != "constrain" and not (route == "responses" and body.get("stream")),
    )
    return FinalRequest(
        merge_bodies(serialized_constraint.fields, body)
        | _get_constraint_overrides(body, serialized_constraint.fields),
        expectations,
    )


def merge_bodies(body: Json, overrides: Json) -> Json:
    """Return `body` updated with `overrides`, merging the `chat_template_kwargs` of both."""
    variables = {
        **(body.get("chat_template_kwargs") or {}),
        **(overrides.get("chat_template_kwargs") or {}),
    }
    return body | overrides | ({"chat_template_kwargs": variables} if variables else {})


def _get_constraint_overrides(body: Json, constraint_fields: Json) -> Json:
    """Return the fields of the constraint that override empty or default values in `body`."""
    overrides = {
        key: value for key, value in constraint_fields.items() if key != "chat_template_kwargs"
    }
    return overrides | (
        {"text": (body.get("text") or {}) | overrides["text"]} if "text" in overrides else {}
    )


def _requires_resolution(constraint: Constraint, options: Options) -> bool:
    if isinstance(constraint, ToolsConstraint) or constraint.is_unconstrained:
        return False
    if options.answer_first is False and not (constraint.is_json or constraint.is_choice):
        raise InvalidOption(
            "on this server only a free answer can reveal a distorted value, so "
            'answer_first=False requires on_spoiled="keep"'
        )
    reply = ReplySpec.from_constraint(constraint, ReplyFormat())
    # The server's mask forces the object of a wrapped scalar, whatever the model's first token.
    is_wrapped = constraint.wrapped_scalar is not None and options.answer_first is not True
    return requires_resolution(reply, options.answer_first) and not is_wrapped


def _restrict_to_answer(answer: str, constraint: Constraint) -> Constraint:
    """Return a constraint that allows only `answer`."""
    return (
        constraint.restrict_to_value(answer)
        if isinstance(constraint, JsonConstraint)
        else choice([answer])
    )
