"""The matcher that combines a grammar's mask with schema checks that a grammar cannot express."""

from typing import Self

from constrain.compiler.json_schema.codegen.compiler import CompiledSchema
from constrain.compiler.json_schema.incremental_validator import (
    IncrementalValidator,
    ValueRejection,
)
from constrain.matchers.base import CompletionFailure, Matcher
from constrain.matchers.completion.suffixes import (
    ParserPosition,
    is_scalar_dead_end,
    iterate_reusable_suffixes,
    search_valid_suffix,
)
from constrain.matchers.llguidance_matcher import LLGuidanceMatcher
from constrain.matchers.vocabulary import TokenBitmask, TokenMask

_AMPLE_TOKEN_MARGIN = 48
_MAX_FAILURES_BEFORE_BACKOFF = 3
_MAX_BACKOFF_BYTES = 128
"""The longest backoff in output bytes. It hides dead ends beyond the current value."""
# Outside a string, any token can end a value unless it is all digits or only opens a string.
_VALUE_END_PATTERN = rb'(?!\s*"[^"]*\Z|[0-9]+\Z)'


def _is_complete(parser_position: ParserPosition | None) -> bool:
    return parser_position is not None and parser_position.find_completion_suffix() == b""


class ValidatingMatcher(Matcher):
    """A JSON matcher that verifies tokens of `grammar_matcher` with an `IncrementalValidator`."""

    def __init__(self, grammar_matcher: LLGuidanceMatcher, schema: CompiledSchema) -> None:
        self.vocabulary = grammar_matcher.vocabulary
        self._grammar_matcher = grammar_matcher
        self._validator = IncrementalValidator(schema)
        self._failed_search_count = 0
        self._backoff_end_offset = 0

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        get_pattern_mask = self.vocabulary.matching
        quote_count, bracket_count = self._validator.get_rejection_thresholds()
        if self._grammar_matcher.is_overapproximated:
            unverified_mask = get_pattern_mask(
                rb'[^"]*"' if self._validator.is_in_string_value else b"."
            )
        elif bracket_count == 0:
            unverified_mask = get_pattern_mask(
                rb'[^"]*"' if self._validator.is_in_string else _VALUE_END_PATTERN
            )
        else:
            bracket_pattern = (
                rb"|(?:[^\]}]*[\]}]){%d}" % min(bracket_count, 6) if bracket_count else b""
            )
            unverified_mask = get_pattern_mask(rb'(?:[^"]*"){%d}' % quote_count + bracket_pattern)
        return self._grammar_matcher.compute_token_masks()[0], unverified_mask

    def compute_bitmask(self) -> TokenBitmask:
        return self._grammar_matcher.compute_bitmask()

    @property
    def inner_matcher(self) -> Matcher:
        return self._grammar_matcher

    def can_accept_bytes(self, piece: bytes) -> bool:
        if not self._grammar_matcher.can_accept_bytes(piece) or isinstance(
            self._validator.feed_piece(piece), ValueRejection
        ):
            return False
        return (
            not self._grammar_matcher.is_overapproximated
            or self._grammar_matcher.compute_position(piece) is not None
        )

    def accept_bytes(self, piece: bytes) -> None:
        validator = self._validator.feed_piece(piece)
        assert isinstance(validator, IncrementalValidator)
        self._grammar_matcher.accept_bytes(piece)
        self._validator = validator

    def is_accepting(self) -> bool:
        return (
            self._grammar_matcher.is_accepting() and self._validator.validate_completion() is None
        )

    def is_terminated(self) -> bool:
        return self._grammar_matcher.is_terminated()

    def compute_forced_token(self) -> int | None:
        return self._grammar_matcher.compute_forced_token()

    def compute_forced_bytes(self) -> bytes:
        return self._grammar_matcher.compute_forced_bytes()

    def fork(self) -> Self:
        clone: Self = super().fork()
        clone._grammar_matcher = self._grammar_matcher.fork()
        return clone

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        parser_position = self._grammar_matcher.compute_position(piece)
        validator = None if parser_position is None else self._validator.feed_piece(piece)
        if parser_position is None or not isinstance(validator, IncrementalValidator):
            return CompletionFailure.IMPOSSIBLE
        shortest_suffix = parser_position.find_completion_suffix()
        if not isinstance(shortest_suffix, bytes):
            return shortest_suffix
        has_ample_budget = remaining_token_count > 2 * len(shortest_suffix) + _AMPLE_TOKEN_MARGIN
        if has_ample_budget and not validator.is_in_checked_value:
            return shortest_suffix
        if is_scalar_dead_end(parser_position, validator):
            return CompletionFailure.IMPOSSIBLE
        is_backing_off = len(validator.text) < self._backoff_end_offset
        if has_ample_budget and is_backing_off:
            return shortest_suffix
        for suffix in (shortest_suffix, *iterate_reusable_suffixes(previous_suffix, piece)):
            # Parsing a long suffix is slow, and the shortest suffix already comes from the grammar.
            is_in_grammar = suffix is shortest_suffix or _is_complete(
                parser_position.consume_bytes(suffix)
            )
            if is_in_grammar and validator.validate_completion(suffix) is None:
                self._failed_search_count = 0
                return suffix
        if is_backing_off:
            return CompletionFailure.DEFERRED
        search_result = search_valid_suffix(
            parser_position, validator, max_attempts=12 if has_ample_budget and piece else 120
        )
        self._record_search_result(has_failed=search_result is CompletionFailure.UNKNOWN)
        if search_result is not CompletionFailure.UNKNOWN:
            return search_result
        return shortest_suffix if has_ample_budget else CompletionFailure.DEFERRED

    def _record_search_result(self, has_failed: bool) -> None:
        """Back off exponentially after consecutive inconclusive searches, which are the slowest."""
        self._failed_search_count = self._failed_search_count + 1 if has_failed else 0
        if self._failed_search_count > _MAX_FAILURES_BEFORE_BACKOFF:
            backoff_byte_count = min(
                4 << (self._failed_search_count - _MAX_FAILURES_BEFORE_BACKOFF), _MAX_BACKOFF_BYTES
            )
            self._backoff_end_offset = len(self._validator.text) + backoff_byte_count
