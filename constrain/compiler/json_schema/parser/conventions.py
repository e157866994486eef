"""Support for the schema conventions of other APIs: wrapper objects and OpenAPI's `nullable`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from constrain.compiler.json_schema.parser import dialects
from constrain.errors import EmptySchemaWarning

_VALIDATION_KEYWORDS = dialects.DRAFT2020.keywords | dialects.DRAFT2019.keywords
_WRAPPER_TYPES = ("function", "json_schema")
_WRAPPER_KEYS = ("function", "json_schema", "schema", "parameters", "input_schema", "inputSchema")
_ANNOTATION_KEYWORDS = frozenset(
    (
        "title",
        "description",
        "default",
        "examples",
        "definitions",
        "deprecated",
        "id",
        "nullable",
        "readOnly",
        "writeOnly",
        "contentEncoding",
        "contentMediaType",
        "contentSchema",
    )
)
_DATA_KEYWORDS = ("enum", "const", "default", "examples", "example")
_SCHEMA_MAP_KEYWORDS = (*dialects.SCHEMA_MAP_KEYWORDS, "dependencies", "$defs", "definitions")
_NULL_REJECTING_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "const", "$ref")


def unwrap_schema(schema: Any) -> Any:
    """Return the schema inside an OpenAI response format, or an OpenAI, Anthropic or MCP tool.

    If `schema` is not such a wrapper, return it unchanged.
    """
    for _ in _WRAPPER_TYPES:
        if not isinstance(schema, Mapping):
            break
        validation_keywords = set(schema) & _VALIDATION_KEYWORDS
        if schema.get("type") in _WRAPPER_TYPES:
            validation_keywords.remove("type")
        wrapped_schemas = [
            schema[key] for key in _WRAPPER_KEYS if isinstance(schema.get(key), Mapping)
        ]
        if validation_keywords or not wrapped_schemas:
            break
        schema = wrapped_schemas[0]
    return schema


def warn_on_missing_assertions(schema: Any) -> None:
    """Warn if `schema` has unknown keys and no validation keyword, as an example record does."""
    if not isinstance(schema, dict) or schema.keys() & _VALIDATION_KEYWORDS:
        return
    unknown_keys = [
        key for key in schema if key not in _ANNOTATION_KEYWORDS and not key.startswith("$")
    ]
    if unknown_keys:
        warnings.warn(
            "the schema asserts nothing, so it accepts any JSON: "
            f"{', '.join(map(repr, unknown_keys[:5]))} are not JSON Schema keywords. "
            "If it is an example record, replace it with a schema such as "
            '{"type": "object", "properties": {...}}',
            EmptySchemaWarning,
            stacklevel=3,
        )


def transform_subschemas(schema: Any, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a copy of `schema` with `transform` applied to each subschema in post-order."""
    if isinstance(schema, list):
        return [transform_subschemas(subschema, transform) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    schema_copy = {}
    for key, value in schema.items():
        if key in _DATA_KEYWORDS:
            schema_copy[key] = value
        elif key in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            schema_copy[key] = {
                name: transform_subschemas(subschema, transform)
                for name, subschema in value.items()
            }
        else:
            schema_copy[key] = transform_subschemas(value, transform)
    return transform(schema_copy)


def expand_nullable(schema: Any) -> Any:
    """Return a copy of `schema` with OpenAPI's `nullable` replaced by standard keywords."""
    return transform_subschemas(schema, _expand_nullable_keyword)


def _expand_nullable_keyword(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("nullable") is not True:
        return schema
    del schema["nullable"]
    type_names = schema.get("type", "null")
    type_names = [type_names] if isinstance(type_names, str) else type_names
    if isinstance(type_names, list) and "null" not in type_names:
        schema["type"] = [*type_names, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    null_rejecting_schema = {
        key: schema.pop(key) for key in _NULL_REJECTING_KEYWORDS if key in schema
    }
    if null_rejecting_schema:
        schema["anyOf"] = [null_rejecting_schema, {"type": "null"}]
    return schema
