"""An Earley recognizer that computes the shortest completion of a prefix.

llguidance reports which tokens are allowed next, but not the distance to an accepting state.
Earley sets are immutable and interned, so a repeated transition costs one dictionary lookup.
"""

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.derivatives import (
    MAX_MATCH_LENGTH,
    DerivativeCache,
    select_shortest,
)
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar

_MAX_CACHE_ENTRIES = 50_000

# The unmatched remainder of a rule, the rule's name, and the set in which the rule started.
type _EarleyItem = tuple[Expr, str, EarleySet | None]


class EarleyRecognizer:
    """Creates and interns the Earley sets of one grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._reset_caches()

    def _reset_caches(self) -> None:
        self.derivatives = DerivativeCache(self.grammar.shortest_match_by_rule)
        self._set_by_kernel: dict[frozenset[_EarleyItem], EarleySet] = {}

    def get_initial_set(self) -> EarleySet:
        """Return the set for the empty prefix, first resetting the caches if they are too large."""
        if len(self.derivatives) + len(self._set_by_kernel) > _MAX_CACHE_ENTRIES:
            self._reset_caches()
        return self.get_or_create_set(frozenset([(ex.create_reference(START_RULE), "", None)]))

    def get_or_create_set(self, kernel: frozenset[_EarleyItem]) -> EarleySet:
        earley_set = self._set_by_kernel.get(kernel)
        if earley_set is None:
            earley_set = self._set_by_kernel[kernel] = EarleySet(self, kernel)
        return earley_set


class EarleySet:
    """The parser state after a prefix. `completion_suffix` is a shortest text that completes it."""

    __slots__ = (
        "_items",
        "_recognizer",
        "_transitions",
        "callers",
        "completion_suffix",
        "suffix_by_rule",
    )

    def __init__(self, recognizer: EarleyRecognizer, kernel: frozenset[_EarleyItem]) -> None:
        self._recognizer = recognizer
        self._transitions: dict[str, EarleySet | None] = {}
        self.callers: dict[str, list[_EarleyItem]] = {}
        self.suffix_by_rule: dict[str, str] = {}
        self._items = self._compute_closure(kernel)
        self._compute_rule_suffixes()
        self.completion_suffix = select_shortest(self._find_completion(item) for item in kernel)

    def _compute_closure(self, kernel: frozenset[_EarleyItem]) -> list[_EarleyItem]:
        """Return `kernel` closed under prediction and completion, and populate `callers`."""
        grammar = self._recognizer.grammar
        derivatives = self._recognizer.derivatives
        items = list(kernel)
        visited = set(kernel)
        for remainder, rule_name, origin in items:
            new_items: list[_EarleyItem] = []
            if remainder.is_nullable and origin is not None and origin is not self:
                new_items += origin.callers[rule_name]
            for symbol in derivatives.get_first_set(remainder):
                if isinstance(symbol, ex.RuleReference):
                    caller = (derivatives.compute_derivative(remainder, symbol), rule_name, origin)
                    self.callers.setdefault(symbol.name, []).append(caller)
                    new_items.append((grammar.rules[symbol.name], symbol.name, self))
                    if grammar.shortest_match_by_rule[symbol.name] == "":
                        new_items.append(caller)
            for item in new_items:
                if item not in visited:
                    visited.add(item)
                    items.append(item)
        return items

    def _compute_rule_suffixes(self) -> None:
        """Store the shortest text that must follow each rule that starts in this set."""
        has_changed = True
        while has_changed:
            has_changed = False
            for rule_name, callers in self.callers.items():
                suffix = select_shortest(map(self._find_completion, callers))
                best_suffix = self.suffix_by_rule.get(rule_name)
                if suffix is not None and (best_suffix is None or len(suffix) < len(best_suffix)):
                    self.suffix_by_rule[rule_name] = suffix
                    has_changed = True

    def _find_completion(self, item: _EarleyItem) -> str | None:
        """Return a shortest text that completes `item` and its callers, or None if unknown."""
        remainder, rule_name, origin = item
        rule_suffix = self._recognizer.derivatives.find_shortest_match(remainder)
        caller_suffix = "" if origin is None else origin.suffix_by_rule.get(rule_name)
        return (
            None
            if rule_suffix is None or caller_suffix is None
            else (rule_suffix + caller_suffix)[:MAX_MATCH_LENGTH]
        )

    def scan_character(self, char: str) -> EarleySet | None:
        """Return the set after `char`, or None if the grammar rejects `char`."""
        if char not in self._transitions:
            compute_derivative = self._recognizer.derivatives.compute_derivative
            advanced_items = (
                (compute_derivative(remainder, char), rule_name, origin)
                for remainder, rule_name, origin in self._items
            )
            kernel = frozenset(item for item in advanced_items if item[0] is not EMPTY_LANGUAGE)
            self._transitions[char] = self._recognizer.get_or_create_set(kernel) if kernel else None
        return self._transitions[char]

    def scan_text(self, text: str) -> EarleySet | None:
        """Return the set after `text`, or None if the grammar rejects `text`."""
        current_set = self
        for char in text:
            next_set = current_set.scan_character(char)
            if next_set is None:
                return None
            current_set = next_set
        return current_set

    def get_character_classes(self) -> list[CharSet]:
        """Return the equivalence classes of characters that lead to the same next set."""
        return self._recognizer.derivatives.get_character_classes(
            *(remainder for remainder, _, _ in self._items)
        )
