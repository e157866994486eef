"""Compiles a schema to a grammar, and records which values require a residual check."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.compiler.grammar.lark_serializer import MAX_UNORDERED_MEMBERS
from constrain.compiler.json_schema.codegen import arrays, containers, objects, strings
from constrain.compiler.json_schema.codegen.layout import JsonLayout
from constrain.compiler.json_schema.normalize import numbers
from constrain.compiler.json_schema.normalize.algebra import SchemaNormalizer
from constrain.compiler.json_schema.normalize.ir import (
    CONTAINER_KINDS,
    FALSE_TERM,
    JSON_KINDS,
    NormalizedSchema,
    ResidualCheck,
    Term,
    Terms,
    simplify_terms,
)
from constrain.compiler.json_schema.validator import SchemaValidator
from constrain.compiler.json_schema.values import HashableJson
from constrain.errors import InvalidConstraint

_MAX_TOTAL_ALTERNATIVES = 20_000
_VALUES_BY_FINITE_KIND = {
    "boolean": (HashableJson.from_data(True), HashableJson.from_data(False)),
    "null": (HashableJson.from_data(None),),
}


@dataclass(eq=False)
class SchemaNode:
    """The grammar rule and check requirements of a value that must satisfy `terms`."""

    terms: Terms
    rule: Expr
    alternatives: list[NormalizedSchema] = field(default_factory=list)
    children: list[SchemaNode] = field(default_factory=list)
    is_check_required: bool = False
    """True if the grammar accepts values that violate `terms`."""
    has_unique_items: bool = False
    """True if the grammar accepts duplicate items, so that each completed item must be checked."""
    has_check_in_subtree: bool = False
    """True if this node or a descendant has `is_check_required` or `has_unique_items`."""

    @property
    def is_ambiguous(self) -> bool:
        """True if a value's opening bracket does not determine its alternative."""
        kinds = [schema.kind for schema in self.alternatives if schema.kind in CONTAINER_KINDS]
        return len(set(kinds)) < len(kinds)


class CompiledSchema:
    """The `grammar` of a schema, its graph of `SchemaNode` objects, and its `residual_checks`."""

    def __init__(self, validator: SchemaValidator, layout: JsonLayout) -> None:
        self.validator = validator
        self.layout = layout
        self.derivatives = DerivativeCache()
        self.residual_checks: set[ResidualCheck] = set()
        self.can_repeat_keys = False
        subschemas = validator.document.subschemas
        has_unevaluated_keyword = any(
            keyword.startswith("unevaluated")
            for subschema in subschemas
            for keyword in subschema.keywords
        )
        self.normalizer = SchemaNormalizer(validator.source, has_unevaluated_keyword)
        self._rules: dict[str, Expr] = {}
        self._node_by_terms: dict[frozenset[Term], SchemaNode] = {}
        self._nodes: list[SchemaNode] = []
        self._current_node = SchemaNode((), EMPTY_LANGUAGE)
        self.root = self._get_or_create_node(simplify_terms([Term(validator.document.root)]))
        self._rules[START_RULE] = ex.create_sequence(
            layout.optional_whitespace, self.root.rule, layout.optional_whitespace
        )
        alternative_budget = _MAX_TOTAL_ALTERNATIVES + 6 * len(subschemas)
        # Compiling a node appends its new children to `_nodes`.
        for node in self._nodes:
            self._current_node = node
            self._compile_node(node)
            alternative_budget -= len(self._current_node.alternatives)
            if alternative_budget < 0:
                reason = "allOf, anyOf and oneOf expand to too many alternatives; simplify them"
                raise InvalidConstraint(
                    reason, pointer=self._current_node.terms[0].subschema.pointer
                )
        self._propagate_check_flags()
        self.is_final_check_required = any(
            node.is_check_required or (node.has_check_in_subtree and node.is_ambiguous)
            for node in self._nodes
        )
        self.grammar = Grammar(self._rules)

    def find_node(self, terms: Terms) -> SchemaNode | None:
        return self._node_by_terms.get(frozenset(terms))

    def find_normalized_schemas(self, path: Iterable[str | int]) -> list[NormalizedSchema]:
        """Return the alternatives for the value at `path`, a sequence of keys and indexes."""
        schemas = self.root.alternatives
        for key in path:
            kind = "array" if isinstance(key, int) else "object"
            nodes = {
                self.find_node(schema.get_member_terms(key))
                for schema in schemas
                if schema.kind == kind
            }
            schemas = [schema for node in nodes if node for schema in node.alternatives]
        return schemas

    def iterate_normalized_schemas(self) -> Iterator[NormalizedSchema]:
        return (schema for node in self._nodes for schema in node.alternatives)

    def is_satisfiable(self, node: SchemaNode) -> bool:
        return (
            DerivativeCache(self.grammar.shortest_match_by_rule).find_shortest_match(node.rule)
            is not None
        )

    def is_valid(self, terms: Terms, value: Any) -> bool:
        return terms != (FALSE_TERM,) and all(
            self.validator.is_valid(subschema, value) == is_positive
            for subschema, is_positive in terms
        )

    def _get_or_create_node(self, terms: Terms) -> SchemaNode:
        node = self.find_node(terms)
        if node is None:
            node = self._node_by_terms[frozenset(terms)] = SchemaNode(terms, self.define_rule())
            self._nodes.append(node)
        return node

    def reference_value_rule(self, terms: Terms) -> Expr:
        """Return a reference to the rule for `terms`, and add its node to the current node."""
        node = self._get_or_create_node(simplify_terms(terms))
        self._current_node.children.append(node)
        return node.rule

    def define_rule(self, body: Expr = EMPTY_LANGUAGE, reference: Expr | None = None) -> Expr:
        """Set the `body` of the rule `reference`, or of a new rule, and return the reference."""
        reference = reference or ex.create_reference(str(len(self._rules)))
        assert isinstance(reference, ex.RuleReference)
        self._rules[reference.name] = body
        return reference

    def _normalize_terms(self, terms: Terms) -> list[NormalizedSchema]:
        return [
            schema
            for kind in JSON_KINDS
            for schema in self.normalizer.normalize_conjunction(terms, kind)
        ]

    def _enumerate_values(
        self, schema: NormalizedSchema, terms: Terms
    ) -> Iterator[HashableJson] | None:
        """Return the values of `schema` that satisfy `terms`, or None if it is not an enumeration.

        The values are validated here, so they need no residual check.
        """
        values = _VALUES_BY_FINITE_KIND.get(schema.kind) if schema.values is None else schema.values
        if values is None:
            return None
        # Validating every member of a long enum with no other keywords would take quadratic time.
        is_enum_only = (
            len(terms) == 1
            and terms[0].is_positive
            and terms[0].subschema.keywords.keys() <= {"enum", "type"}
        )
        if is_enum_only and not schema.is_integer:
            return iter(values)
        return (value for value in values if self.is_valid(terms, _coerce_integer(value, schema)))

    def compile_enum_values(self, terms: Terms) -> list[Expr] | None:
        """Return one literal per value that satisfies `terms`, or None if not enumerable."""
        literal_by_value: dict[HashableJson, Expr] = {}
        for schema in self._normalize_terms(terms):
            values = self._enumerate_values(schema, terms)
            if (
                values is None
                and schema.is_integer
                and schema.upper_bound[0] - schema.lower_bound[0] <= MAX_UNORDERED_MEMBERS
            ):
                candidates = range(int(schema.lower_bound[0]) - 1, int(schema.upper_bound[0]) + 2)
                values = (
                    HashableJson.from_data(number)
                    for number in candidates
                    if self.is_valid(terms, number)
                )
            if values is None:
                return None
            literal_by_value |= {
                value: self.compile_literal(value.data, schema.is_integer) for value in values
            }
        return list(literal_by_value.values())

    def compile_key_language(self, terms: Terms) -> tuple[Expr, list[str] | None, bool]:
        """Compile the `propertyNames` constraint `terms`.

        Return the language of the allowed keys, the list of keys if they are enumerated, and a flag
        that is True if the language is exact.
        """
        schemas = self.normalizer.normalize_conjunction(terms, "string")
        language = ex.create_alternation(*map(strings.create_string_language, schemas))
        enum_keys = [value.data for schema in schemas for value in schema.values or ()]
        is_finite = all(schema.values is not None for schema in schemas)
        return (
            language,
            enum_keys if is_finite else None,
            not any(schema.residual_checks for schema in schemas),
        )

    def compile_literal(self, data: Any, is_integer: bool | None = None) -> Expr:
        """Return an expression for the JSON texts of `data` that the layout allows."""
        if isinstance(data, str):
            return strings.compile_string_literal(data)
        if data is None or isinstance(data, bool):
            return ex.create_literal(json.dumps(data))
        if not isinstance(data, dict | list):
            return ex.create_lexeme(numbers.compile_number_literal(data, is_integer))
        comma = self.layout.compile_separator(",")
        colon = self.layout.compile_separator(":")
        if isinstance(data, list):
            members = list(map(self.compile_literal, data))
        else:
            members = [
                ex.create_sequence(
                    strings.compile_string_literal(key), colon, self.compile_literal(value)
                )
                for key, value in data.items()
            ]
        brackets = "[]" if isinstance(data, list) else "{}"
        if not members:
            return self.layout.compile_container(brackets, EMPTY_LANGUAGE, allow_empty=True)
        member_list = ex.create_sequence(
            members[0], *[ex.create_sequence(comma, member) for member in members[1:]]
        )
        is_unordered = self.layout.key_order == "any" or self.layout.extra_keys
        if brackets == "{}" and is_unordered and len(members) <= MAX_UNORDERED_MEMBERS:
            member_list = ex.create_unordered_list(members, (), EMPTY_LANGUAGE, comma)
        return self.layout.compile_container(brackets, member_list, allow_empty=False)

    def _compile_node(self, node: SchemaNode) -> None:
        """Define the rule of `node`, and set its alternatives and check flags."""
        node.alternatives = self._normalize_terms(node.terms)
        scalar_literals: list[Expr] = []
        branches: list[Expr] = []
        for schema in node.alternatives:
            values = self._enumerate_values(schema, node.terms)
            if values is not None:
                expressions = [
                    self.compile_literal(value.data, schema.is_integer) for value in values
                ]
            else:
                fragment = self._compile_non_enum_schema(schema)
                expressions = [fragment.expression]
                self.residual_checks.update(fragment.residual_checks, schema.residual_checks)
                node.is_check_required |= fragment.is_check_required or bool(schema.residual_checks)
                self.can_repeat_keys |= fragment.can_repeat_keys
                if fragment.can_repeat_items:
                    node.has_unique_items = True
                    node.is_check_required |= node.is_ambiguous
            if schema.kind in ("object", "array"):
                branches += expressions
            elif values is None:
                # llguidance matches an unconstrained string much faster as a separate lexeme.
                branches += map(ex.create_lexeme, expressions)
            else:
                scalar_literals += [
                    literal.item if isinstance(literal, ex.Lexeme) else literal
                    for literal in expressions
                ]
        self.define_rule(
            ex.create_alternation(
                *branches, ex.create_lexeme(ex.create_alternation(*scalar_literals))
            ),
            node.rule,
        )

    def _compile_non_enum_schema(self, schema: NormalizedSchema) -> containers.GrammarFragment:
        if schema.kind == "object":
            return objects.compile_object(self, schema)
        if schema.kind == "array":
            return arrays.compile_array(self, schema)
        if schema.kind == "string":
            return containers.GrammarFragment(strings.compile_string(schema), [])
        expression, is_exact = numbers.compile_number(schema)
        return containers.GrammarFragment(
            expression, [] if is_exact else list(schema.candidate_checks), not is_exact
        )

    def _propagate_check_flags(self) -> None:
        """Set `has_check_in_subtree` on each node that has a check, and on its ancestors."""
        parents: dict[SchemaNode, list[SchemaNode]] = {node: [] for node in self._nodes}
        for node in self._nodes:
            for child in node.children:
                parents[child].append(node)
        worklist = [node for node in self._nodes if node.is_check_required or node.has_unique_items]
        for node in worklist:
            if not node.has_check_in_subtree:
                node.has_check_in_subtree = True
                worklist += parents[node]


def _coerce_integer(value: HashableJson, schema: NormalizedSchema) -> Any:
    """Return `value` with the type that it has in the output. In draft 4, 1.0 is not an integer."""
    return int(value.data) if schema.is_integer and value.data == int(value.data) else value.data
