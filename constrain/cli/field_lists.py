"""Parser that converts a `--fields` list such as "supplier,total:number" to a JSON Schema."""

import re
from collections.abc import Iterator
from typing import Any

from constrain.compiler.json_schema.parser.dialects import COMPOSED_VALUE_KEYWORD, VERBATIM_KEYWORD
from constrain.errors import InvalidConstraint

_SCHEMAS_BY_TYPE: dict[str, dict[str, Any]] = {
    "text": {"type": "string"},
    "verbatim": {"type": "string", VERBATIM_KEYWORD: True},
    "own": {"type": "string", COMPOSED_VALUE_KEYWORD: True},
    "number": {"type": "number"},
    "integer": {"type": "integer"},
    "boolean": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "time": {"type": "string", "format": "time-local"},
    "datetime": {"type": "string", "format": "date-time-local"},
    "duration": {"type": "string", "format": "duration"},
}
_TYPE_ALIASES = {
    "": "text",
    "string": "text",
    "str": "text",
    "list": "text[]",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "date-time": "datetime",
}
_DELIMITER_PATTERN = re.compile(r"""\s+"[^"]*"|\s+'[^']*'|[][,]""")
_DESCRIBED_FIELD_PATTERN = re.compile(r"""(.*?)(?:\s+(?:"([^"]*)"|'([^']*)'))?\s*""", re.DOTALL)


def parse_field_list(field_list: str) -> dict[str, Any]:
    """Return the object schema for `field_list`. Scalars are nullable and lists may be empty.

    Raises `InvalidConstraint` for invalid syntax, an unknown type or a duplicate name.
    """
    properties = {}
    for field in filter(str.strip, _split_fields(field_list)):
        match = _DESCRIBED_FIELD_PATTERN.fullmatch(field)
        assert match is not None
        name, field_schema = _parse_field(match[1].strip())
        if not name or name in properties:
            raise InvalidConstraint(
                f"--fields: {field.strip()!r} requires a unique, non-empty name"
            )
        description = match[2] or match[3]
        properties[name] = (
            field_schema | {"description": description} if description else field_schema
        )
    if not properties:
        raise InvalidConstraint("--fields requires a list such as supplier,date:date,total:number")
    return {"type": "object", "properties": properties, "required": list(properties)}


def _split_fields(field_list: str) -> Iterator[str]:
    """Split `field_list` at the commas that are outside brackets and quoted descriptions."""
    depth = start = 0
    for delimiter in _DELIMITER_PATTERN.finditer(field_list):
        depth += {"[": 1, "]": -1}.get(delimiter[0], 0)
        if delimiter[0] == "," and not depth:
            yield field_list[start : delimiter.start()]
            start = delimiter.end()
    if depth:
        raise InvalidConstraint(f"--fields: the brackets in {field_list!r} are unbalanced")
    yield field_list[start:]


def _parse_field(field: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the schema of `field`, which is NAME, NAME:TYPE or NAME[FIELDS]."""
    if object_list_match := re.fullmatch(r"([^:\[]*)\[(.*\S.*)\]", field, re.DOTALL):
        return object_list_match[1].strip(), {
            "type": "array",
            "items": parse_field_list(object_list_match[2]),
        }
    name, _, type_name = (text.strip() for text in field.partition(":"))
    if name.endswith("[]"):
        name = name.removesuffix("[]")
        type_name += "[]"
    return name, _build_field_schema(name, type_name)


def _build_field_schema(name: str, type_name: str) -> dict[str, Any]:
    type_name = _TYPE_ALIASES.get(type_name.lower(), type_name)
    if list_match := re.fullmatch(r"(.*)\[\]|list\[(.*)\]", type_name):
        return {
            "type": "array",
            "items": _build_scalar_schema(name, list_match[1] or list_match[2] or ""),
        }
    scalar_schema = _build_scalar_schema(name, type_name)
    if "enum" in scalar_schema:
        return {"enum": [*scalar_schema["enum"], None]}
    return scalar_schema | {"type": [scalar_schema["type"], "null"]}


def _build_scalar_schema(name: str, type_name: str) -> dict[str, Any]:
    if "|" in type_name:
        choices = (choice.strip() for choice in type_name.split("|"))
        return {"enum": list(dict.fromkeys(filter(None, choices)))}
    canonical_name = _TYPE_ALIASES.get(type_name.lower(), type_name.lower())
    if canonical_name not in _SCHEMAS_BY_TYPE:
        raise InvalidConstraint(
            f"--fields: {name} has the unknown type {type_name!r}; "
            f"the valid types are {', '.join(_SCHEMAS_BY_TYPE)}, "
            "choices such as paid|due, and lists such as text[]"
        )
    return dict(_SCHEMAS_BY_TYPE[canonical_name])
