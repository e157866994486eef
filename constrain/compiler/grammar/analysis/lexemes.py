"""Selects the subexpressions of a grammar that llguidance's lexer matches.

The lexer is much faster than the parser, but greedy: no lexeme ends while any lexeme can continue.
Lexemes therefore start maximal, and are split until greedy matching cannot change the language.
A single-character lexeme never changes it.
"""

from collections.abc import Callable, Iterator

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar, find_rule_references
from constrain.compiler.grammar.step_budget import is_near_step_limit

_MAX_INLINED_DEPTH = 60
_MAX_INLINED_SIZE = 200_000
_MAX_SPLIT_ITERATIONS = 30
_MAX_RULE_VISITS = 10_000
_MAX_SEARCH_STEPS = 100_000


def assign_lexemes(grammar: Grammar) -> Grammar:
    """Return `grammar` with `Lexeme` nodes that preserve its language under greedy matching."""
    grammar = Grammar(_inline_nonrecursive_rules(grammar.rules))
    if not find_rule_references(grammar.rules[START_RULE]):
        return Grammar({START_RULE: ex.create_lexeme(grammar.rules[START_RULE])})
    is_regular = _create_regularity_predicate()
    rules = {name: _wrap_regular_nodes(body, is_regular) for name, body in grammar.rules.items()}
    detector = _GreedyLexemeDetector()
    for _ in range(min(_MAX_SPLIT_ITERATIONS, _MAX_RULE_VISITS // len(rules))):
        greedy_lexemes = detector.find_greedy_lexemes(_compute_follow_sets(rules, grammar))
        if greedy_lexemes is None:
            break
        if not greedy_lexemes:
            return Grammar(rules)
        rules = _split_lexemes(rules, greedy_lexemes)
    split_literals = ex.create_rewriter(_split_literal)
    return Grammar({name: split_literals(body) for name, body in grammar.rules.items()})


def has_greedy_lexeme(grammar: Grammar, ignored_lexeme: Expr) -> bool:
    """Return True if a lexeme other than `ignored_lexeme` can consume a prefix of its successor."""
    follow_sets = _compute_follow_sets(grammar.rules, grammar)
    detector = _GreedyLexemeDetector()
    return any(
        detector.find_greedy_lexemes({node: follow_set}) != set()
        for node, follow_set in follow_sets.items()
        if follow_set and node is not ignored_lexeme and isinstance(node, ex.Lexeme)
    )


def _inline_nonrecursive_rules(rules: dict[str, Expr]) -> dict[str, Expr]:
    """Replace each reference to a non-recursive rule with the rule's body, within size limits."""
    pending_dependencies = {name: set(find_rule_references(body)) for name, body in rules.items()}
    dependents: dict[str, list[str]] = {name: [] for name in rules}
    for name, dependencies in pending_dependencies.items():
        for dependency in dependencies:
            dependents[dependency].append(name)
    inlined_bodies: dict[str, Expr] = {}
    depth_and_size_by_node: dict[Expr, tuple[int, int]] = {}

    def compute_depth_and_size(node: Expr) -> tuple[int, int]:
        if node not in depth_and_size_by_node:
            depths, sizes = zip((0, 1), *map(compute_depth_and_size, node.children), strict=True)
            depth_and_size_by_node[node] = (max(depths) + 1, sum(sizes))
        return depth_and_size_by_node[node]

    def inline_reference(node: Expr) -> Expr:
        return inlined_bodies.get(node.name, node) if isinstance(node, ex.RuleReference) else node

    expand_body = ex.create_rewriter(inline_reference)
    ready_rules = [name for name, dependencies in pending_dependencies.items() if not dependencies]
    for name in ready_rules:
        depth, size = compute_depth_and_size(expand_body(rules[name]))
        if depth <= _MAX_INLINED_DEPTH and size <= _MAX_INLINED_SIZE:
            inlined_bodies[name] = expand_body(rules[name])
            for dependent in dependents[name]:
                pending_dependencies[dependent].remove(name)
                if not pending_dependencies[dependent]:
                    ready_rules.append(dependent)
    return {name: expand_body(body) for name, body in rules.items()}


def _create_regularity_predicate() -> Callable[[Expr], bool]:
    """Return a memoized predicate that is true for nodes that contain no rule reference."""
    cache: dict[Expr, bool] = {}

    def is_regular(node: Expr) -> bool:
        if node not in cache:
            cache[node] = not isinstance(node, ex.RuleReference) and all(
                map(is_regular, node.children)
            )
        return cache[node]

    return is_regular


def _wrap_regular_nodes(node: Expr, is_regular: Callable[[Expr], bool]) -> Expr:
    """Wrap each maximal regular subexpression of `node` in a `Lexeme`."""
    if is_regular(node):
        return ex.create_lexeme(node)
    if isinstance(node, ex.Alternation):
        lexeme = ex.create_lexeme(ex.create_alternation(*filter(is_regular, node.items)))
        return ex.create_alternation(
            lexeme,
            *[_wrap_regular_nodes(item, is_regular) for item in node.items if not is_regular(item)],
        )
    return ex.replace_children(
        node, [_wrap_regular_nodes(child, is_regular) for child in node.children]
    )


def _is_lexeme(node: Expr) -> bool:
    return isinstance(node, ex.Lexeme | ex.CharacterClass | ex.TextLiteral)


def _split_lexemes(rules: dict[str, Expr], greedy_lexemes: set[Expr]) -> dict[str, Expr]:
    cache: dict[Expr, Expr] = {}

    def rewrite_node(node: Expr) -> Expr:
        if node not in cache:
            if _is_lexeme(node):
                cache[node] = _split_lexeme(node) if node in greedy_lexemes else node
            else:
                cache[node] = ex.replace_children(node, list(map(rewrite_node, node.children)))
        return cache[node]

    return {name: rewrite_node(body) for name, body in rules.items()}


def _split_literal(node: Expr) -> Expr:
    """Return a `TextLiteral` as a sequence of single characters, and any other node unchanged."""
    return (
        ex.create_sequence(*map(ex.create_character_choice, node.text))
        if isinstance(node, ex.TextLiteral)
        else node
    )


def _split_lexeme(node: Expr) -> Expr:
    if not isinstance(node, ex.Lexeme):
        return _split_literal(node)
    if isinstance(node.item, ex.Concatenation):
        # The conflict is usually in the last item, such as optional whitespace, so split it off.
        *leading_items, last_item = node.item.items
        return ex.create_sequence(
            ex.create_lexeme(ex.create_sequence(*leading_items)), ex.create_lexeme(last_item)
        )
    return ex.replace_children(node.item, list(map(ex.create_lexeme, node.item.children)))


def _compute_follow_sets(rules: dict[str, Expr], grammar: Grammar) -> dict[Expr, CharSet]:
    """Return the FOLLOW set of each lexeme: the characters that can immediately follow it."""
    derivatives = DerivativeCache(grammar.shortest_match_by_rule)

    def iterate_leading_nodes(nodes: tuple[Expr, ...]) -> Iterator[Expr]:
        """Yield `nodes` up to and including the first that cannot match the empty string."""
        for node in nodes:
            yield node
            if derivatives.find_shortest_match(node) != "":
                return

    def get_children(node: Expr) -> tuple[Expr, ...]:
        if isinstance(node, ex.RuleReference):
            return (rules[node.name],)
        return () if _is_lexeme(node) else node.children

    # A dataflow graph whose vertices are the FIRST and FOLLOW sets of the nodes.
    edges: dict[tuple[str, Expr], list[tuple[str, Expr]]] = {}
    charset_by_vertex: dict[tuple[str, Expr], CharSet] = {}
    nodes = [rules[START_RULE]]
    visited = {rules[START_RULE]}
    for node in nodes:
        children = get_children(node)
        nodes += [child for child in dict.fromkeys(children) if child not in visited]
        visited.update(children)
        if _is_lexeme(node):
            charset_by_vertex["first", node] = charsets.merge_ranges(
                sum(derivatives.get_character_classes(node), ())
            )
        is_sequence = isinstance(node, ex.Concatenation)
        for child in iterate_leading_nodes(children) if is_sequence else children:
            edges.setdefault(("first", child), []).append(("first", node))
        for child in iterate_leading_nodes(children[::-1]) if is_sequence else children:
            edges.setdefault(("follow", node), []).append(("follow", child))
        for index, child in enumerate(children if is_sequence else ()):
            for successor in iterate_leading_nodes(children[index + 1 :]):
                edges.setdefault(("first", successor), []).append(("follow", child))
        if isinstance(node, ex.Repeat) and node.max_count != 1:
            edges.setdefault(("first", node.item), []).append(("follow", node.item))
    worklist = dict.fromkeys(charset_by_vertex)
    while worklist:
        source, _ = worklist.popitem()
        for target in edges.get(source, ()):
            merged_charset = charsets.merge_ranges(
                charset_by_vertex.get(target, ()) + charset_by_vertex[source]
            )
            if merged_charset != charset_by_vertex.get(target):
                charset_by_vertex[target] = merged_charset
                worklist[target] = None
    return {
        node: _widen_non_ascii(charset_by_vertex.get(("follow", node), ()))
        for node in nodes
        if _is_lexeme(node)
    }


def _widen_non_ascii(charset: CharSet) -> CharSet:
    # The lexer matches bytes, and distinct non-ASCII characters can share a leading byte.
    return (
        charsets.merge_ranges(charset + charsets.NON_ASCII)
        if charset and charset[-1][1] > 0x7F
        else charset
    )


class _GreedyLexemeDetector:
    """Finds lexemes that can continue past a valid end of themselves or of another lexeme."""

    def __init__(self) -> None:
        self._derivatives = DerivativeCache()
        self._step_count = 0

    def find_greedy_lexemes(self, follow_sets: dict[Expr, CharSet]) -> set[Expr] | None:
        """Return the greedy lexemes in `follow_sets`, or None if a step limit is reached."""
        compute_derivative = self._derivatives.compute_derivative
        greedy_lexemes = set[Expr]()
        states = [frozenset((lexeme, lexeme) for lexeme in follow_sets)]
        visited = set(states)
        # A lexer state pairs each lexeme that can still match with its unmatched remainder.
        for index, state in enumerate(states):
            accepting_follow_sets = [
                follow_sets[lexeme]
                for lexeme, remainder in state
                if index and remainder.is_nullable
            ]
            follow_set = charsets.merge_ranges(sum(accepting_follow_sets, ()))
            for charset in self._derivatives.get_character_classes(
                *(remainder for _, remainder in state)
            ):
                self._step_count += len(state)
                if self._step_count > _MAX_SEARCH_STEPS or is_near_step_limit():
                    return None
                advanced_pairs = (
                    (lexeme, compute_derivative(remainder, chr(charset[0][0])))
                    for lexeme, remainder in state
                )
                next_state = frozenset(
                    pair for pair in advanced_pairs if pair[1] is not EMPTY_LANGUAGE
                )
                if charsets.intersect_ranges(charset, follow_set):
                    greedy_lexemes.update(lexeme for lexeme, _ in next_state)
                elif next_state not in visited:
                    visited.add(next_state)
                    states.append(next_state)
        return greedy_lexemes
