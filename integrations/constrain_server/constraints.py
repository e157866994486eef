"""Compilation of a request's constraint from the parameters of OpenAI, vLLM or llama.cpp."""

from collections.abc import Callable
from typing import Any

import constrain
from constrain_server.bodies import (
    AllowedToolsChoice,
    ChatBody,
    GenerationBody,
    NamedToolChoice,
    RequestedConstraint,
    StructuredOutputs,
    TemplateParameter,
    ToolParameter,
)
from constrain_server.errors import ApiError, create_invalid_value_error

_ANY_OBJECT_SCHEMA = {"type": "object"}
_WRAPPER_METADATA_KEYS = {"name", "description", "strict"}

type _ConstraintSources = dict[str, tuple[Callable[[Any], constrain.Constraint], Any]]
"""A map from a parameter name to its constraint factory and its value, or None if absent."""


def compile_requested_constraint(body: GenerationBody) -> RequestedConstraint:
    """Compile the constraint that `body` specifies. This call can block for seconds.

    Raises:
        ApiError: If a constraint is invalid, or the constraint parameters conflict.
    """
    sources: _ConstraintSources = {
        "response_format": (constrain.json_schema, _extract_response_schema(body.response_format)),
        "json_schema": (constrain.json_schema, body.json_schema),
        "grammar": (constrain.grammar, body.grammar or None),
    }
    answer_constraint = _compile_single_source(
        sources | _get_constraint_sources(body.structured_outputs, "structured_outputs")
    )
    has_specific_schema = answer_constraint is not None and answer_constraint.schema not in (
        None,
        _ANY_OBJECT_SCHEMA,
    )
    return RequestedConstraint(
        _add_tools(body, answer_constraint) if isinstance(body, ChatBody) else answer_constraint,
        has_specific_schema,
    )


def _add_tools(
    body: ChatBody, answer_constraint: constrain.Constraint | None
) -> constrain.Constraint | None:
    """Return a constraint that allows a call of the tools in `body`, or `answer_constraint`."""
    tools = body.tools
    choice = body.tool_choice
    if not tools:
        if choice not in ("auto", "none"):
            raise create_invalid_value_error(
                "tool_choice", 'the request has no tools; send tools, or use "auto" or "none"'
            )
        return answer_constraint
    if isinstance(choice, AllowedToolsChoice):
        tools = _filter_allowed_tools(tools, choice.allowed_tools.tools)
        choice = choice.allowed_tools.mode
    return constrain.tools(
        [tool.model_dump() for tool in tools],
        choice=choice.function.name if isinstance(choice, NamedToolChoice) else choice,
        parallel=body.parallel_tool_calls,
        answer=answer_constraint,
    )


def _filter_allowed_tools(
    tools: list[ToolParameter], allowed_tools: list[NamedToolChoice]
) -> list[ToolParameter]:
    """Return the `tools` that `allowed_tools` names. Raise `ApiError` for an unknown name."""
    tool_names = [tool.function.get("name") for tool in tools]
    allowed_names = [tool.function.name for tool in allowed_tools]
    for name in allowed_names:
        if name not in tool_names:
            raise create_invalid_value_error(
                "tool_choice", f"{name} is not one of the tools in the request"
            )
    return [tool for tool, name in zip(tools, tool_names, strict=True) if name in allowed_names]


def _get_constraint_sources(
    structured_outputs: StructuredOutputs, param: str
) -> _ConstraintSources:
    object_schema = _ANY_OBJECT_SCHEMA if structured_outputs.json_object else None
    return {
        f"{param}.json": (constrain.json_schema, structured_outputs.json_schema),
        f"{param}.json_object": (constrain.json_schema, object_schema),
        f"{param}.regex": (constrain.regex, structured_outputs.regex),
        f"{param}.grammar": (constrain.grammar, structured_outputs.grammar),
        f"{param}.choice": (constrain.choice, structured_outputs.choice),
        f"{param}.template": (_compile_template, structured_outputs.template),
    }


def _compile_template(template: TemplateParameter) -> constrain.Constraint:
    placeholder_constraints = {
        name: _compile_single_source(_get_constraint_sources(placeholder, name))
        for name, placeholder in template.holes.items()
    }
    return constrain.template(template.text, **placeholder_constraints)


def _compile_single_source(sources: _ConstraintSources) -> constrain.Constraint | None:
    """Compile the only parameter in `sources` that has a value, or return None if none has."""
    present_params = [param for param, (_, value) in sources.items() if value is not None]
    if not present_params:
        return None
    if len(present_params) > 1:
        raise create_invalid_value_error(
            present_params[1],
            f"this parameter clashes with {present_params[0]}; send only one constraint",
        )
    factory, value = sources[present_params[0]]
    try:
        return factory(value)
    except constrain.InvalidConstraint as error:
        raise ApiError(
            400, "invalid_constraint", f"{present_params[0]}: {error}", present_params[0]
        ) from None


def _extract_response_schema(response_format: dict[str, Any] | None) -> Any:
    """Return the JSON Schema in `response_format`, or None for unconstrained text.

    Clients put the schema at any nesting level of OpenAI's wrapper, so all levels are accepted.
    """
    if response_format is None:
        return None
    format_type = response_format.get("type")
    if format_type not in ("text", "json_object", "json_schema"):
        # Treat it as an unwrapped schema. Compilation reports the error if it is not one.
        return response_format
    schema: Any = {key: value for key, value in response_format.items() if key != "type"}
    for key in ("json_schema", "schema"):
        if isinstance(schema, dict) and key in schema:
            schema = schema[key]
            if key == "schema" and schema is not None:
                return schema
    has_only_metadata = isinstance(schema, dict) and schema.keys() <= _WRAPPER_METADATA_KEYS
    if schema is not None and not has_only_metadata:
        return schema
    if format_type == "json_schema":
        raise create_invalid_value_error(
            "response_format", 'type "json_schema" needs a schema in json_schema.schema'
        )
    return _ANY_OBJECT_SCHEMA if format_type == "json_object" else None
