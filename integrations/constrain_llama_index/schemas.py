"""Constraints for the output formats that LlamaIndex's prompts request."""

import json
from collections.abc import Mapping
from typing import Any

from llama_index.core.output_parsers import PydanticOutputParser, SelectionOutputParser
from llama_index.core.question_gen.output_parser import SubQuestionOutputParser

import constrain

_MAX_SENTENCE_LENGTH = 300
"""In characters. Without a limit, a small model can exhaust its token budget in one string."""
_QUERY_VARIABLE = "query_str"


def build_class_constraint(
    output_cls: Any, prompt: Any, variables: Mapping[str, Any]
) -> constrain.Constraint:
    """Return the JSON Schema constraint for `output_cls`.

    The source text of verbatim fields is the prompt's string variables or, if there are none, the
    formatted `prompt`.
    """
    constraint = constrain.json_schema(output_cls)
    if '"x-verbatim"' not in json.dumps(constraint.schema):
        return constraint
    all_variables = {**prompt.kwargs, **variables}
    string_variables = {
        name: value for name, value in all_variables.items() if isinstance(value, str)
    }
    if len(string_variables) > 1:
        # Verbatim values must come from the context, not from the query.
        string_variables.pop(_QUERY_VARIABLE, None)
    sources = list(string_variables.values()) or [
        message.content for message in prompt.format_messages(**variables)
    ]
    return constrain.json_schema(output_cls, source="\n\n".join(filter(None, sources)))


def build_parser_constraint(prompt: Any, variables: Mapping[str, Any]) -> object:
    """Return the constraint for the output parser of `prompt`, or None for an unknown parser."""
    parser = prompt.output_parser
    if isinstance(parser, PydanticOutputParser):
        return build_class_constraint(parser.output_cls, prompt, variables)
    if isinstance(parser, SelectionOutputParser):
        return _build_selection_schema(variables)
    if isinstance(parser, SubQuestionOutputParser):
        return _build_sub_question_schema(variables)
    return None


def _build_object_schema(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _build_selection_schema(variables: Mapping[str, Any]) -> dict[str, Any]:
    selection_schema = _build_object_schema(
        choice={"enum": list(range(1, variables.get("num_choices", 999) + 1))},
        reason={"type": "string", "maxLength": _MAX_SENTENCE_LENGTH},
    )
    max_selection_count = variables.get("max_outputs", 1)
    return {
        "type": "array",
        "items": selection_schema,
        "minItems": 1,
        "maxItems": max_selection_count,
    }


def _build_sub_question_schema(variables: Mapping[str, Any]) -> dict[str, Any]:
    tools_json = variables.get("tools_str")
    question_schema = _build_object_schema(
        sub_question={"type": "string", "minLength": 1, "maxLength": _MAX_SENTENCE_LENGTH},
        tool_name={"enum": list(json.loads(tools_json))} if tools_json else {"type": "string"},
    )
    return _build_object_schema(
        items={"type": "array", "items": question_schema, "minItems": 1, "uniqueItems": True}
    )
