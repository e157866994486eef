"""Negates the keywords that constrain a value directly, for `not`, `oneOf` and `if`.

Each `negate` function yields one normalized schema per possible violation.
"""

from collections.abc import Iterator

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.json_schema.normalize import keywords
from constrain.compiler.json_schema.normalize.ir import (
    CONTAINER_KINDS,
    FALSE_TERM,
    INFINITY,
    ContainsConstraint,
    MemberSchemas,
    NormalizedSchema,
    ResidualCheck,
    Term,
    simplify_terms,
)
from constrain.compiler.json_schema.parser.document import Subschema

_UNNAMED_KEY_KEYWORDS = (
    "patternProperties",
    "additionalProperties",
    "propertyNames",
    "unevaluatedProperties",
)


def forbid_key(key: str) -> NormalizedSchema:
    """Return the schema of the objects that do not contain `key`."""
    return NormalizedSchema("object", members=(MemberSchemas({key: FALSE_TERM}),))


def negate_keywords(
    subschema: Subschema, kind: str, source: str | None
) -> Iterator[NormalizedSchema]:
    """Yield the schemas of the values of `kind` that violate a direct keyword of `subschema`."""
    yield from _negate_enum(subschema, kind)
    yield from _negate_bounds(subschema, kind)
    if kind == "number":
        yield from _negate_number_keywords(subschema)
    elif kind == "string":
        yield from _negate_string_keywords(subschema, source)
    elif kind == "object":
        yield from _negate_object_keywords(subschema)
    elif kind == "array":
        yield from _negate_array_keywords(subschema)


def _create_residual_schema(subschema: Subschema, kind: str, keyword: str) -> NormalizedSchema:
    return NormalizedSchema(kind, residual_checks=(ResidualCheck(subschema, keyword),))


def _negate_enum(subschema: Subschema, kind: str) -> Iterator[NormalizedSchema]:
    values = keywords.get_enum_values(subschema, kind)
    if values is None:
        return
    if kind in CONTAINER_KINDS:
        yield _create_residual_schema(
            subschema, kind, "enum" if "enum" in subschema.keywords else "const"
        )
    else:
        yield NormalizedSchema(kind, excluded_values=values)


def _negate_bounds(subschema: Subschema, kind: str) -> Iterator[NormalizedSchema]:
    bounds = keywords.normalize_bounds(subschema.keywords, kind)
    minimum, _ = bounds.lower_bound
    maximum, _ = bounds.upper_bound
    if minimum != -INFINITY:
        # An exclusive lower bound is an inclusive upper bound, and both have the same encoding.
        upper_bound = bounds.lower_bound if kind == "number" else (minimum - 1, True)
        candidate_checks = (ResidualCheck(subschema, "minProperties"),) if kind == "object" else ()
        yield NormalizedSchema(kind, upper_bound=upper_bound, candidate_checks=candidate_checks)
    if maximum != INFINITY:
        lower_bound = bounds.upper_bound if kind == "number" else (maximum + 1, False)
        candidate_checks = (ResidualCheck(subschema, "maxProperties"),) if kind == "object" else ()
        yield NormalizedSchema(kind, lower_bound=lower_bound, candidate_checks=candidate_checks)


def _negate_number_keywords(subschema: Subschema) -> Iterator[NormalizedSchema]:
    if keywords.is_integer_only(subschema, "number"):
        yield NormalizedSchema(
            "number", is_integer=False, residual_checks=(ResidualCheck(subschema, "type"),)
        )
    if "multipleOf" in subschema.keywords:
        yield _create_residual_schema(subschema, "number", "multipleOf")


def _negate_string_keywords(subschema: Subschema, source: str | None) -> Iterator[NormalizedSchema]:
    for keyword, language in keywords.iterate_string_languages(
        subschema, source, is_conservative=False
    ):
        if language is None:
            yield _create_residual_schema(subschema, "string", keyword)
        else:
            yield NormalizedSchema("string", languages=(ex.create_complement(language),))


def _negate_object_keywords(subschema: Subschema) -> Iterator[NormalizedSchema]:
    for key in subschema.keywords.get("required", ()):
        yield forbid_key(key)
    for key, child in subschema.keywords.get("properties", {}).items():
        violating_property = MemberSchemas({key: Term(child, is_positive=False)})
        yield NormalizedSchema("object", members=(violating_property,), required_keys=(key,))
    for keyword in _UNNAMED_KEY_KEYWORDS:
        if keyword in subschema.keywords and simplify_terms(
            map(Term, subschema.get_children(keyword))
        ):
            yield _create_residual_schema(subschema, "object", keyword)


def _negate_array_keywords(subschema: Subschema) -> Iterator[NormalizedSchema]:
    members = keywords.get_member_schemas(subschema, "array")
    for index, term in members.term_by_key.items():
        violating_item = MemberSchemas({index: term.negate()})
        yield NormalizedSchema("array", lower_bound=(index + 1, False), members=(violating_item,))

    if members.additional_term and simplify_terms([members.additional_term]):
        if members.term_by_key:
            yield _create_residual_schema(subschema, "array", "items")
        else:
            contains_violation = ContainsConstraint(
                members.additional_term.negate(), 1, INFINITY, ResidualCheck(subschema, "items")
            )
            yield NormalizedSchema("array", contains=(contains_violation,))

    for keyword in ("uniqueItems", "unevaluatedItems"):
        if subschema.keywords.get(keyword):
            yield _create_residual_schema(subschema, "array", keyword)

    if "contains" in subschema.keywords:
        contains = keywords.get_contains_constraint(subschema)
        if contains.min_count:
            too_few_matches = contains._replace(min_count=0, max_count=contains.min_count - 1)
            yield NormalizedSchema("array", contains=(too_few_matches,))
        if contains.max_count != INFINITY:
            too_many_matches = contains._replace(
                min_count=int(contains.max_count) + 1, max_count=INFINITY
            )
            yield NormalizedSchema("array", contains=(too_many_matches,))
