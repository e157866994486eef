"""A context-free grammar, pruned of unreachable rules and unsatisfiable subexpressions."""

import functools
from collections import deque
from collections.abc import Mapping

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.derivatives import MAX_MATCH_LENGTH, DerivativeCache
from constrain.compiler.grammar.expressions import Expr
from constrain.errors import InvalidConstraint

START_RULE = "start"


def find_rule_references(body: Expr) -> list[str]:
    """Return the names of the rules that `body` references directly."""
    rule_names = []
    worklist = [body]
    visited = {body}
    for node in worklist:
        if isinstance(node, ex.RuleReference):
            rule_names.append(node.name)
        elif not isinstance(node, ex.Lexeme):
            unvisited_children = [child for child in node.children if child not in visited]
            visited.update(unvisited_children)
            worklist += dict.fromkeys(unvisited_children)
    return rule_names


class Grammar:
    """The rules that are reachable from `START_RULE`. Every prefix they accept has a completion."""

    def __init__(self, rules: Mapping[str, Expr]) -> None:
        self.shortest_match_by_rule: dict[str, str] = {}
        """A shortest match of each rule whose language is not empty."""
        derivatives = DerivativeCache(self.shortest_match_by_rule)
        self._compute_shortest_matches(rules, derivatives)

        if len(self.shortest_match or "") >= MAX_MATCH_LENGTH:
            raise InvalidConstraint(
                f"the shortest output has over {MAX_MATCH_LENGTH:,} characters; "
                "reduce the minimum lengths or repetition counts",
                pointer="",
            )

        @functools.cache
        def collect_negated_nodes() -> set[Expr]:
            return set(
                ex.collect_nodes(
                    *(
                        node
                        for node in ex.collect_nodes(*rules.values())
                        if isinstance(node, ex.Complement)
                    )
                )
            )

        def prune_node(node: Expr) -> Expr:
            if isinstance(node, ex.Alternation | ex.CharacterClass | ex.Lexeme):
                return node
            shortest_match = derivatives.find_shortest_match(node)
            return (
                ex.EMPTY_LANGUAGE
                if shortest_match is None
                or (len(shortest_match) >= MAX_MATCH_LENGTH and node not in collect_negated_nodes())
                else node
            )

        # Without pruning, llguidance enters rules and lexemes that have no completion, and tries
        # to materialize forced text of billions of characters.
        prune_body = ex.create_rewriter(prune_node)
        self.rules: dict[str, Expr] = {}
        worklist = [START_RULE]
        for name in worklist:
            if name not in self.rules:
                self.rules[name] = prune_body(rules[name])
                worklist += find_rule_references(self.rules[name])

    @property
    def shortest_match(self) -> str | None:
        return self.shortest_match_by_rule.get(START_RULE)

    def _compute_shortest_matches(
        self, rules: Mapping[str, Expr], derivatives: DerivativeCache
    ) -> None:
        """Populate `shortest_match_by_rule` by fixed-point iteration over `rules`."""
        dependents: dict[str, list[str]] = {name: [] for name in rules}
        for name, body in rules.items():
            for dependency in find_rule_references(body):
                dependents[dependency].append(name)
        worklist = deque(reversed(list(rules)))
        queued_names = set(rules)
        while worklist:
            name = worklist.popleft()
            queued_names.remove(name)
            candidate = derivatives.compute_shortest_match(rules[name], {})
            best_match = self.shortest_match_by_rule.get(name)
            if candidate is not None and (best_match is None or len(candidate) < len(best_match)):
                self.shortest_match_by_rule[name] = candidate
                worklist += [
                    dependent for dependent in dependents[name] if dependent not in queued_names
                ]
                queued_names.update(dependents[name])

    def prefix_rule_names(self, prefix: str) -> dict[str, Expr]:
        """Return the rules with `prefix` added to each name, for merging into another grammar."""

        def rename_reference(node: Expr) -> Expr:
            return (
                ex.create_reference(prefix + node.name)
                if isinstance(node, ex.RuleReference)
                else node
            )

        rewrite_body = ex.create_rewriter(rename_reference)
        return {prefix + name: rewrite_body(body) for name, body in self.rules.items()}

    def restrict_alphabet(self, alphabet: CharSet) -> Grammar:
        """Return the grammar of the matches that contain only characters of `alphabet`."""

        def restrict_node(node: Expr) -> Expr:
            match node:
                case ex.CharacterClass():
                    return ex.create_character_class(
                        charsets.intersect_ranges(node.ranges, alphabet)
                    )
                case ex.TextLiteral() if charsets.subtract_ranges(
                    charsets.from_characters(node.text), alphabet
                ):
                    return ex.EMPTY_LANGUAGE
                case ex.Complement() | ex.Substring():
                    return ex.create_intersection(
                        node, ex.create_repeat(ex.create_character_class(alphabet))
                    )
            return node

        restrict_body = ex.create_rewriter(restrict_node)
        return Grammar({name: restrict_body(body) for name, body in self.rules.items()})
