"""Lowers a grammar to literals, character classes, sequences, alternations, repeats and rules."""

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.grammar import Grammar

_MAX_EXACT_UNORDERED_MEMBERS = 8
"""Each member doubles the rule count. A larger list allows omitted and repeated members."""


def lower_grammar(grammar: Grammar) -> Grammar:
    """Return the lowered form of `grammar`, which must not contain a `Substring`.

    The language is unchanged unless an unordered list exceeds `_MAX_EXACT_UNORDERED_MEMBERS`.
    """
    return _LoweringPass().rewrite_grammar(grammar)


class _LoweringPass:
    """Replaces each intersection, complement and unordered list with one rule per state."""

    def __init__(self) -> None:
        self._derivatives = DerivativeCache()
        self._lowered_nodes: dict[Expr, Expr] = {}
        self._rule_name_by_state: dict[Expr, str] = {}
        self._states: list[Expr] = []

    def rewrite_grammar(self, grammar: Grammar) -> Grammar:
        rules = {name: self._lower_node(body) for name, body in grammar.rules.items()}
        for state in self._states:
            rules[self._rule_name_by_state[state]] = self._build_rule_body(state)
        return Grammar(rules)

    def _lower_node(self, node: Expr) -> Expr:
        if node not in self._lowered_nodes:
            match node:
                case ex.Lexeme():
                    lowered_node = self._lower_node(node.item)
                case ex.UnorderedList() if (
                    len(node.required + node.optional) > _MAX_EXACT_UNORDERED_MEMBERS
                ):
                    lowered_node = self._lower_node(_overapproximate_list(node))
                case ex.Intersection() | ex.Complement() | ex.UnorderedList():
                    lowered_node = self._reference_state_rule(node)
                case _:
                    lowered_node = ex.replace_children(
                        node, list(map(self._lower_node, node.children))
                    )
            self._lowered_nodes[node] = lowered_node
        return self._lowered_nodes[node]

    def _reference_state_rule(self, state: Expr) -> Expr:
        """Return a reference to the rule for `state`, enqueueing the state on first use."""
        if state not in self._rule_name_by_state:
            # The null character prevents a collision with a user-defined rule name.
            self._rule_name_by_state[state] = f"\0{len(self._states)}"
            self._states.append(state)
        return ex.create_reference(self._rule_name_by_state[state])

    def _build_rule_body(self, state: Expr) -> Expr:
        accepting_alternative = EPSILON if state.is_nullable else EMPTY_LANGUAGE
        if isinstance(state, ex.UnorderedList):
            return ex.create_alternation(
                *map(self._lower_node, self._derivatives.get_transitions(state)),
                accepting_alternative,
            )
        ranges_by_next_state: dict[Expr, list[tuple[int, int]]] = {}
        for charset in self._derivatives.get_character_classes(state):
            next_state = self._derivatives.compute_derivative(
                state, charsets.select_representatives(charset)
            )
            ranges_by_next_state.setdefault(next_state, []).extend(charset)
        ranges_by_next_state.pop(EMPTY_LANGUAGE, None)
        transitions = (
            ex.create_sequence(
                ex.create_character_class(charsets.merge_ranges(ranges)),
                self._reference_state_rule(next_state),
            )
            for next_state, ranges in ranges_by_next_state.items()
        )
        return ex.create_alternation(*transitions, accepting_alternative)


def _overapproximate_list(node: ex.UnorderedList) -> Expr:
    """Return a separated list in which each member of `node` can occur any number of times."""
    member = ex.create_alternation(*node.required, *node.optional, node.extra)
    leading_separator = node.separator if node.is_started else EPSILON
    nonempty_list = ex.create_sequence(
        leading_separator, member, ex.create_repeat(ex.create_sequence(node.separator, member))
    )
    return ex.create_optional(nonempty_list) if node.is_nullable else nonempty_list
