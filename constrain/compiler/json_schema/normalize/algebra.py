"""Expands applicators such as `allOf`, `oneOf`, `not` and `if` to a union of normalized schemas.

If an expansion would be inexact or too large, the union overapproximates the schema and records
the keyword as a residual check. It never underapproximates.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.json_schema.normalize import keywords, negation
from constrain.compiler.json_schema.normalize.ir import (
    CONTAINER_KINDS,
    FALSE_TERM,
    JSON_KINDS,
    TRUE_TERM,
    MemberSchemas,
    NormalizedSchema,
    ResidualCheck,
    Term,
    Terms,
)
from constrain.compiler.json_schema.parser import dialects
from constrain.compiler.json_schema.parser.document import Subschema

type SchemaUnion = list[NormalizedSchema]

_MAX_UNION_SIZE = 32
_MAX_PAIRS_PER_PRODUCT = 1024
_MAX_TOTAL_INTERSECTIONS = 40_000


def _add_residual_check(schemas: SchemaUnion, check: ResidualCheck) -> SchemaUnion:
    """Return copies of `schemas` that require `check`, and whose evaluated members are unknown."""
    return [
        replace(schema, residual_checks=(*schema.residual_checks, check), evaluated_members=None)
        for schema in schemas
    ]


class SchemaNormalizer:
    """Converts terms to disjunctive normal form, separately for each JSON kind."""

    def __init__(self, source: str | None, enable_evaluation_tracking: bool) -> None:
        self._source = source
        self._enable_evaluation_tracking = enable_evaluation_tracking
        self._union_cache: dict[tuple[Term, str], SchemaUnion] = {}
        self._kind_cache: dict[tuple[Subschema, str], bool] = {}
        self._unsatisfiability_cache: dict[Terms, bool] = {}
        self._derivatives = DerivativeCache()
        self._intersection_count = 0

    def normalize_conjunction(self, terms: Terms, kind: str) -> SchemaUnion:
        """Return the union that describes the values of `kind` that satisfy all `terms`."""
        schemas = [NormalizedSchema(kind)]
        for term in terms:
            schemas = schemas and self._intersect_unions(
                schemas, self.normalize_term(term, kind), ResidualCheck(term.subschema, "")
            )
        return schemas

    def normalize_term(self, term: Term, kind: str) -> SchemaUnion:
        """Return the union that describes the values of `kind` that satisfy `term`."""
        if (term, kind) not in self._union_cache:
            if not keywords.has_type(term.subschema, kind):
                schemas = [] if term.is_positive else [NormalizedSchema(kind)]
            elif term.is_positive:
                schemas = self._normalize_subschema(term.subschema, kind)
            else:
                schemas = self._simplify_union(self._negate_subschema(term.subschema, kind), kind)
            self._union_cache[term, kind] = schemas
        return self._union_cache[term, kind]

    def _normalize_subschema(self, subschema: Subschema, kind: str) -> SchemaUnion:
        base_schema = NormalizedSchema(kind).intersect_with(
            keywords.normalize_keywords(subschema, kind, self._source)
        )
        schemas = [base_schema] if base_schema and not self._is_unsatisfiable(base_schema) else []
        # Properties are ordered by the position of `properties` relative to allOf and $ref.
        keyword_order = list(subschema.keywords)
        properties_index = (
            keyword_order.index("properties") if "properties" in keyword_order else -1
        )
        for keyword in (
            keyword_order[:properties_index][::-1] + keyword_order[properties_index + 1 :]
            if properties_index >= 0
            else keyword_order
        ):
            if keyword in dialects.IN_PLACE_APPLICATORS or keyword == "dependentRequired":
                is_prepended = keyword_order.index(keyword) < properties_index and keyword in (
                    "allOf",
                    *dialects.REFERENCE_KEYWORDS,
                )
                conjuncts = list(self._iterate_conjuncts(subschema, keyword, kind, schemas))
                for conjunct in conjuncts[::-1] if is_prepended else conjuncts:
                    schemas = self._intersect_unions(
                        schemas, conjunct, ResidualCheck(subschema, keyword), is_prepended
                    )
        keyword = {"object": "unevaluatedProperties", "array": "unevaluatedItems"}.get(kind, "")
        if keyword in subschema.keywords:
            return [_apply_unevaluated_keyword(schema, subschema, keyword) for schema in schemas]
        return schemas

    def _iterate_conjuncts(
        self, subschema: Subschema, keyword: str, kind: str, partial_union: SchemaUnion
    ) -> Iterator[SchemaUnion]:
        """Yield the unions that a value must all match to satisfy `keyword` of `subschema`."""
        check = ResidualCheck(subschema, keyword)
        value = subschema.keywords[keyword]
        if keyword == "allOf" or keyword in dialects.REFERENCE_KEYWORDS:
            for child in subschema.get_children(keyword):
                yield self.normalize_term(Term(child), kind)
        elif keyword == "anyOf":
            yield self._normalize_any_of(
                [self.normalize_term(Term(child), kind) for child in value], kind, check
            )
        elif keyword == "oneOf":
            yield self._normalize_one_of(value, kind, partial_union, check)
        elif keyword == "not":
            yield [
                replace(schema, evaluated_members=())
                for schema in self._normalize_with_check(Term(value, False), kind, check)
            ]
        elif keyword == "if":
            yield self._simplify_union(
                self._normalize_conditional(subschema, kind, is_positive=True), kind
            )
        elif keyword.startswith("dependen") and kind == "object":
            for key, dependency in value.items():
                yield [
                    negation.forbid_key(key),
                    *self._normalize_dependency(key, dependency, check, is_positive=True),
                ]

    def _normalize_with_check(self, term: Term, kind: str, check: ResidualCheck) -> SchemaUnion:
        """Normalize `term`, and add `check` to each alternative that has a residual check."""
        schemas = self.normalize_term(term, kind)
        return [
            _add_residual_check([schema], check)[0] if schema.residual_checks else schema
            for schema in schemas
        ]

    def _negate_subschema(self, subschema: Subschema, kind: str) -> Iterator[NormalizedSchema]:
        """Yield the alternatives that describe the values of `kind` that violate `subschema`."""
        yield from negation.negate_keywords(subschema, kind, self._source)
        for keyword, value in subschema.keywords.items():
            check = ResidualCheck(subschema, keyword)
            if keyword == "allOf" or keyword in dialects.REFERENCE_KEYWORDS:
                for child in subschema.get_children(keyword):
                    yield from self.normalize_term(Term(child, False), kind)
            elif keyword in ("anyOf", "oneOf"):
                yield from self.normalize_conjunction(
                    tuple(Term(child, False) for child in value), kind
                )
                branches = [
                    self.normalize_term(Term(child), kind) for child in value if keyword == "oneOf"
                ]
                if self._can_branches_overlap(branches, check):
                    yield from _add_residual_check([NormalizedSchema(kind)], check)
            elif keyword == "not":
                yield from self.normalize_term(Term(value), kind)
            elif keyword == "if":
                yield from self._normalize_conditional(subschema, kind, is_positive=False)
            elif keyword.startswith("dependen") and kind == "object":
                for key, dependency in value.items():
                    yield from self._normalize_dependency(key, dependency, check, is_positive=False)

    def _normalize_conditional(
        self, subschema: Subschema, kind: str, is_positive: bool
    ) -> Iterator[NormalizedSchema]:
        """Yield the alternatives of `if`/`then`/`else`, or of its negation unless `is_positive`."""
        check = ResidualCheck(subschema, "if")
        condition = Term(subschema.keywords["if"])
        for keyword, guard in (("then", condition), ("else", condition.negate())):
            guard_schemas = [
                _clear_declarations(schema, guard.is_positive)
                for schema in self._normalize_with_check(guard, kind, check)
            ]
            consequent = Term(subschema.keywords.get(keyword, TRUE_TERM.subschema), is_positive)
            yield from self._intersect_unions(
                guard_schemas, self.normalize_term(consequent, kind), check
            )

    def _normalize_dependency(
        self, key: str, dependency: list[str] | Subschema, check: ResidualCheck, is_positive: bool
    ) -> SchemaUnion:
        """Return the objects with `key` for which `dependency` evaluates to `is_positive`."""
        if isinstance(dependency, Subschema):
            schemas = self.normalize_term(Term(dependency, is_positive), "object")
        elif is_positive:
            schemas = [NormalizedSchema("object", required_keys=tuple(dependency))]
        else:
            schemas = list(map(negation.forbid_key, dependency))
        return self._intersect_unions(
            [NormalizedSchema("object", required_keys=(key,))], schemas, check
        )

    def _normalize_any_of(
        self, branches: list[SchemaUnion], kind: str, check: ResidualCheck
    ) -> SchemaUnion:
        schemas = self._simplify_union((schema for branch in branches for schema in branch), kind)
        if (
            self._enable_evaluation_tracking
            and kind in CONTAINER_KINDS
            and self._can_branches_overlap(branches, check)
        ):
            return [replace(schema, evaluated_members=None) for schema in schemas]
        return schemas

    def _can_branches_overlap(self, branches: list[SchemaUnion], check: ResidualCheck) -> bool:
        pairs = combinations(filter(None, branches), 2)
        return any(
            self._is_over_budget or self._intersect_unions(left, right, check)
            for left, right in pairs
        )

    @property
    def _is_over_budget(self) -> bool:
        return self._intersection_count > _MAX_TOTAL_INTERSECTIONS

    def _normalize_one_of(
        self, children: list[Subschema], kind: str, partial_union: SchemaUnion, check: ResidualCheck
    ) -> SchemaUnion:
        """Subtract the overlapping branches from each branch, or add `check` if that fails."""
        branches = {child: self.normalize_term(Term(child), kind) for child in children}
        if len(partial_union) == 1:
            # The enclosing constraints, such as a required tag, can make branches disjoint.
            enclosing_union = [
                replace(partial_union[0], members=(), evaluated_members=(), residual_checks=())
            ]
            branches = {
                child: self._intersect_unions(enclosing_union, branch, check)
                for child, branch in branches.items()
            }
        branches = {child: branch for child, branch in branches.items() if branch}
        schemas: SchemaUnion = []
        for child, branch in branches.items():
            exclusive_branch = branch
            for other_child, other_branch in branches.items():
                if other_child is child or not (
                    self._is_over_budget
                    or self._intersect_unions(exclusive_branch, other_branch, check)
                ):
                    continue
                if not self._is_over_budget:
                    complement = [
                        _clear_declarations(schema, False)
                        for schema in self.normalize_term(Term(other_child, False), kind)
                    ]
                    exclusive_branch = self._intersect_unions(exclusive_branch, complement, check)
                is_too_large = len(exclusive_branch) > max(
                    len(branch), _MAX_UNION_SIZE // len(branches)
                )
                if (
                    self._is_over_budget
                    or is_too_large
                    or any(check in schema.residual_checks for schema in exclusive_branch)
                ):
                    exclusive_branch = [
                        replace(schema, residual_checks=(*schema.residual_checks, check))
                        for schema in branch
                    ]
                    break
            schemas += exclusive_branch
        return self._simplify_union(schemas, kind)

    def _simplify_union(self, schemas: Iterable[NormalizedSchema], kind: str) -> SchemaUnion:
        """Remove `schemas` that are duplicate, unsatisfiable or covered by an empty schema."""
        distinct_schemas = [
            schema for schema in dict.fromkeys(schemas) if not self._is_unsatisfiable(schema)
        ]
        if self._enable_evaluation_tracking:
            return distinct_schemas
        unconstrained_schema = NormalizedSchema(kind)
        return (
            [unconstrained_schema]
            if unconstrained_schema in distinct_schemas and kind != "object"
            else distinct_schemas
        )

    def _intersect_unions(
        self,
        left: SchemaUnion,
        right: SchemaUnion,
        check: ResidualCheck,
        is_right_first: bool = False,
    ) -> SchemaUnion:
        """Return the pairwise intersections, or `left` with `check` if there are too many.

        With `is_right_first`, the properties of `right` precede those of `left`.
        """
        is_cross_product = len(left) > 1 and len(right) > 1
        if is_cross_product and (
            self._is_over_budget or len(left) * len(right) > _MAX_PAIRS_PER_PRODUCT
        ):
            return _add_residual_check(left, check)
        self._intersection_count += len(left) * len(right)
        intersections = (
            right_schema.intersect_with(left_schema)
            if is_right_first
            else left_schema.intersect_with(right_schema)
            for left_schema in left
            for right_schema in right
        )
        schemas = [
            schema
            for schema in dict.fromkeys(intersections)
            if schema and not self._is_unsatisfiable(schema)
        ]
        if len(schemas) > max(_MAX_UNION_SIZE, len(left), len(right)):
            return _add_residual_check(left, check)
        return schemas

    def _is_unsatisfiable(self, schema: NormalizedSchema) -> bool:
        """Return True only if no value matches `schema`. Only direct members are inspected."""
        if schema.kind == "object":
            return any(
                self._is_conjunction_unsatisfiable(schema.get_member_terms(key))
                for key in schema.required_keys
            )
        if schema.kind == "array":
            return schema.min_size > 0 and self._is_conjunction_unsatisfiable(
                schema.get_member_terms(0)
            )
        if schema.kind in ("boolean", "null"):
            return len(schema.excluded_values) == (2 if schema.kind == "boolean" else 1)
        language = ex.create_intersection(*schema.languages)
        if schema.values and schema.languages:
            return not any(
                self._derivatives.is_match(language, value.data) for value in schema.values
            )
        return len(schema.languages) > 1 and self._derivatives.find_shortest_match(language) is None

    def _is_conjunction_unsatisfiable(self, terms: Terms) -> bool:
        if len(terms) < 2:
            return terms == (FALSE_TERM,)
        if terms not in self._unsatisfiability_cache:
            self._unsatisfiability_cache[terms] = not any(
                all(
                    self._can_have_kind(subschema, kind)
                    for subschema, is_positive in terms
                    if is_positive
                )
                if kind in CONTAINER_KINDS
                else self.normalize_conjunction(terms, kind)
                for kind in JSON_KINDS
            )
        return self._unsatisfiability_cache[terms]

    def _can_have_kind(self, subschema: Subschema, kind: str) -> bool:
        if (subschema, kind) not in self._kind_cache:
            is_possible = keywords.has_type(subschema, kind)
            for keyword in subschema.keywords.keys() & {
                "allOf",
                "anyOf",
                "oneOf",
                *dialects.REFERENCE_KEYWORDS,
            }:
                child_results = [
                    self._can_have_kind(child, kind) for child in subschema.get_children(keyword)
                ]
                is_possible &= all(child_results) if keyword == "allOf" else any(child_results)
            self._kind_cache[subschema, kind] = is_possible
        return self._kind_cache[subschema, kind]


def _clear_declarations(schema: NormalizedSchema, keep_evaluated_members: bool) -> NormalizedSchema:
    """Clear `declared_by`, so that a condition's properties neither close nor order an object."""
    member_schemas = tuple(
        replace(members, declared_by=None) if members.declared_by else members
        for members in schema.members
    )
    return replace(
        schema,
        members=member_schemas,
        evaluated_members=schema.evaluated_members if keep_evaluated_members else (),
    )


def _apply_unevaluated_keyword(
    schema: NormalizedSchema, subschema: Subschema, keyword: str
) -> NormalizedSchema:
    """Constrain the unevaluated members of `schema` by the `unevaluated*` `keyword`."""
    all_members = (MemberSchemas(additional_term=TRUE_TERM),)
    if schema.evaluated_members is None:
        residual_checks = (*schema.residual_checks, ResidualCheck(subschema, keyword))
        return replace(schema, residual_checks=residual_checks, evaluated_members=all_members)
    if any(members.additional_term for members in schema.evaluated_members):
        return schema
    unevaluated_members = MemberSchemas(
        {key: TRUE_TERM for members in schema.evaluated_members for key in members.term_by_key},
        {
            pattern: TRUE_TERM
            for members in schema.evaluated_members
            for pattern in members.term_by_pattern
        },
        Term(subschema.keywords[keyword]),
        subschema,
    )
    return replace(
        schema, members=(*schema.members, unevaluated_members), evaluated_members=all_members
    )
