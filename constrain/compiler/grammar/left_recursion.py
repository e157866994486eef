"""Eliminates left recursion and nullable repetition from a lowered grammar.

llama.cpp's grammar engine rejects both, because each of its steps must consume a character.
"""

import functools
from collections.abc import Callable

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.compiler.grammar.step_budget import consume_steps


def eliminate_left_recursion(grammar: Grammar) -> Grammar:
    """Return an equivalent grammar without left recursion. Only its start rule can be nullable."""
    rules = _eliminate_nullable_rules(grammar)
    derivatives = DerivativeCache()

    def get_leftmost_rules(name: str) -> list[str]:
        first_set = derivatives.get_first_set(rules[name])
        return sorted(symbol.name for symbol in first_set if isinstance(symbol, ex.RuleReference))

    def has_leftmost_path(name: str, target: str) -> bool:
        reachable_rules = [name]
        for source in reachable_rules:
            consume_steps(len(reachable_rules))
            reachable_rules += [
                successor
                for successor in get_leftmost_rules(source)
                if successor not in reachable_rules
            ]
        return target in reachable_rules

    # Paull's algorithm. A processed rule starts only with rules that are later in the order.
    processed_rules: set[str] = set()
    for name in rules:
        while cycle_rules := [
            candidate
            for candidate in get_leftmost_rules(name)
            if candidate in processed_rules and has_leftmost_path(candidate, name)
        ]:
            leftmost_reference = ex.create_reference(cycle_rules[0])
            inlined_body = ex.create_sequence(
                rules[cycle_rules[0]],
                derivatives.compute_derivative(rules[name], leftmost_reference),
            )
            rules[name] = ex.create_alternation(
                _create_leftmost_filter(leftmost_reference)(rules[name]), inlined_body
            )
        if name in get_leftmost_rules(name):
            self_reference = ex.create_reference(name)
            tail = derivatives.compute_derivative(rules[name], self_reference)
            rules[name] = ex.create_sequence(
                _create_leftmost_filter(self_reference)(rules[name]), ex.create_repeat(tail)
            )
        processed_rules.add(name)
    rewrite_body = ex.create_rewriter(_eliminate_nullable_repeat)
    return Grammar({name: rewrite_body(body) for name, body in rules.items()})


def _eliminate_nullable_rules(grammar: Grammar) -> dict[str, Expr]:
    """Return renamed, non-nullable rules. A reference to a nullable rule becomes optional."""

    def rename_reference(node: Expr) -> Expr:
        if not isinstance(node, ex.RuleReference):
            return node
        reference = ex.create_reference(f"+{node.name}")
        return (
            ex.create_optional(reference)
            if grammar.shortest_match_by_rule[node.name] == ""
            else reference
        )

    rewrite_body = ex.create_rewriter(rename_reference)
    remove_epsilon = _create_leftmost_filter(None)
    rules = {f"+{name}": remove_epsilon(rewrite_body(body)) for name, body in grammar.rules.items()}
    return rules | {START_RULE: rewrite_body(ex.create_reference(START_RULE))}


def _eliminate_nullable_repeat(node: Expr) -> Expr:
    if isinstance(node, ex.Repeat) and node.item.is_nullable:
        return ex.create_repeat(_create_leftmost_filter(None)(node.item), 0, node.max_count)
    return node


def _create_leftmost_filter(excluded_reference: Expr | None) -> Callable[[Expr], Expr]:
    """Return a filter that drops derivations that are empty or start with `excluded_reference`."""

    @functools.cache
    def filter_node(node: Expr) -> Expr:
        match node:
            case ex.Alternation():
                return ex.create_alternation(*map(filter_node, node.items))
            case ex.Concatenation():
                alternatives = []
                for index, item in enumerate(node.items):
                    alternatives.append(
                        ex.create_sequence(filter_node(item), *node.items[index + 1 :])
                    )
                    if not item.is_nullable:
                        break
                return ex.create_alternation(*alternatives)
            case ex.Repeat():
                max_count = None if node.max_count is None else node.max_count - 1
                return ex.create_sequence(
                    filter_node(node.item),
                    ex.create_repeat(node.item, max(node.min_count - 1, 0), max_count),
                )
        return EMPTY_LANGUAGE if node is excluded_reference or node is EPSILON else node

    return filter_node
