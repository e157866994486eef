"""Mapping of a JSON Schema to a Spark type, with JSON text as the fallback."""

import datetime
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.sql import types

import constrain
from constrain import SchemaView

_MAX_DEPTH = 20
_KEYWORDS_ALLOWING_EXTRA_KEYS = (
    *("allOf", "anyOf", "oneOf", "if", "$ref", "dependentSchemas", "dependencies"),
    *("dependentRequired", "patternProperties", "unevaluatedProperties", "minProperties"),
)
_NULL_ONLY_TYPES: set[str] = set()

type _AncestorSchemas = tuple[SchemaView, ...]


class SparkColumnType(NamedTuple):
    """A Spark data type, and the function that converts a JSON value to it."""

    data_type: types.DataType
    from_json: Callable[[Any], Any]

    def convert_value(self, value: Any) -> Any:
        return None if value is None else self.from_json(value)


def _convert_to_long(value: float) -> int:
    if not -(2**63) <= value < 2**63:
        raise ValueError(
            f"{value} is out of range for Spark's LongType; set the field's minimum and maximum"
        )
    return int(value)


TEXT_COLUMN_TYPE = SparkColumnType(types.StringType(), str)
_JSON_TEXT_COLUMN_TYPE = SparkColumnType(
    types.StringType(), lambda value: json.dumps(value, ensure_ascii=False)
)
_SCALAR_COLUMN_TYPES = {
    "string": TEXT_COLUMN_TYPE,
    "boolean": SparkColumnType(types.BooleanType(), bool),
    "integer": SparkColumnType(types.LongType(), _convert_to_long),
    "number": SparkColumnType(types.DoubleType(), float),
}


def infer_column_type(schema: Any, extra_keys: bool) -> SparkColumnType:
    """Return the column type for `schema`. `extra_keys` is as in `constrain.json_schema`."""
    view = constrain.json_schema(schema, extra_keys=extra_keys).view
    assert view is not None
    return _ColumnTypeResolver(extra_keys).resolve_column_type(view, ())


class _ColumnTypeResolver:
    def __init__(self, extra_keys: bool) -> None:
        self._extra_keys = extra_keys

    def resolve_column_type(
        self, schema: SchemaView | None, ancestors: _AncestorSchemas
    ) -> SparkColumnType:
        """Return the column type for `schema`, or JSON text if it recurs in `ancestors`."""
        if schema is None or schema in ancestors or len(ancestors) > _MAX_DEPTH:
            return _JSON_TEXT_COLUMN_TYPE
        keywords = schema.keywords
        ancestors = (*ancestors, schema)
        json_types = _get_non_null_types(schema)
        if json_types is None and "properties" not in keywords:
            return self._resolve_union_type(schema, ancestors)
        json_type = "number" if json_types == {"integer", "number"} else "".join(json_types or ())
        if json_type == "string" and keywords.get("format") == "date":
            return SparkColumnType(types.DateType(), datetime.date.fromisoformat)
        if json_type == "array" and "prefixItems" not in keywords:
            item_type = self.resolve_column_type(schema.items, ancestors)
            return SparkColumnType(
                types.ArrayType(item_type.data_type),
                lambda items: list(map(item_type.convert_value, items)),
            )
        if json_type == "object" and not keywords.keys() & _KEYWORDS_ALLOWING_EXTRA_KEYS:
            return self._resolve_object_type(schema, ancestors)
        return _SCALAR_COLUMN_TYPES.get(json_type, _JSON_TEXT_COLUMN_TYPE)

    def _resolve_union_type(
        self, schema: SchemaView, ancestors: _AncestorSchemas
    ) -> SparkColumnType:
        """Return the column type that all non-null alternatives of `schema` share, or JSON text."""
        alternatives = [
            alternative
            for alternative in schema.ways[1:]
            if _get_non_null_types(alternative)
            or alternative.properties
            or not alternative.ways[1:]
        ]
        column_types = [
            self.resolve_column_type(alternative, ancestors)
            for alternative in alternatives
            if _get_non_null_types(alternative) != _NULL_ONLY_TYPES
        ]
        if column_types and all(column_type == column_types[0] for column_type in column_types):
            return column_types[0]
        return _JSON_TEXT_COLUMN_TYPE

    def _resolve_object_type(
        self, schema: SchemaView, ancestors: _AncestorSchemas
    ) -> SparkColumnType:
        """Return a map or struct type for the object `schema`, or JSON text if neither applies."""
        properties = schema.properties
        additional_schema = schema.additional_properties
        if not properties and additional_schema is not None and not additional_schema.is_boolean:
            value_type = self.resolve_column_type(additional_schema, ancestors)
            return SparkColumnType(
                types.MapType(types.StringType(), value_type.data_type),
                lambda mapping: [
                    (key, value_type.convert_value(value)) for key, value in mapping.items()
                ],
            )
        is_closed = schema.keywords.get("additionalProperties", self._extra_keys) is False
        has_all_required_properties = properties.keys() >= set(schema.keywords.get("required", ()))
        # Spark's field names are case-insensitive.
        has_distinct_names = len({name.lower() for name in properties}) == len(properties)
        if not (properties and is_closed and has_all_required_properties and has_distinct_names):
            return _JSON_TEXT_COLUMN_TYPE
        field_types = {
            name: self.resolve_column_type(subschema, ancestors)
            for name, subschema in properties.items()
        }
        return SparkColumnType(
            types.StructType(
                [
                    types.StructField(name, field_type.data_type)
                    for name, field_type in field_types.items()
                ]
            ),
            lambda value: {
                name: field_type.convert_value(value.get(name))
                for name, field_type in field_types.items()
            },
        )


def _get_non_null_types(schema: SchemaView) -> set[str] | None:
    """Return the non-null JSON types of `schema`, or None if it declares no types or values."""
    is_untyped = schema.values is None and schema.types is None
    return None if is_untyped else schema.all_types - {"null"}
