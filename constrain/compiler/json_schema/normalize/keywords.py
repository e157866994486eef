"""Normalizes the keywords that constrain a value directly, not through `allOf` or `$ref`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.json_schema import verbatim
from constrain.compiler.json_schema.normalize.ir import (
    CONTAINER_KINDS,
    INFINITY,
    ContainsConstraint,
    MemberSchemas,
    NormalizedSchema,
    ResidualCheck,
    Term,
    get_json_kind,
    simplify_terms,
)
from constrain.compiler.json_schema.normalize.numbers import compile_number
from constrain.compiler.json_schema.parser import formats, patterns
from constrain.compiler.json_schema.parser.dialects import NUMERIC_STRING_KEYWORD, VERBATIM_KEYWORD
from constrain.compiler.json_schema.parser.document import Subschema
from constrain.compiler.json_schema.values import HashableJson

SIZE_KEYWORD_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}


def has_type(subschema: Subschema, kind: str) -> bool:
    if subschema.contents is False or get_enum_values(subschema, kind) == ():
        return False
    type_names = _get_type_names(subschema)
    return (
        type_names is None or kind in type_names or (kind == "number" and "integer" in type_names)
    )


def _get_type_names(subschema: Subschema) -> list[str] | None:
    type_names: str | list[str] | None = subschema.keywords.get("type")
    return [type_names] if isinstance(type_names, str) else type_names


def is_integer_only(subschema: Subschema, kind: str) -> bool:
    return kind == "number" and "number" not in (_get_type_names(subschema) or ["number"])


def get_enum_values(subschema: Subschema, kind: str) -> tuple[HashableJson, ...] | None:
    """Return the values of `kind` that `enum` and `const` allow, or None if both are absent."""
    enum = subschema.keywords.get("enum")
    values = (
        None
        if enum is None
        else [HashableJson.from_data(value) for value in enum if get_json_kind(value) == kind]
    )
    if "const" in subschema.keywords:
        const_value = HashableJson.from_data(subschema.keywords["const"])
        values = (
            [const_value]
            if get_json_kind(const_value.data) == kind and (values is None or const_value in values)
            else []
        )
    return None if values is None else tuple(dict.fromkeys(values))


def normalize_bounds(keywords: dict[str, Any], kind: str) -> NormalizedSchema:
    """Return a schema of `kind` with only the numeric or size bounds in `keywords`."""
    if kind != "number":
        suffix = SIZE_KEYWORD_SUFFIXES.get(kind, "")
        minimum = keywords.get(f"min{suffix}") or -INFINITY
        maximum = keywords.get(f"max{suffix}", INFINITY)
        return NormalizedSchema(kind, lower_bound=(minimum, False), upper_bound=(maximum, True))
    exclusive_minimum = keywords.get("exclusiveMinimum")
    exclusive_maximum = keywords.get("exclusiveMaximum")
    lower_bounds = [(keywords.get("minimum", -INFINITY), exclusive_minimum is True)]
    upper_bounds = [(keywords.get("maximum", INFINITY), exclusive_maximum is not True)]
    lower_bounds += (
        []
        if exclusive_minimum is None or isinstance(exclusive_minimum, bool)
        else [(exclusive_minimum, True)]
    )
    upper_bounds += (
        []
        if exclusive_maximum is None or isinstance(exclusive_maximum, bool)
        else [(exclusive_maximum, False)]
    )
    return NormalizedSchema(kind, lower_bound=max(lower_bounds), upper_bound=min(upper_bounds))


def iterate_string_languages(
    subschema: Subschema, source: str | None, is_conservative: bool
) -> Iterator[tuple[str, ex.Expr | None]]:
    """Yield each string keyword with its language, or with None if it requires a residual check."""
    keywords = subschema.keywords
    if "pattern" in keywords:
        yield "pattern", patterns.compile_pattern(keywords["pattern"], is_conservative)
    if "format" in keywords:
        yield "format", formats.compile_format(keywords["format"])
        if keywords["format"] in formats.ADDITIONAL_VALIDATORS:
            yield "format", None
    if keywords.get(VERBATIM_KEYWORD) and source is not None:
        yield VERBATIM_KEYWORD, verbatim.create_verbatim_language(source)
    if NUMERIC_STRING_KEYWORD in keywords:
        number_keywords = keywords[NUMERIC_STRING_KEYWORD]
        divisors = (number_keywords["multipleOf"],) if "multipleOf" in number_keywords else ()
        yield (
            NUMERIC_STRING_KEYWORD,
            compile_number(replace(normalize_bounds(number_keywords, "number"), divisors=divisors))[
                0
            ],
        )


def get_member_schemas(subschema: Subschema, kind: str) -> MemberSchemas:
    keywords = subschema.keywords
    subschema_by_key: dict[Any, Subschema]
    subschema_by_pattern: dict[str, Subschema] = {}
    if kind == "object":
        subschema_by_key = keywords.get("properties", {})
        additional_subschema = keywords.get("additionalProperties")
        subschema_by_pattern = keywords.get("patternProperties", {})
    elif isinstance(keywords.get("items"), list):
        subschema_by_key = dict(enumerate(keywords["items"]))
        additional_subschema = keywords.get("additionalItems")
    else:
        subschema_by_key = dict(enumerate(keywords.get("prefixItems", ())))
        additional_subschema = keywords.get("items")
    return MemberSchemas(
        {key: Term(child) for key, child in subschema_by_key.items()},
        {pattern: Term(child) for pattern, child in subschema_by_pattern.items()},
        additional_subschema and Term(additional_subschema),
        subschema,
    )


def get_contains_constraint(subschema: Subschema) -> ContainsConstraint:
    min_count = subschema.keywords.get("minContains", 1)
    max_count = subschema.keywords.get("maxContains", INFINITY)
    return ContainsConstraint(
        Term(subschema.keywords["contains"]),
        int(min_count),
        max_count,
        ResidualCheck(subschema, "contains"),
    )


_EXPENSIVE_KEYWORDS_BY_KIND = {
    "number": ("multipleOf",),
    "array": ("uniqueItems",),
    "object": ("minProperties", "maxProperties", "patternProperties", "propertyNames"),
}


def normalize_keywords(subschema: Subschema, kind: str, source: str | None) -> NormalizedSchema:
    """Return the schema of the values of `kind` that satisfy the direct keywords of `subschema`."""
    keywords = subschema.keywords
    fields: dict[str, Any] = {"values": get_enum_values(subschema, kind)}
    fields["candidate_checks"] = tuple(
        ResidualCheck(subschema, keyword)
        for keyword in _EXPENSIVE_KEYWORDS_BY_KIND.get(kind, ())
        if keywords.get(keyword)
    )
    if kind == "number":
        fields["is_integer"] = is_integer_only(subschema, kind) or None
        fields["divisors"] = (keywords["multipleOf"],) if "multipleOf" in keywords else ()
    elif kind == "string":
        keyword_languages = list(iterate_string_languages(subschema, source, is_conservative=True))
        fields["languages"] = tuple(
            language for _, language in keyword_languages if language is not None
        )
        fields["residual_checks"] = tuple(
            ResidualCheck(subschema, keyword)
            for keyword, language in keyword_languages
            if language is None
        )
    elif kind in CONTAINER_KINDS:
        members = get_member_schemas(subschema, kind)
        if (
            members.term_by_key
            or members.term_by_pattern
            or members.additional_term
            or "properties" in keywords
        ):
            fields["members"] = fields["evaluated_members"] = (members,)
    if kind == "object":
        fields["required_keys"] = tuple(dict.fromkeys(keywords.get("required", ())))
        fields["property_name_terms"] = simplify_terms(
            map(Term, filter(None, [keywords.get("propertyNames")]))
        )
    elif kind == "array":
        fields["has_unique_items"] = keywords.get("uniqueItems", False)
        if "contains" in keywords:
            fields["contains"] = (get_contains_constraint(subschema),)
            fields["evaluated_members"] = None
    return replace(normalize_bounds(keywords, kind), **fields)
