"""Transformations that adapt a JSON Schema to a remote server."""

import json
import re
from collections.abc import Callable
from typing import Any

from constrain.backends.openai import internals
from constrain.compiler.json_schema.parser.dialects import COMPOSED_VALUE_KEYWORD

type Json = dict[str, Any]

_SUBSCHEMA_KEYWORDS = ("items", "additionalProperties", "additionalItems")
_SUBSCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SUBSCHEMA_MAPPING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_LIMIT_KEYWORDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains"),
    *("minProperties", "maxProperties", "propertyNames", "not", "if", "then", "else"),
}
_CONDITION_KEYWORDS = (
    *("not", "if", "then", "else", "contains", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_CONDITION_MAPPING_KEYWORDS = ("dependentSchemas", "dependencies")
_NON_STRICT_KEYWORDS = {
    *_CONDITION_KEYWORDS,
    *_CONDITION_MAPPING_KEYWORDS,
    *("allOf", "oneOf", "patternProperties", "prefixItems", "dependentRequired"),
    *("uniqueItems", "minProperties", "maxProperties"),
}
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_SHORTHAND_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\s": r" \t\r\n"}
_PATTERN_TOKEN = re.compile(r"\[(?:\\.|[^\]\\])*\]|\\.|\(\?[^:]|.", re.DOTALL)


def _transform_schema(
    schema: Any,
    transform_subschema: Callable[[Json], Json],
    skip_composed_values: bool = False,
    include_conditions: bool = False,
) -> Any:
    """Return a copy of `schema` with `transform_subschema` applied to every subschema, bottom-up.

    With `skip_composed_values`, subschemas marked as `OwnWords` are left unchanged. The
    subschemas of keywords such as `not` and `if` are visited only with `include_conditions`.
    """
    if not isinstance(schema, dict) or (
        skip_composed_values and schema.get(COMPOSED_VALUE_KEYWORD)
    ):
        return schema

    def transform_child(child: Any) -> Any:
        return _transform_schema(
            child, transform_subschema, skip_composed_values, include_conditions
        )

    keywords = _SUBSCHEMA_KEYWORDS + (_CONDITION_KEYWORDS if include_conditions else ())
    mapping_keywords = _SUBSCHEMA_MAPPING_KEYWORDS + (
        _CONDITION_MAPPING_KEYWORDS if include_conditions else ()
    )
    schema_copy = dict(schema)
    for key, value in schema.items():
        if key in _SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
            schema_copy[key] = list(map(transform_child, value))
        elif key in mapping_keywords and isinstance(value, dict):
            schema_copy[key] = {name: transform_child(child) for name, child in value.items()}
        elif key in keywords:
            schema_copy[key] = transform_child(value)
    return transform_subschema(schema_copy)


def remove_limits(schema: Any) -> Any:
    """Return `schema` without the keywords through which a mask could distort a value.

    A server does not expose its logits, so such a distortion could not be detected.
    """
    return _transform_schema(schema, _relax_subschema, skip_composed_values=True)


def _relax_subschema(subschema: Json) -> Json:
    relaxed_schema = {key: value for key, value in subschema.items() if key not in _LIMIT_KEYWORDS}
    if "oneOf" in relaxed_schema and "anyOf" not in relaxed_schema:
        relaxed_schema["anyOf"] = relaxed_schema.pop("oneOf")
    if "type" in relaxed_schema and not relaxed_schema.keys() & {"enum", "const"}:
        # The mask for an integer would truncate 3.5 to 3.
        type_names = (
            [relaxed_schema["type"]]
            if isinstance(relaxed_schema["type"], str)
            else relaxed_schema["type"]
        )
        relaxed_types = list(
            dict.fromkeys("number" if name == "integer" else name for name in type_names)
        )
        relaxed_schema["type"] = relaxed_types if len(relaxed_types) > 1 else relaxed_types[0]
    return relaxed_schema


def remove_time_zone_formats(schema: Any) -> Any:
    """Return `schema` without the "date-time" and "time" formats.

    JSON Schema requires a time zone for these formats, but Pydantic's types do not.
    """

    def transform_subschema(subschema: Json) -> Json:
        requires_time_zone = subschema.get("format") in ("date-time", "time")
        return {
            key: value
            for key, value in subschema.items()
            if key != "format" or not requires_time_zone
        }

    return _transform_schema(schema, transform_subschema)


def forbid_additional_properties(schema: Any) -> Any:
    """Return `schema` with undeclared object keys forbidden, as they are by a local mask."""

    def transform_subschema(subschema: Json) -> Json:
        is_standalone = subschema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
        return (
            {"additionalProperties": False} | subschema
            if "properties" in subschema and is_standalone
            else subschema
        )

    has_all_of = '"allOf"' in repr(schema).replace("'", '"')
    return schema if has_all_of else _transform_schema(schema, transform_subschema)


def _list_subschemas(schema: Any) -> list[Json]:
    """Return `schema` and its subschemas, except the boolean ones."""
    subschemas: list[Json] = []

    def collect_subschema(subschema: Json) -> Json:
        subschemas.append(subschema)
        return subschema

    _transform_schema(schema, collect_subschema, include_conditions=True)
    return subschemas


def _get_definitions(schema: Json) -> Json:
    """Return the definitions at the root of `schema`, keyed by the reference to each."""
    return {
        f"#/{keyword}/{name}": definition
        for keyword in _DEFINITION_KEYWORDS
        for name, definition in schema.get(keyword, {}).items()
    }


def _is_strict_subschema(subschema: Json, definitions: Json) -> bool:
    properties = subschema.get("properties", {})
    types = subschema.get("type", ())
    is_closed = subschema.get("additionalProperties") is False and properties.keys() <= set(
        subschema.get("required", ())
    )
    children = [*properties.values(), *subschema.get("anyOf", ())]
    children += _get_definitions(subschema).values()
    if "array" in types:
        children.append(subschema.get("items"))
    return (
        not subschema.keys().isdisjoint(("type", "anyOf", "$ref"))
        and subschema.keys().isdisjoint(_NON_STRICT_KEYWORDS)
        and (is_closed or not ("object" in types or properties))
        and all(isinstance(child, dict) for child in children)
        and subschema.get("$ref", "#") in ("#", *definitions)
    )


def to_strict_schema(schema: Json) -> Json | None:
    """Return an equivalent of `schema` that OpenAI's strict mode accepts, or None.

    The SDK's conversion would require every optional key, so such a schema has no equivalent.
    """
    definitions = _get_definitions(schema)
    if not all(_is_strict_subschema(child, definitions) for child in _list_subschemas(schema)):
        return None

    def isolate_recursive_reference(subschema: Json) -> Json:
        # The SDK inlines a reference that has sibling keywords, which never ends for a cycle.
        reference = subschema.get("$ref")
        is_root = not subschema.keys().isdisjoint(_DEFINITION_KEYWORDS)
        if not reference or len(subschema) == 1 or is_root:
            return subschema
        if not _is_recursive(reference, definitions):
            return subschema
        siblings = {key: value for key, value in subschema.items() if key != "$ref"}
        return siblings | {"anyOf": [{"$ref": reference}]}

    schema = _transform_schema(schema, isolate_recursive_reference)
    return internals.convert_to_strict_schema(json.loads(json.dumps(schema)))


def _is_recursive(reference: str, definitions: Json) -> bool:
    """Return True if `reference` is the root, or its definition leads back to it."""
    visited_references = set[str]()
    pending_references = [reference]
    while pending_references:
        subschemas = _list_subschemas(definitions.get(pending_references.pop()))
        references = {subschema["$ref"] for subschema in subschemas if "$ref" in subschema}
        pending_references += references - visited_references
        visited_references |= references
    return reference == "#" or reference in visited_references


def inline_references(schema: Json) -> Json:
    """Return `schema` with each reference to a non-recursive definition replaced by it."""
    definitions = _get_definitions(schema)

    def inline_reference(subschema: Json) -> Json:
        reference = subschema.get("$ref", "")
        if not isinstance(definitions.get(reference), dict) or _is_recursive(
            reference, definitions
        ):
            return subschema
        definition: Json = _transform_schema(definitions[reference], inline_reference)
        return definition | {key: value for key, value in subschema.items() if key != "$ref"}

    return dict(_transform_schema(schema, inline_reference))


def simplify_patterns(schema: Any) -> Any:
    """Return `schema` with its patterns converted to the syntax that llama.cpp supports.

    A pattern that cannot be converted is removed, and is only validated locally.
    """

    def transform_subschema(subschema: Json) -> Json:
        other_keywords = {key: value for key, value in subschema.items() if key != "pattern"}
        simplified_pattern = (
            _simplify_pattern(subschema["pattern"]) if "pattern" in subschema else None
        )
        return (
            other_keywords
            if simplified_pattern is None
            else other_keywords | {"pattern": simplified_pattern}
        )

    return _transform_schema(schema, transform_subschema)


def _simplify_pattern(pattern: str) -> str | None:
    """Return `pattern` with its shorthand classes expanded, or None if it is unsupported."""
    tokens = _PATTERN_TOKEN.findall(pattern)
    if tokens[:1] != ["^"] or tokens[-1:] != ["$"]:
        return None
    simplified_pattern = ""
    for token in tokens[1:-1]:
        if token in ("^", "$") or token.startswith("(?"):
            return None
        expanded_token = re.sub(
            r"\\.", lambda escape: _SHORTHAND_CLASSES.get(escape[0], escape[0]), token
        )
        if any(
            re.fullmatch(r"(?![xuUtrn])\w", character)
            for character in re.findall(r"\\(.)", expanded_token)
        ):
            return None
        simplified_pattern += (
            f"[{expanded_token}]" if token in _SHORTHAND_CLASSES else expanded_token
        )
    return f"^{simplified_pattern}$"


def wrap_in_object(schema: Any, key: str) -> Json:
    """Return the schema of an object whose only property, `key`, matches `schema`.

    Definitions stay at the root, so that references to them still resolve. If a reference points
    anywhere else, `schema` becomes a definition too.
    """
    root_name = "root"
    while root_name in schema.get("$defs", {}):
        root_name += "_"
    root_reference = f"#/$defs/{root_name}"

    def rebase_reference(subschema: Json) -> Json:
        if "$ref" not in subschema:
            return subschema
        reference = subschema["$ref"].removeprefix(schema.get("$id", "")) or "#"
        base, *path = reference.split("/", 2)
        if base != "#" or (path and path[0] in _DEFINITION_KEYWORDS):
            return subschema
        return subschema | {"$ref": "/".join([root_reference, *path])}

    rebased_schema = _transform_schema(schema, rebase_reference, include_conditions=True)
    root_keywords = {
        name: rebased_schema[name]
        for name in (*_DEFINITION_KEYWORDS, "$id", "$schema")
        if name in schema
    }
    value_schema = {
        name: value for name, value in rebased_schema.items() if name not in root_keywords
    }
    if rebased_schema != schema:
        root_keywords["$defs"] = root_keywords.get("$defs", {}) | {root_name: value_schema}
        value_schema = {"$ref": root_reference}
    object_keywords = {
        "properties": {key: value_schema},
        "required": [key],
        "additionalProperties": False,
    }
    return {"type": "object", **object_keywords, **root_keywords}
