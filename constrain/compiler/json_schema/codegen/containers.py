"""Types and functions that the object compiler and the array compiler share."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, Expr
from constrain.compiler.json_schema.codegen.layout import JsonLayout
from constrain.compiler.json_schema.normalize.ir import NormalizedSchema, ResidualCheck, Terms

MAX_AUTOMATON_STATES = 1000
"""A higher limit lets the grammar enforce larger counts, but increases compilation time."""


class CodegenContext(Protocol):
    """The members of `CompiledSchema` that the object and array compilers use."""

    layout: JsonLayout
    derivatives: DerivativeCache

    def reference_value_rule(self, terms: Terms) -> Expr: ...
    def define_rule(self, body: Expr = EMPTY_LANGUAGE, reference: Expr | None = None) -> Expr: ...
    def compile_literal(self, data: Any, is_integer: bool | None = None) -> Expr: ...
    def compile_enum_values(self, terms: Terms) -> list[Expr] | None: ...
    def compile_key_language(self, terms: Terms) -> tuple[Expr, list[str] | None, bool]: ...


class GrammarFragment(NamedTuple):
    """The expression for one normalized schema, and the constraints that it does not enforce."""

    expression: Expr
    residual_checks: list[ResidualCheck]
    is_check_required: bool = False
    can_repeat_keys: bool = False
    can_repeat_items: bool = False


def select_candidate_checks(schema: NormalizedSchema, *keywords: str) -> list[ResidualCheck]:
    """Return the candidate checks of `schema` whose keyword is one of `keywords`."""
    return [check for check in schema.candidate_checks if check.keyword in keywords]


def compile_automaton[State: Hashable](
    context: CodegenContext,
    initial_state: State,
    get_transitions: Callable[[State], Iterator[tuple[Expr, State | None]]],
) -> Expr:
    """Define one rule per reachable state, and return a reference to that of `initial_state`.

    `get_transitions` yields pairs of an expression and the next state, which is None to accept.
    """
    rule_by_state = {initial_state: context.define_rule()}
    states = [initial_state]
    for state in states:
        alternatives = []
        for label, next_state in get_transitions(state):
            if next_state is None:
                alternatives.append(label)
            elif label is not EMPTY_LANGUAGE:
                if next_state not in rule_by_state:
                    rule_by_state[next_state] = context.define_rule()
                    states.append(next_state)
                alternatives.append(ex.create_sequence(label, rule_by_state[next_state]))
        context.define_rule(ex.create_alternation(*alternatives), rule_by_state[state])
    return rule_by_state[initial_state]
