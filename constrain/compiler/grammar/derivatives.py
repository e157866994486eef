"""Brzozowski derivatives and shortest matches of expressions."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.step_budget import consume_steps

MAX_MATCH_LENGTH = 1 << 17
"""Shortest matches can be exponentially long, so they are truncated above any token budget."""

UNKNOWN_MATCH = "\ud800" * 64
"""The sentinel result of a search that reached its limit. No valid text contains a surrogate."""

_MAX_SEARCH_STATES = 4000


def select_shortest(texts: Iterable[str | None]) -> str | None:
    """Return the shortest of `texts`, ignoring None. Ties are broken by content, not by order."""
    candidates = (text for text in texts if text is not None)
    return min(candidates, key=lambda text: (len(text), text.swapcase()), default=None)


class DerivativeCache:
    """Computes and memoizes Brzozowski derivatives. A symbol is a character or a rule reference."""

    def __init__(self, shortest_match_by_rule: Mapping[str, str] | None = None) -> None:
        self._shortest_match_by_rule = (
            {} if shortest_match_by_rule is None else shortest_match_by_rule
        )
        self._derivatives: dict[tuple[Expr, str | Expr], Expr] = {}
        self._first_sets: dict[Expr, frozenset[CharSet | ex.RuleReference]] = {}
        self._shortest_matches: dict[Expr, str | None] = {}
        self._transitions: dict[Expr, list[Expr]] = {}
        self._min_lengths: dict[Expr, int] = {}

    def __len__(self) -> int:
        return len(self._derivatives)

    def compute_derivative(self, node: Expr, symbol: str | Expr) -> Expr:
        """Return the expression that matches the suffixes of `node` after a leading `symbol`."""
        consume_steps(1)
        derivative = self._derivatives.get((node, symbol))
        if derivative is None:
            derivative = self._derivatives[node, symbol] = self._derive_node(node, symbol)
        return derivative

    def _derive_node(self, node: Expr, symbol: str | Expr) -> Expr:
        match node:
            case ex.TextLiteral():
                return (
                    ex.create_literal(node.text[1:]) if node.text[:1] == symbol else EMPTY_LANGUAGE
                )
            case ex.CharacterClass():
                is_member = isinstance(symbol, str) and charsets.has_character(node.ranges, symbol)
                return EPSILON if is_member else EMPTY_LANGUAGE
            case ex.RuleReference():
                return EPSILON if node is symbol else EMPTY_LANGUAGE
            case ex.Concatenation():
                alternatives = []
                for index, item in enumerate(node.items):
                    alternatives.append(
                        ex.create_sequence(
                            self.compute_derivative(item, symbol), *node.items[index + 1 :]
                        )
                    )
                    if not item.is_nullable:
                        break
                return ex.create_alternation(*alternatives)
            case ex.Alternation():
                return ex.create_alternation(
                    *[self.compute_derivative(item, symbol) for item in node.items]
                )
            case ex.Repeat():
                max_count = None if node.max_count is None else node.max_count - 1
                remainder = ex.create_repeat(node.item, max(node.min_count - 1, 0), max_count)
                return ex.create_sequence(self.compute_derivative(node.item, symbol), remainder)
            case ex.Lexeme() | ex.RecursiveRegex():
                return self.compute_derivative(node.item, symbol)
            case ex.UnorderedList():
                return ex.create_alternation(
                    *[
                        self.compute_derivative(transition, symbol)
                        for transition in self.get_transitions(node)
                    ]
                )
            case ex.Intersection() | ex.Complement() if isinstance(symbol, str):
                return ex.replace_children(
                    node, [self.compute_derivative(item, symbol) for item in node.children]
                )
            case ex.Substring():
                next_indexes_by_suffix: dict[str, list[int]] = {}
                for index in node.start_indexes:
                    if index < len(node.chunks) and node.chunks[index][0] == symbol:
                        next_indexes_by_suffix.setdefault(node.chunks[index][1:], []).append(
                            index + 1
                        )
                return ex.create_alternation(
                    *[
                        ex.create_sequence(
                            ex.create_literal(suffix), ex.replace_start_indexes(node, next_indexes)
                        )
                        for suffix, next_indexes in next_indexes_by_suffix.items()
                    ]
                )
        return EMPTY_LANGUAGE

    def get_transitions(self, node: ex.UnorderedList) -> list[Expr]:
        """Return, for each possible next member of `node`, that member and the remaining list."""
        if node not in self._transitions:
            self._transitions[node] = list(_iterate_list_transitions(node))
        return self._transitions[node]

    def is_match(self, node: Expr, text: str) -> bool:
        for char in text:
            node = self.compute_derivative(node, char)
        return node.is_nullable

    def get_first_set(self, node: Expr) -> frozenset[CharSet | ex.RuleReference]:
        """Return the character sets and rule references that determine derivatives of `node`."""
        consume_steps(1)
        if node not in self._first_sets:
            self._first_sets[node] = frozenset(self._iterate_first_symbols(node))
        return self._first_sets[node]

    def _iterate_first_symbols(self, node: Expr) -> Iterator[CharSet | ex.RuleReference]:
        match node:
            case ex.TextLiteral() if node.text:
                yield charsets.from_characters(node.text[0])
            case ex.CharacterClass():
                yield node.ranges
            case ex.RuleReference():
                yield node
            case ex.Substring():
                chunk_count = len(node.chunks)
                yield from (
                    charsets.from_characters(node.chunks[index][0])
                    for index in node.start_indexes
                    if index < chunk_count
                )
            case ex.Complement():
                yield charsets.ALL_CHARACTERS
        for child in (
            self.get_transitions(node) if isinstance(node, ex.UnorderedList) else node.children
        ):
            yield from self.get_first_set(child)
            if isinstance(node, ex.Concatenation) and not child.is_nullable:
                break

    def get_character_classes(self, *nodes: Expr) -> list[CharSet]:
        """Return the equivalence classes of characters that give equal derivatives of `nodes`."""
        character_sets = {
            symbol
            for node in nodes
            for symbol in self.get_first_set(node)
            if isinstance(symbol, tuple)
        }
        return charsets.partition_characters(character_sets)

    def find_shortest_match(self, node: Expr) -> str | None:
        """Return a shortest text that `node` matches, or None if its language is empty."""
        if node not in self._shortest_matches:
            self._shortest_matches[node] = self.compute_shortest_match(node, self._shortest_matches)
        return self._shortest_matches[node]

    def compute_shortest_match(self, node: Expr, cache: dict[Expr, str | None]) -> str | None:
        """Return the result of `find_shortest_match`, memoized in the caller's `cache`.

        Use this method while `shortest_match_by_rule` is still changing.
        """
        if node.is_nullable:
            return ""
        if node in cache:
            return cache[node]
        shortest_match: str | None
        match node:
            case ex.TextLiteral():
                shortest_match = node.text
            case ex.CharacterClass():
                shortest_match = charsets.select_representatives(node.ranges)
            case ex.RuleReference():
                shortest_match = self._shortest_match_by_rule.get(node.name)
            case ex.Lexeme():
                shortest_match = self.find_shortest_match(node.item)
            case ex.Concatenation():
                shortest_match = _join_matches(
                    "", [self.compute_shortest_match(item, cache) for item in node.items]
                )
            case ex.Alternation():
                shortest_match = select_shortest(
                    [self.compute_shortest_match(item, cache) for item in node.items]
                )
            case ex.Repeat():
                item_match = self.compute_shortest_match(node.item, cache)
                shortest_match = (
                    item_match
                    and (item_match * min(node.min_count, MAX_MATCH_LENGTH // len(item_match) + 1))[
                        :MAX_MATCH_LENGTH
                    ]
                )
            case ex.UnorderedList():
                optional_matches = [
                    self.compute_shortest_match(item, cache)
                    for item in (*node.optional, node.extra)
                ]
                optional_matches.sort(
                    key=lambda text: MAX_MATCH_LENGTH + 1 if text is None else len(text)
                )
                member_matches = [
                    self.compute_shortest_match(item, cache) for item in node.required
                ] + optional_matches[: node.min_count]
                separator = self.compute_shortest_match(node.separator, cache) or ""
                shortest_match = _join_matches(
                    separator, ["", *member_matches] if node.is_started else member_matches
                )
            case _:
                shortest_match = self._search_shortest_match(node)
        cache[node] = shortest_match
        return shortest_match

    def _search_shortest_match(self, root: Expr) -> str | None:
        """Find a shortest match of an intersection or a complement, by A* over its derivatives."""
        for operand in root.children if isinstance(root, ex.Intersection) else ():
            candidate = (
                None if isinstance(operand, ex.Complement) else self.find_shortest_match(operand)
            )
            if (
                candidate
                and len(candidate) == self._estimate_min_length(root)
                and self.is_match(root, candidate)
            ):
                return candidate
        insertion_counter = count()
        queue = [(0, 0, next(insertion_counter), "", root)]
        visited = {root}
        while queue:
            *_, text, node = heapq.heappop(queue)
            if node.is_nullable:
                return text
            if len(visited) > _MAX_SEARCH_STATES:
                return UNKNOWN_MATCH
            representatives = charsets.from_characters(
                charsets.select_representatives(charset)
                for charset in self.get_character_classes(node)
            )
            for char in charsets.select_representatives(
                representatives, charsets.count_characters(representatives)
            ):
                derivative = self.compute_derivative(node, char)
                if derivative is not EMPTY_LANGUAGE and derivative not in visited:
                    visited.add(derivative)
                    estimated_length = len(text) + self._estimate_min_length(derivative)
                    heapq.heappush(
                        queue,
                        (
                            estimated_length,
                            -len(text),
                            next(insertion_counter),
                            text + char,
                            derivative,
                        ),
                    )
        return None

    def _estimate_min_length(self, node: Expr) -> int:
        """Return a lower bound on the length of a match of `node`."""
        if node.is_nullable:
            return 0
        if node not in self._min_lengths:
            child_lengths = [self._estimate_min_length(child) for child in node.children]
            match node:
                case ex.TextLiteral():
                    min_length = len(node.text)
                case ex.Concatenation():
                    min_length = sum(child_lengths)
                case ex.Alternation():
                    min_length = min(child_lengths, default=1)
                case ex.Intersection():
                    min_length = max(child_lengths)
                case ex.Repeat():
                    min_length = child_lengths[0] * node.min_count
                case _:
                    min_length = 1
            self._min_lengths[node] = min_length
        return self._min_lengths[node]


def _join_matches(separator: str, matches: Iterable[str | None]) -> str | None:
    """Join `matches` and truncate to `MAX_MATCH_LENGTH`. Return None if any of them is None."""
    joined_text = None
    for text in matches:
        if text is None:
            return None
        joined_text = (
            text if joined_text is None else (joined_text + separator + text)[:MAX_MATCH_LENGTH]
        )
    return joined_text or ""


def _iterate_list_transitions(node: ex.UnorderedList) -> Iterator[Expr]:
    if node.max_count == 0:
        return
    leading_separator = node.separator if node.is_started else EPSILON
    min_count = max(node.min_count - 1, 0)
    max_count = None if node.max_count is None else node.max_count - 1
    for member in (*node.required, *node.optional, node.extra):
        required = (item for item in node.required if item is not member)
        optional = (item for item in node.optional if item is not member)
        remainder = ex.create_unordered_list(
            required, optional, node.extra, node.separator, min_count, max_count, True
        )
        yield ex.create_sequence(leading_separator, member, remainder)
