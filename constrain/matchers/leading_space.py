"""Support for a leading space that is not part of the constrained text."""

from typing import Self

from constrain.matchers.base import CompletionFailure, Matcher
from constrain.matchers.vocabulary import TokenMask


class _LeadingSpaceMatcher(Matcher):
    """A matcher that skips one optional leading space and delegates the rest."""

    def __init__(self, inner_matcher: Matcher) -> None:
        self.vocabulary = inner_matcher.vocabulary
        self._inner_matcher = inner_matcher
        self.has_dead_ends = inner_matcher.has_dead_ends
        self._has_started = False
        self._skipped_byte_count = 0

    def _strip_leading_space(self, piece: bytes) -> bytes:
        return piece if self._has_started else piece.removeprefix(b" ")

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        mask, unverified_mask = self._inner_matcher.compute_token_masks()
        if self._has_started:
            return mask, unverified_mask
        space_mask = self.vocabulary.matching(b" ")
        return (
            mask | space_mask,
            space_mask if unverified_mask is None else space_mask | unverified_mask,
        )

    @property
    def inner_matcher(self) -> Matcher:
        return self._inner_matcher

    def can_accept_bytes(self, piece: bytes) -> bool:
        inner_piece = self._strip_leading_space(piece)
        return not inner_piece or self._inner_matcher.can_accept_bytes(inner_piece)

    def accept_bytes(self, piece: bytes) -> None:
        inner_piece = self._strip_leading_space(piece)
        self._skipped_byte_count += len(piece) - len(inner_piece)
        self._has_started |= bool(piece)
        self._inner_matcher.accept_bytes(inner_piece)

    def is_accepting(self) -> bool:
        return self._inner_matcher.is_accepting()

    def is_terminated(self) -> bool:
        return self._has_started and self._inner_matcher.is_terminated()

    def compute_forced_token(self) -> int | None:
        return self._inner_matcher.compute_forced_token() if self._has_started else None

    def fork(self) -> Self:
        clone: Self = super().fork()
        clone._inner_matcher = self._inner_matcher.fork()
        return clone

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        suffix = self._inner_matcher.find_completion_suffix(
            self._strip_leading_space(piece), remaining_token_count, previous_suffix
        )
        is_at_start = not self._has_started and not piece
        if is_at_start and isinstance(suffix, bytes) and suffix.startswith(b" "):
            # Add a space to skip, so that the suffix keeps its leading space.
            return b" " + suffix
        return suffix

    @property
    def answer_start(self) -> int:
        return self._skipped_byte_count + self._inner_matcher.answer_start


def allow_sentencepiece_space(inner_matcher: Matcher) -> Matcher:
    """Wrap `inner_matcher` to allow the leading space of a SentencePiece vocabulary."""
    leading_space_mode = inner_matcher.vocabulary.leading_space
    if leading_space_mode is None:
        return inner_matcher
    return (
        allow_leading_space(inner_matcher)
        if leading_space_mode == "kept"
        else _LeadingSpaceMatcher(inner_matcher)
    )


def allow_leading_space(inner_matcher: Matcher) -> Matcher:
    """Wrap `inner_matcher` to skip a leading space, unless it accepts one as text."""
    return (
        inner_matcher
        if inner_matcher.can_accept_bytes(b" ")
        else _LeadingSpaceMatcher(inner_matcher)
    )
