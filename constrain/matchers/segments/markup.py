"""The segments between the parts of a reply: markers, whitespace and the end of the output."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from constrain.matchers.argument_formats.interpretations import find_common_prefix
from constrain.matchers.base import ActiveSegment, CompletionFailure
from constrain.matchers.segments.base import (
    Segment,
    SegmentFactory,
    SegmentSpan,
    TokenMasks,
    merge_masks,
)

MAX_WHITESPACE_BYTES = 4
"""A higher limit gives the model more formatting freedom, but can waste more of its budget."""


@dataclass(frozen=True)
class EndSegment(Segment):
    def _consume_bytes(self, piece: bytes) -> Segment | None:
        return None

    def compute_token_masks(self) -> TokenMasks:
        return np.zeros(len(self.history.vocabulary), np.bool_), None

    def is_accepting(self) -> bool:
        return True

    def is_terminated(self) -> bool:
        return True

    def find_completion_suffix(self) -> bytes:
        return b""


@dataclass(frozen=True)
class TurnEndSegment(EndSegment):
    """Any text with which the model ends its turn. The output ends after its first token.

    Masking that text would force the model into an unintended tool call.
    """

    has_started: bool = False

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        return TurnEndSegment(self.history.skip_bytes(len(piece)), has_started=True)

    def can_accept_special_token(self, name: bytes) -> bool:
        return True

    def compute_token_masks(self) -> TokenMasks:
        vocabulary = self.history.vocabulary
        mask = vocabulary.matching(b".").copy()
        mask[list(vocabulary.special_token_of.values())] = True
        return mask, None

    def is_terminated(self) -> bool:
        return self.has_started


@dataclass(frozen=True)
class BranchSegment(Segment):
    """A choice between markers, resolved by longest match.

    `fallback` consumes the same input in parallel, until a marker matches or all markers fail.
    """

    transitions: Mapping[bytes, SegmentFactory]
    """A mapping from the unconsumed part of each marker to its successor."""
    fallback: Segment | None = None
    is_tool_name: bool = False

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        remaining_transitions = {
            marker[len(piece) :]: successor
            for marker, successor in self.transitions.items()
            if marker.startswith(piece) and marker != piece
        }
        if matched_marker := max(filter(piece.startswith, self.transitions), key=len, default=None):
            next_segment = self.transitions[matched_marker].create_segment(
                self.history.skip_bytes(len(matched_marker))
            )
            next_fallback = next_segment.consume_bytes(piece[len(matched_marker) :])
        else:
            next_fallback = self._advance_fallback(piece)
        if not remaining_transitions:
            return next_fallback
        return replace(
            self,
            history=self.history.skip_bytes(len(piece)),
            transitions=remaining_transitions,
            fallback=next_fallback,
        )

    def _advance_fallback(self, piece: bytes) -> Segment | None:
        if self.fallback is None:
            return None
        is_special = piece in self.history.vocabulary.special_token_of
        if is_special and not self.fallback.can_accept_special_token(piece):
            return None
        return self.fallback.consume_bytes(piece)

    def can_accept_special_token(self, name: bytes) -> bool:
        if any(marker.startswith(name) for marker in self.transitions):
            return True
        return self.fallback is not None and self.fallback.can_accept_special_token(name)

    def compute_token_masks(self) -> TokenMasks:
        vocabulary = self.history.vocabulary
        prefix_mask = np.zeros(len(vocabulary), np.bool_)
        extension_mask = np.zeros(len(vocabulary), np.bool_)
        for marker in self.transitions:
            extension_mask[vocabulary.starting_with(marker)] = True
            for size in range(1, len(marker) + 1):
                prefix = marker[:size]
                token = vocabulary.special_token_of.get(prefix, vocabulary.token_of.get(prefix))
                if token is not None:
                    prefix_mask[token] = True
        marker_masks = (prefix_mask | extension_mask, extension_mask & ~prefix_mask)
        return (
            marker_masks
            if self.fallback is None
            else merge_masks(marker_masks, self.fallback.compute_token_masks())
        )

    def is_accepting(self) -> bool:
        return self.fallback is not None and self.fallback.is_accepting()

    def compute_forced_bytes(self) -> bytes:
        if self.fallback is not None:
            return b""
        if len(self.transitions) > 1:
            return find_common_prefix(self.transitions)
        ((marker, successor),) = self.transitions.items()
        return marker + successor.create_segment(self.history).compute_forced_bytes()

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        if self.fallback is not None and isinstance(
            suffix := self.fallback.find_completion_suffix(), bytes
        ):
            return suffix
        results = [
            successor.append_completion_suffix(marker, self.history)
            for marker, successor in self.transitions.items()
        ]
        suffixes = [suffix for suffix in results if isinstance(suffix, bytes)]
        return min(suffixes, key=len, default=CompletionFailure.UNKNOWN)

    def get_spans(self, is_final: bool) -> tuple[SegmentSpan, ...]:
        if is_final and self.fallback is not None:
            return self.fallback.get_spans(is_final)
        return self.history.spans

    def get_active_segment(self) -> ActiveSegment | None:
        if self.fallback is not None:
            return self.fallback.get_active_segment()
        if self.is_tool_name and not self.compute_forced_bytes():
            return ActiveSegment(
                f"/tool_calls/{self.history.call_count}/name", self.history.byte_count
            )
        return None

    @property
    def is_valid_if_truncated(self) -> bool:
        return self.fallback is not None and self.fallback.is_valid_if_truncated


@dataclass(frozen=True)
class WhitespaceSegment(Segment):
    """Up to `remaining_byte_count` of `allowed_bytes`. `successor` must not start with one."""

    successor: SegmentFactory
    allowed_bytes: bytes = b"\n "
    remaining_byte_count: int = MAX_WHITESPACE_BYTES

    @functools.cached_property
    def _next_segment(self) -> Segment:
        return self.successor.create_segment(self.history)

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        skipped_byte_count = min(
            len(piece) - len(piece.lstrip(self.allowed_bytes)), self.remaining_byte_count
        )
        if not skipped_byte_count:
            return self._next_segment.consume_bytes(piece)
        history = self.history.skip_bytes(skipped_byte_count)
        if skipped_byte_count == len(piece) and skipped_byte_count < self.remaining_byte_count:
            return replace(
                self,
                history=history,
                remaining_byte_count=self.remaining_byte_count - skipped_byte_count,
            )
        return self.successor.create_segment(history).consume_bytes(piece[skipped_byte_count:])

    def can_accept_special_token(self, name: bytes) -> bool:
        return self._next_segment.can_accept_special_token(name)

    def compute_token_masks(self) -> TokenMasks:
        whitespace_mask = self.history.vocabulary.matching(b"[%s]" % self.allowed_bytes)
        mask, unverified_mask = self._next_segment.compute_token_masks()
        return (
            mask | whitespace_mask,
            whitespace_mask if unverified_mask is None else whitespace_mask | unverified_mask,
        )

    def is_accepting(self) -> bool:
        return self._next_segment.is_accepting()

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        return self.successor.append_completion_suffix(b"", self.history)

    def get_spans(self, is_final: bool) -> tuple[SegmentSpan, ...]:
        return self._next_segment.get_spans(is_final)

    def get_active_segment(self) -> ActiveSegment | None:
        return self._next_segment.get_active_segment()

    @property
    def is_valid_if_truncated(self) -> bool:
        return self._next_segment.is_valid_if_truncated


END_SEGMENT_FACTORY = SegmentFactory(EndSegment)


def prepend_marker(marker: str, successor: SegmentFactory) -> SegmentFactory:
    """Return a factory that requires `marker` before `successor`."""
    return (
        SegmentFactory(lambda history: BranchSegment(history, {marker.encode(): successor}))
        if marker
        else successor
    )


def prepend_whitespace(
    successor: SegmentFactory,
    allowed_bytes: bytes = b"\n ",
    max_byte_count: int = MAX_WHITESPACE_BYTES,
) -> SegmentFactory:
    """Return a factory that skips up to `max_byte_count` of `allowed_bytes` before `successor`."""
    return (
        SegmentFactory(
            lambda history: WhitespaceSegment(history, successor, allowed_bytes, max_byte_count)
        )
        if allowed_bytes
        else successor
    )
