"""The JSON Schema drafts, their keywords, and the valid values of each keyword."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import jsonschema
from referencing import Specification
from referencing import jsonschema as specifications

VERBATIM_KEYWORD = "x-verbatim"
COMPOSED_VALUE_KEYWORD = "x-own-words"
NUMERIC_STRING_KEYWORD = "x-constrain-number"
PYTHON_VALIDATOR_KEYWORD = "x-constrain-validator"


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    validator_class: Any
    specification: Specification[Any]
    additional_keywords: tuple[str, ...]
    is_ref_exclusive: bool = False

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        common_keywords = ("dependencies", VERBATIM_KEYWORD, NUMERIC_STRING_KEYWORD)
        return frozenset(
            (*self.validator_class.VALIDATORS, *self.additional_keywords, *common_keywords)
        )


_CONDITIONAL_KEYWORDS = ("then", "else")
_DRAFT2019_ADDITIONAL_KEYWORDS = (*_CONDITIONAL_KEYWORDS, "minContains", "maxContains")
DRAFT4 = Dialect(
    "draft-04",
    jsonschema.Draft4Validator,
    specifications.DRAFT4,
    ("exclusiveMinimum", "exclusiveMaximum"),
    is_ref_exclusive=True,
)
DRAFT6 = Dialect("draft-06", jsonschema.Draft6Validator, specifications.DRAFT6, (), True)
DRAFT7 = Dialect(
    "draft-07", jsonschema.Draft7Validator, specifications.DRAFT7, _CONDITIONAL_KEYWORDS, True
)
DRAFT2019 = Dialect(
    "2019-09",
    jsonschema.Draft201909Validator,
    specifications.DRAFT201909,
    _DRAFT2019_ADDITIONAL_KEYWORDS,
)
DRAFT2020 = Dialect(
    "2020-12",
    jsonschema.Draft202012Validator,
    specifications.DRAFT202012,
    _DRAFT2019_ADDITIONAL_KEYWORDS,
)


def get_declared_dialect(schema: Any) -> Dialect | None:
    """Return the draft that `$schema` names, or None if it is absent or unrecognized."""
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(uri, str) or not re.match(r"(https?://)?(www\.)?json-schema\.org/", uri):
        return None
    if "/meta/" in uri:
        # The URI identifies a single vocabulary, not a draft.
        return None
    drafts = (DRAFT4, DRAFT6, DRAFT7, DRAFT2019, DRAFT2020)
    return next((draft for draft in drafts if f"/{draft.name}/" in uri), None)


def infer_dialect(schema: Any) -> Dialect:
    """Return the newest draft in which the keywords of `schema` are well formed."""
    dialect = DRAFT2020
    worklist = [schema]
    for value in worklist:
        if isinstance(value, list):
            worklist += value
        elif isinstance(value, dict):
            if any(
                isinstance(value.get(f"exclusive{prefix}imum"), bool) for prefix in ("Min", "Max")
            ):
                return DRAFT4
            if isinstance(value.get("items"), list):
                dialect = DRAFT2019
            data_keywords = ("enum", "const", "default", "examples", "example")
            worklist += [item for key, item in value.items() if key not in data_keywords]
    return dialect


JSON_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
SINGLE_SCHEMA_KEYWORDS = (
    *("not", "if", "then", "else", "contains", "propertyNames", "additionalProperties"),
    *("additionalItems", "unevaluatedItems", "unevaluatedProperties"),
)
SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
IN_PLACE_APPLICATORS = frozenset(
    (
        "allOf",
        "anyOf",
        "oneOf",
        "not",
        "if",
        *_CONDITIONAL_KEYWORDS,
        "dependentSchemas",
        "dependencies",
        *REFERENCE_KEYWORDS,
    )
)

_STRING_LIST_SCHEMA = {"type": "array", "items": {"type": "string"}}
_SIZE_KEYWORDS = [
    f"{prefix}{suffix}"
    for prefix in ("min", "max")
    for suffix in ("Length", "Items", "Properties", "Contains")
]
# Each entry has keywords, a description of their valid values, and a schema for those values.
_KEYWORD_REQUIREMENTS: list[tuple[Any, str, dict[str, Any]]] = [
    (
        ["type"],
        f"one of {', '.join(JSON_TYPES)}, or a list of them",
        {
            "anyOf": [
                {"enum": list(JSON_TYPES)},
                {"type": "array", "items": {"enum": list(JSON_TYPES)}},
            ]
        },
    ),
    (["enum"], "a list", {"type": "array"}),
    (_SIZE_KEYWORDS, "a non-negative integer", {"type": "integer", "minimum": 0}),
    (
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
        "a number",
        {"type": "number"},
    ),
    (["multipleOf"], "a positive number", {"type": "number", "exclusiveMinimum": 0}),
    (["pattern", "format", *REFERENCE_KEYWORDS], "a string", {"type": "string"}),
    (
        ["uniqueItems", VERBATIM_KEYWORD, COMPOSED_VALUE_KEYWORD],
        "true or false",
        {"type": "boolean"},
    ),
    (["required"], "a list of property names", _STRING_LIST_SCHEMA),
    (SCHEMA_LIST_KEYWORDS, "a list of schemas", {"type": "array", "minItems": 1}),
    ([*SCHEMA_MAP_KEYWORDS, NUMERIC_STRING_KEYWORD], "an object of schemas", {"type": "object"}),
    (
        ["dependentRequired"],
        "an object of lists of names",
        {"type": "object", "additionalProperties": _STRING_LIST_SCHEMA},
    ),
    (
        ["dependencies"],
        "an object of schemas or lists of names",
        {"type": "object", "additionalProperties": {"items": {"type": "string"}}},
    ),
]
_REQUIREMENT_BY_KEYWORD = {
    keyword: (description, jsonschema.Draft202012Validator(value_schema))
    for keywords, description, value_schema in _KEYWORD_REQUIREMENTS
    for keyword in keywords
}


def find_unmet_requirement(dialect: Dialect, keyword: str, value: Any) -> str | None:
    """Return a description of the valid values of `keyword`, or None if `value` is valid."""
    if dialect is DRAFT4 and keyword.startswith("exclusive"):
        return None if isinstance(value, bool) else "true or false in draft 4"
    if dialect is DRAFT2020 and keyword == "items" and isinstance(value, list):
        return "one schema in draft 2020-12 (use prefixItems for a tuple)"
    if keyword not in _REQUIREMENT_BY_KEYWORD:
        return None
    description, validator = _REQUIREMENT_BY_KEYWORD[keyword]
    return None if validator.is_valid(value) else description
