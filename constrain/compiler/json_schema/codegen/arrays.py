"""Compiles a normalized array schema to a grammar fragment."""

from collections.abc import Iterator
from typing import NamedTuple

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.lark_serializer import MAX_UNORDERED_MEMBERS
from constrain.compiler.json_schema.codegen.containers import (
    MAX_AUTOMATON_STATES,
    CodegenContext,
    GrammarFragment,
    compile_automaton,
    select_candidate_checks,
)
from constrain.compiler.json_schema.normalize.ir import (
    INFINITY,
    ContainsConstraint,
    NormalizedSchema,
)

_MAX_REPEAT_COUNT = 1 << 30


class _ArrayState(NamedTuple):
    item_count: int
    """The number of generated items."""
    match_count: int
    """The number of generated items that satisfy `contains`."""


def compile_array(context: CodegenContext, schema: NormalizedSchema) -> GrammarFragment:
    return _ArrayCompiler(context, schema).compile_fragment()


def _get_max_tracked_matches(contains: ContainsConstraint) -> int:
    """Return the largest match count that the automaton must distinguish."""
    return contains.min_count if contains.max_count == INFINITY else int(contains.max_count)


class _ArrayCompiler:
    """Builds an automaton whose states count the items and the `contains` matches."""

    def __init__(self, context: CodegenContext, schema: NormalizedSchema) -> None:
        self._context = context
        self._schema = schema
        self._comma = context.layout.compile_separator(",")
        indexes = [index for members in schema.members for index in members.term_by_key]
        self._prefix_item_count = max(indexes, default=-1) + 1
        # Larger item counts are equivalent, so the automaton's counter saturates here.
        self._max_tracked_items = max(
            self._prefix_item_count, schema.min_size, schema.max_size or 0, 1
        )
        self._contains_constraints = [
            contains
            for contains in schema.contains
            if contains.min_count or contains.max_count != INFINITY
        ]
        self._tracked_contains = self._select_tracked_contains()

    def _select_tracked_contains(self) -> ContainsConstraint | None:
        """Return the one `contains` that the grammar enforces. Others become residual checks."""
        if not self._contains_constraints:
            return None
        contains = self._contains_constraints[0]
        state_count = (self._max_tracked_items + 1) * (_get_max_tracked_matches(contains) + 1)
        return contains if state_count <= MAX_AUTOMATON_STATES else None

    def compile_fragment(self) -> GrammarFragment:
        schema = self._schema
        layout = self._context.layout
        can_repeat_items = schema.has_unique_items and schema.max_size not in (0, 1)
        if can_repeat_items:
            unique_items = self._compile_unique_items()
            if unique_items is not None:
                return GrammarFragment(
                    layout.compile_container("[]", unique_items, schema.min_size == 0), []
                )
        residual_checks = [
            contains.origin
            for contains in self._contains_constraints
            if contains is not self._tracked_contains
        ]
        is_check_required = bool(residual_checks)
        if can_repeat_items:
            residual_checks += select_candidate_checks(schema, "uniqueItems")

        is_match_required = (
            self._tracked_contains is not None and self._tracked_contains.min_count > 0
        )
        allow_empty = schema.min_size == 0 and not is_match_required
        items = compile_automaton(
            self._context, _ArrayState(item_count=0, match_count=0), self._iterate_transitions
        )
        expression = layout.compile_container("[]", items, allow_empty)
        return GrammarFragment(
            expression, residual_checks, is_check_required, can_repeat_items=can_repeat_items
        )

    def _compile_unique_items(self) -> Expr | None:
        """Return a list without duplicates, or None if llguidance cannot track the item values."""
        schema = self._schema
        if self._prefix_item_count or schema.contains:
            return None
        values = self._context.compile_enum_values(schema.get_member_terms(0))
        if values is None or len(values) > MAX_UNORDERED_MEMBERS:
            return None
        min_count = max(schema.min_size, 1)
        return ex.create_unordered_list(
            (), values, EMPTY_LANGUAGE, self._comma, min_count, schema.max_size
        )

    def _iterate_transitions(self, state: _ArrayState) -> Iterator[tuple[Expr, _ArrayState | None]]:
        schema = self._schema
        contains = self._tracked_contains
        if contains is None and state.item_count >= max(self._prefix_item_count, 1):
            yield self._compile_remaining_items(state.item_count), None
            return

        has_enough_items = state.item_count >= max(schema.min_size, 1)
        has_enough_matches = contains is None or state.match_count >= contains.min_count
        if has_enough_items and has_enough_matches:
            yield EPSILON, None
        if schema.max_size is not None and state.item_count >= schema.max_size:
            return

        separator = self._comma if state.item_count else EPSILON
        terms = schema.get_member_terms(state.item_count)
        next_item_count = min(state.item_count + 1, self._max_tracked_items)
        if contains is not None and state.match_count < _get_max_tracked_matches(contains):
            matching_item = self._context.reference_value_rule((*terms, contains.term))
            yield (
                ex.create_sequence(separator, matching_item),
                _ArrayState(next_item_count, state.match_count + 1),
            )
        if contains is not None and contains.max_count != INFINITY:
            # With maxContains, the transition that counts no match must exclude matching items.
            terms = (*terms, contains.term.negate())
        yield (
            ex.create_sequence(separator, self._context.reference_value_rule(terms)),
            _ArrayState(next_item_count, state.match_count),
        )

    def _compile_remaining_items(self, start_index: int) -> Expr:
        """Return a repeat for the items from `start_index` on, which all have the same schema."""
        schema = self._schema
        item = ex.create_sequence(
            self._comma, self._context.reference_value_rule(schema.get_member_terms(start_index))
        )
        min_count = max(schema.min_size - start_index, 0)
        # No output reaches such a maximum, and it would only enlarge llguidance's grammar.
        if schema.max_size is None or schema.max_size > _MAX_REPEAT_COUNT:
            return ex.create_repeat(item, min_count, None)
        return ex.create_repeat(item, min_count, schema.max_size - start_index)
