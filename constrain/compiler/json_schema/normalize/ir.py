"""The intermediate representation of normalized schemas."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.json_schema.parser import dialects, patterns
from constrain.compiler.json_schema.parser.document import Subschema
from constrain.compiler.json_schema.values import HashableJson

JSON_KINDS = ("object", "array", "string", "number", "boolean", "null")
CONTAINER_KINDS = JSON_KINDS[:2]
INFINITY = float("inf")


class Term(NamedTuple):
    """A subschema that a value must satisfy if `is_positive`, and must violate otherwise."""

    subschema: Subschema
    is_positive: bool = True

    def negate(self) -> Term:
        return Term(self.subschema, not self.is_positive)


TRUE_TERM = Term(Subschema(True, "", dialects.DRAFT2020, None))
FALSE_TERM = TRUE_TERM.negate()
type Terms = tuple[Term, ...]


def simplify_terms(terms: Iterable[Term]) -> Terms:
    """Resolve bare `$ref` schemas in `terms`, and remove duplicate and trivially true terms.

    Return `(FALSE_TERM,)` if a term is trivially false or is the negation of another.
    """
    unique_terms: dict[Term, None] = {}
    for subschema, is_positive in terms:
        while len(subschema.keywords) == 1 and "$ref" in subschema.keywords:
            subschema = subschema.keywords["$ref"]
        is_trivial = not subschema.keywords
        if Term(subschema, not is_positive) in unique_terms or (
            is_trivial and is_positive == (subschema.contents is False)
        ):
            return (FALSE_TERM,)
        if not is_trivial:
            unique_terms[Term(subschema, is_positive)] = None
    return tuple(unique_terms)


def get_json_kind(value: Any) -> str:
    kind_by_type = {
        dict: "object",
        list: "array",
        str: "string",
        bool: "boolean",
        type(None): "null",
    }
    return kind_by_type.get(type(value), "number")


@dataclass(frozen=True, eq=False)
class MemberSchemas:
    """One subschema's constraints on an object's values by key, or an array's items by index."""

    term_by_key: Mapping[Any, Term] = field(default_factory=dict)
    term_by_pattern: Mapping[str, Term] = field(default_factory=dict)
    additional_term: Term | None = None
    declared_by: Subschema | None = None
    """The declaring subschema, or None for a constraint implied by a negation or a dependency."""

    def get_terms(self, key: str | int) -> list[Term]:
        terms = [self.term_by_key[key]] if key in self.term_by_key else []
        terms += [
            term
            for pattern, term in self.term_by_pattern.items()
            if patterns.has_match(pattern, str(key))
        ]
        return terms or ([self.additional_term] if self.additional_term else [])


class ResidualCheck(NamedTuple):
    """A keyword that the grammar does not fully enforce. `keyword=""` is the entire subschema."""

    subschema: Subschema
    keyword: str


class ContainsConstraint(NamedTuple):
    term: Term
    min_count: int
    max_count: float
    origin: ResidualCheck


@dataclass(frozen=True)
class NormalizedSchema:
    """A conjunction of constraints on values of one JSON `kind`, with no alternatives."""

    kind: str
    values: tuple[HashableJson, ...] | None = None
    excluded_values: tuple[HashableJson, ...] = ()
    lower_bound: tuple[float, bool] = (-INFINITY, False)
    """The minimum number, length or count, and a flag that is True if it is exclusive."""
    upper_bound: tuple[float, bool] = (INFINITY, True)
    """The maximum, and a flag that is True if it is inclusive.

    The two flags have opposite meanings so that `max` and `min` select the stricter bound.
    """
    is_integer: bool | None = None
    divisors: tuple[float, ...] = ()
    languages: tuple[Expr, ...] = ()
    members: tuple[MemberSchemas, ...] = ()
    required_keys: tuple[str, ...] = ()
    property_name_terms: Terms = ()
    contains: tuple[ContainsConstraint, ...] = ()
    has_unique_items: bool = False
    evaluated_members: tuple[MemberSchemas, ...] | None = ()
    """The members that `unevaluated*` skips, or None if they depend on the instance."""
    candidate_checks: tuple[ResidualCheck, ...] = ()
    """The keywords that become residual checks if code generation finds them too expensive."""
    residual_checks: tuple[ResidualCheck, ...] = ()

    @property
    def min_size(self) -> int:
        return int(max(self.lower_bound[0], 0))

    @property
    def max_size(self) -> int | None:
        return None if self.upper_bound[0] == INFINITY else int(self.upper_bound[0])

    def get_member_terms(self, key: str | int) -> Terms:
        return simplify_terms(term for members in self.members for term in members.get_terms(key))

    def intersect_with(self, other: NormalizedSchema) -> NormalizedSchema | None:
        """Return the conjunction with `other`, or None if it is trivially unsatisfiable."""
        lower_bound = max(self.lower_bound, other.lower_bound)
        upper_bound = min(self.upper_bound, other.upper_bound)
        if lower_bound >= upper_bound or {self.is_integer, other.is_integer} == {True, False}:
            return None
        values = self.values if other.values is None else other.values
        excluded_values = _concatenate_unique(self.excluded_values, other.excluded_values)
        if values is not None:
            allowed_values = set(values if self.values is None else self.values).difference(
                excluded_values
            )
            values = tuple(value for value in values if value in allowed_values)
            if not values:
                return None
        is_evaluation_unknown = self.evaluated_members is None or other.evaluated_members is None
        return NormalizedSchema(
            self.kind,
            values,
            excluded_values,
            lower_bound,
            upper_bound,
            other.is_integer if self.is_integer is None else self.is_integer,
            _concatenate_unique(self.divisors, other.divisors),
            _concatenate_unique(self.languages, other.languages),
            _concatenate_unique(self.members, other.members),
            _concatenate_unique(self.required_keys, other.required_keys),
            _concatenate_unique(self.property_name_terms, other.property_name_terms),
            _concatenate_unique(self.contains, other.contains),
            self.has_unique_items or other.has_unique_items,
            None
            if is_evaluation_unknown
            else _concatenate_unique(self.evaluated_members or (), other.evaluated_members or ()),
            _concatenate_unique(self.candidate_checks, other.candidate_checks),
            _concatenate_unique(self.residual_checks, other.residual_checks),
        )


def _concatenate_unique[T](left: tuple[T, ...], right: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(left + right)) if left and right else left or right
