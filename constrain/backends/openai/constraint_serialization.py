"""Serializes a constraint to request fields, in the format of each server dialect."""

import functools
from typing import Any, Literal, NamedTuple

from constrain.backends.openai import schemas
from constrain.backends.openai.dialects import DIALECTS
from constrain.backends.openai.schemas import Json
from constrain.chat import reasoning
from constrain.compiler.grammar.gbnf_serializer import to_gbnf
from constrain.compiler.grammar.parser.syntax_detection import detect_syntax
from constrain.constraints.base import MAX_CACHED_CONSTRAINTS, Constraint, ReasoningOptions
from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.template import TemplateConstraint
from constrain.constraints.text import EnumConstraint, GrammarConstraint, ParserConstraint
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import Dialect
from constrain.errors import InvalidConstraint

type Route = Literal["chat", "completions", "responses"]

type WrapperKind = Literal["text", "json"] | None
WRAPPER_KEY = "value"

_to_gbnf_cached = functools.lru_cache(MAX_CACHED_CONSTRAINTS)(to_gbnf)


class SerializedConstraint(NamedTuple):
    """The request fields that enforce a constraint."""

    fields: Json
    wrapper_kind: WrapperKind = None
    """If set, the answer is requested under `WRAPPER_KEY`, as a string or as a JSON value."""


def validate_remote_constraint(constraint: Constraint) -> None:
    """Raise `InvalidConstraint` if no remote server can enforce `constraint`."""
    if constraint.reasoning_options != ReasoningOptions():
        raise _create_unsupported_error("after= or max_reasoning_tokens=")
    if isinstance(constraint, ParserConstraint):
        raise _create_unsupported_error("a character-level parser")
    if isinstance(constraint, JsonConstraint) and constraint.verbatim_pointers:
        raise _create_unsupported_error("a Verbatim field")
    nested_constraints: list[Constraint] = []
    if isinstance(constraint, TemplateConstraint):
        nested_constraints = list(constraint.placeholders.values())
    elif isinstance(constraint, ToolsConstraint):
        nested_constraints = [
            constraint.answer_constraint,
            *constraint.argument_constraints.values(),
        ]
    for nested_constraint in nested_constraints:
        validate_remote_constraint(nested_constraint)


def _create_unsupported_error(feature: str) -> InvalidConstraint:
    return InvalidConstraint(f"a remote server cannot enforce {feature}; use a local model")


def serialize_constraint(
    constraint: Constraint, dialect: Dialect, route: Route, omit_limits: bool
) -> SerializedConstraint:
    """Return the fields that enforce `constraint` on `route` of a server with `dialect`.

    With `omit_limits`, JSON Schemas are sent without their limits. Raise `InvalidConstraint` if the
    server cannot enforce `constraint`.
    """
    if isinstance(constraint, ToolsConstraint):
        return _serialize_tools(constraint, dialect, route, omit_limits)
    if isinstance(constraint, EnumConstraint):
        constraint = constraint.text_constraint
    if constraint.is_unconstrained:
        return SerializedConstraint({})
    if isinstance(constraint, JsonConstraint):
        schema = _serialize_schema(constraint, dialect, omit_limits)
        if DIALECTS[dialect].requires_root_object and schema.get("type") != "object":
            return SerializedConstraint(
                create_json_fields(schemas.wrap_in_object(schema, WRAPPER_KEY), dialect, route),
                "json",
            )
        return SerializedConstraint(create_json_fields(schema, dialect, route))
    if dialect == "constrain":
        return SerializedConstraint(
            {"structured_outputs": _serialize_original_constraint(constraint)}
        )
    if not DIALECTS[dialect].grammar_field_path:
        return SerializedConstraint(
            create_json_fields(
                _create_string_wrapper_schema(constraint, dialect, route), dialect, route
            ),
            "text",
        )
    # Send regexes as grammars too: unlike Python's, a server's \w and \d match only ASCII.
    fields: Any = _serialize_grammar(constraint)
    for key in reversed(DIALECTS[dialect].grammar_field_path):
        fields = {key: fields}
    if dialect == "llama.cpp" and route != "completions":
        # llama.cpp applies the grammar from the first token, so reasoning must be disabled.
        fields["chat_template_kwargs"] = reasoning.create_reasoning_variables(False)
    return SerializedConstraint(fields)


def _serialize_schema(constraint: JsonConstraint, dialect: Dialect, omit_limits: bool) -> Json:
    """Return the JSON Schema of `constraint`, adapted to `dialect`."""
    if constraint.has_file_references:
        raise _create_unsupported_error("a schema that refers to other files")
    schema = constraint.enforced_schema if dialect == "constrain" else constraint.schema
    if schema is True or dialect == "constrain":
        return {} if schema is True else dict(schema)
    if constraint.value_type is not Any:
        schema = schemas.remove_time_zone_formats(schema)
    if omit_limits:
        schema = schemas.remove_limits(schema)
    if DIALECTS[dialect].requires_basic_patterns:
        schema = schemas.simplify_patterns(schema)
    return dict(
        schema if constraint.layout.extra_keys else schemas.forbid_additional_properties(schema)
    )


def _create_schema_fields(name: str, schema: Json, dialect: Dialect) -> Json:
    """Return `schema` as the field `name`, with `strict` unless `dialect` rejects or ignores it.

    Without `strict`, vLLM does not mask tool arguments, and OpenAI does not mask any output.
    """
    requires_conversion = DIALECTS[dialect].requires_strict_schemas
    strict_schema = schemas.to_strict_schema(schema) if requires_conversion else schema
    if strict_schema is None or dialect == "constrain":
        return {name: schema}
    return {name: strict_schema, "strict": True}


def create_json_fields(schema: Json, dialect: Dialect, route: Route) -> Json:
    """Return the request fields that enforce `schema` on `route`."""
    named_schema = {"name": "answer"} | _create_schema_fields("schema", schema, dialect)
    chat_fields = {"response_format": {"type": "json_schema", "json_schema": named_schema}}
    if route == "responses":
        # Older builds of llama-server read only the chat field `response_format`.
        fields = {"text": {"format": {"type": "json_schema", **named_schema}}}
        return fields | (chat_fields if dialect == "llama.cpp" else {})
    if route == "completions" and dialect == "llama.cpp":
        return {"json_schema": schema}
    if route == "completions" and dialect == "ollama":
        raise InvalidConstraint(
            "Ollama does not support a schema on /completions; use /chat/completions"
        )
    return chat_fields


def _serialize_grammar(constraint: Constraint) -> str:
    if constraint.grammar is None:
        raise _create_unsupported_error("a Lark grammar with llguidance-specific extensions")
    return _to_gbnf_cached(constraint.grammar)


def _serialize_choice_or_grammar(constraint: Constraint) -> Json:
    if isinstance(constraint, GrammarConstraint) and constraint.options:
        return {"choice": list(constraint.options)}
    return {"grammar": _serialize_grammar(constraint)}


def _serialize_original_constraint(constraint: Constraint) -> Json:
    """Return `constraint` in its original form, for the constrain server.

    That server then detects the same distortions as a local call.
    """
    if isinstance(constraint, EnumConstraint):
        constraint = constraint.text_constraint
    if isinstance(constraint, JsonConstraint):
        return {"json": _serialize_schema(constraint, "constrain", omit_limits=False)}
    if isinstance(constraint, TemplateConstraint):
        placeholders = {
            name: _serialize_original_constraint(placeholder)
            for name, placeholder in constraint.placeholders.items()
        }
        return {"template": {"text": constraint.source, "holes": placeholders}}
    assert isinstance(constraint, GrammarConstraint)
    if constraint.pattern is not None:
        return {"regex": constraint.pattern}
    text = constraint.grammar_text
    if text is not None and detect_syntax(text) == constraint.syntax:
        return {"grammar": text}
    return _serialize_choice_or_grammar(constraint)


def _create_string_wrapper_schema(constraint: Constraint, dialect: Dialect, route: Route) -> Json:
    """Return the schema of an object whose one string field matches a choice or a regex."""
    string_keywords: Json = {}
    if isinstance(constraint, GrammarConstraint) and constraint.options:
        string_keywords = {"enum": list(constraint.options)}
    elif isinstance(constraint, GrammarConstraint) and constraint.pattern is not None:
        string_keywords = {"pattern": f"^({constraint.pattern})$"}
    if not string_keywords or route == "responses":
        raise InvalidConstraint(
            "this server supports only a JSON Schema, so it cannot enforce a grammar, a template "
            "or a regex with flags, or any non-JSON constraint on /responses. If the server is "
            "llama-server, vLLM or SGLang, pass dialect="
        )
    wrapper_schema = schemas.wrap_in_object({"type": "string", **string_keywords}, WRAPPER_KEY)
    return dict(
        schemas.simplify_patterns(wrapper_schema)
        if DIALECTS[dialect].requires_basic_patterns
        else wrapper_schema
    )


def _serialize_tools(
    tools: ToolsConstraint, dialect: Dialect, route: Route, omit_limits: bool
) -> SerializedConstraint:
    tool_choice = tools.tool_choice
    if route == "completions":
        raise InvalidConstraint("/completions does not support tools; use /chat/completions")
    # Some servers do not support a named `tool_choice`, so send only the allowed tools.
    functions = [dict(tool["function"]) for tool in tools.get_prompt_definitions()]
    allowed_functions = [
        function for function in functions if function["name"] in tool_choice.matcher_factories
    ]
    for function in allowed_functions:
        argument_constraint = tools.argument_constraints[function["name"]]
        assert isinstance(argument_constraint, JsonConstraint)
        schema = _serialize_schema(argument_constraint, dialect, omit_limits)
        if DIALECTS[dialect].requires_inline_tool_schemas:
            schema = schemas.inline_references(schema)
        function.update(_create_schema_fields("parameters", schema, dialect))
    is_flat = route == "responses"
    fields = {
        "tools": [
            {"type": "function"} | (function if is_flat else {"function": function})
            for function in allowed_functions
        ],
        "tool_choice": "required" if tool_choice.is_required else "auto",
        "parallel_tool_calls": tool_choice.allow_parallel_calls,
    }
    if tool_choice.is_required or tools.answer_constraint.is_unconstrained:
        return SerializedConstraint(fields)
    if dialect != "constrain":
        raise InvalidConstraint(
            "this server cannot combine answer= with tools, because the mask would prevent tool "
            'calls. Omit answer=, and request the answer in a final call with choice="none"'
        )
    return SerializedConstraint(
        fields | serialize_constraint(tools.answer_constraint, dialect, route, False).fields
    )
