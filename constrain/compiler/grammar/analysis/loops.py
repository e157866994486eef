"""Converts a self-referential expression, such as that of `(?:(?!end).)*`, to an acyclic one."""

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.errors import UnenforceableRegex

_MAX_STATES = 200
_MAX_EXPANDED_SIZE = 100_000
_INITIAL_STATE = -1
_FINAL_STATE = -2
_TOO_COMPLEX_CONSTRUCT = "a repeated assertion that exceeds the automaton size limit"


def eliminate_recursion(node: Expr) -> Expr:
    """Return an equivalent of `node` without `RecursiveRegex`, by state elimination on its DFA.

    Raises:
        UnenforceableRegex: The DFA or the resulting expression exceeds its size limit.
    """
    if not any(isinstance(descendant, ex.RecursiveRegex) for descendant in ex.collect_nodes(node)):
        return node
    edges = _build_automaton(node)
    while len(edges) > 1:
        # Eliminating the least connected state first keeps the result small.
        _eliminate_state(
            edges,
            min(
                edges.keys() - {_INITIAL_STATE},
                key=lambda state: _compute_elimination_cost(edges, state),
            ),
        )
    acyclic_node = edges[_INITIAL_STATE].get(_FINAL_STATE, EMPTY_LANGUAGE)
    if compute_expanded_size(acyclic_node, {}) > _MAX_EXPANDED_SIZE:
        raise UnenforceableRegex(_TOO_COMPLEX_CONSTRUCT)
    return acyclic_node


def compute_expanded_size(node: Expr, cache: dict[Expr, int]) -> int:
    """Return the node count of `node` as a tree, counting a shared node once per use."""
    if node not in cache:
        cache[node] = 1 + sum(compute_expanded_size(child, cache) for child in node.children)
    return cache[node]


def _build_automaton(root: Expr) -> dict[int, dict[int, Expr]]:
    """Return the edge labels of the DFA of `root`, keyed by source state and then target state."""
    derivatives = DerivativeCache()
    edges: dict[int, dict[int, Expr]] = {_INITIAL_STATE: {0: EPSILON}}
    states = [root]
    index_by_state = {root: 0}
    for index, state in enumerate(states):
        if len(states) > _MAX_STATES:
            raise UnenforceableRegex(_TOO_COMPLEX_CONSTRUCT)
        ranges_by_target: dict[int, list[tuple[int, int]]] = {}
        for charset in derivatives.get_character_classes(state):
            next_state = derivatives.compute_derivative(state, chr(charset[0][0]))
            if next_state is not EMPTY_LANGUAGE:
                if next_state not in index_by_state:
                    index_by_state[next_state] = len(states)
                    states.append(next_state)
                ranges_by_target.setdefault(index_by_state[next_state], []).extend(charset)
        edges[index] = {
            target: ex.create_character_class(charsets.merge_ranges(ranges))
            for target, ranges in ranges_by_target.items()
        }
        if state.is_nullable:
            edges[index][_FINAL_STATE] = EPSILON
    return edges


def _compute_elimination_cost(edges: dict[int, dict[int, Expr]], state: int) -> int:
    """Return the product of the out-degree and the in-degree of `state`."""
    return len(edges[state]) * sum(state in source_edges for source_edges in edges.values())


def _eliminate_state(edges: dict[int, dict[int, Expr]], state: int) -> None:
    """Remove `state` from `edges`, replacing each path through it with a direct edge."""
    outgoing_edges = edges.pop(state)
    self_loop = ex.create_repeat(outgoing_edges.pop(state, EMPTY_LANGUAGE))
    for source_edges in edges.values():
        if state in source_edges:
            incoming_label = source_edges.pop(state)
            for target, outgoing_label in outgoing_edges.items():
                path_label = ex.create_sequence(incoming_label, self_loop, outgoing_label)
                source_edges[target] = ex.create_alternation(
                    source_edges.get(target, EMPTY_LANGUAGE), path_label
                )
