"""The segments of unconstrained text: reasoning and a free-text answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from constrain.matchers.base import ActiveSegment, CompletionFailure, strip_partial_marker
from constrain.matchers.segments.base import (
    Segment,
    SegmentFactory,
    SegmentHistory,
    SegmentSpan,
    TokenMasks,
)
from constrain.matchers.segments.markup import BranchSegment


def _compute_free_text_masks(segment: Segment, markers: list[bytes]) -> TokenMasks:
    """Allow all text tokens, and mark those that may complete one of `markers` as unverified."""
    vocabulary = segment.history.vocabulary
    mask = vocabulary.matching(b".").copy()
    for name, token in vocabulary.special_token_of.items():
        mask[token] = segment.can_accept_special_token(name)
    last_bytes = bytes(sorted({marker[-1] for marker in markers}))
    return mask, vocabulary.matching(b".*[%s]" % re.escape(last_bytes)) if markers else None


@dataclass(frozen=True)
class ReasoningSegment(Segment):
    """Any text up to `end_marker`, which is forced after `remaining_token_count` tokens."""

    end_marker: bytes
    successor: SegmentFactory
    remaining_token_count: int | None
    direct_answer: Segment | None = None
    """The same input parsed as the answer, in case the model skips the reasoning."""
    partial_marker: bytes = b""
    """The suffix of the input that is a prefix of a marker."""
    triggers: Mapping[bytes, SegmentFactory] = field(default_factory=dict)
    """Additional markers that end the reasoning, mapped to their successors."""

    @property
    def _transitions(self) -> dict[bytes, SegmentFactory]:
        return {**self.triggers, self.end_marker: self.successor}

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        text = self.partial_marker + piece
        text_start = self.history.byte_count - len(self.partial_marker)
        transitions = self._transitions
        if matched_markers := [marker for marker in transitions if marker in text]:
            marker = min(matched_markers, key=text.index)
            reasoning_text, _, remainder = text.partition(marker)
            history = self.history.replace_span_end(text_start + len(reasoning_text))
            return (
                transitions[marker]
                .create_segment(history.skip_bytes(len(piece) - len(remainder)))
                .consume_bytes(remainder)
            )

        reasoning_text = strip_partial_marker(text, transitions)
        next_segment = replace(
            self,
            history=self.history.replace_span_end(text_start + len(reasoning_text)).skip_bytes(
                len(piece)
            ),
            remaining_token_count=self.remaining_token_count and self.remaining_token_count - 1,
            direct_answer=self.direct_answer and self.direct_answer.consume_bytes(piece),
            partial_marker=text[len(reasoning_text) :],
        )
        return (
            next_segment.force_end_marker()
            if next_segment.remaining_token_count == 0
            else next_segment
        )

    def force_end_marker(self) -> Segment:
        return BranchSegment(self.history, {self._remaining_end_marker: self.successor})

    @property
    def _remaining_end_marker(self) -> bytes:
        return self.end_marker.removeprefix(self.partial_marker)

    def can_accept_special_token(self, name: bytes) -> bool:
        return True

    def compute_token_masks(self) -> TokenMasks:
        return _compute_free_text_masks(self, list(self._transitions))

    def is_accepting(self) -> bool:
        return self.direct_answer is not None and self.direct_answer.is_accepting()

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        return self.successor.append_completion_suffix(self._remaining_end_marker, self.history)

    def get_spans(self, is_final: bool) -> tuple[SegmentSpan, ...]:
        if self.direct_answer is None or (is_final and not self.is_accepting()):
            return self.history.spans
        return self.direct_answer.get_spans(is_final)[: None if is_final else 1]


@dataclass(frozen=True)
class UnconstrainedSegment(Segment):
    """Any text up to the end of the output or up to a marker in `triggers`."""

    triggers: Mapping[bytes, SegmentFactory | None]
    """A mapping from each marker to its successor, or to None if the marker is forbidden."""
    partial_marker: bytes = b""

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        text = self.partial_marker + piece
        matched_markers = [marker for marker in self.triggers if marker in text]
        if not matched_markers:
            visible_text = strip_partial_marker(text, self.triggers)
            history = self._extend_visible_span(visible_text).skip_bytes(len(piece))
            return replace(self, history=history, partial_marker=text[len(visible_text) :])
        marker = min(matched_markers, key=text.index)
        successor = self.triggers[marker]
        if successor is None:
            return None
        visible_text, _, remainder = text.partition(marker)
        return successor.create_segment(
            self._extend_visible_span(visible_text).skip_bytes(len(piece) - len(remainder))
        ).consume_bytes(remainder)

    def _extend_visible_span(self, text: bytes) -> SegmentHistory:
        """Return the history with the last span extended over `text`.

        `text` starts with `partial_marker`. Trailing whitespace is excluded, because whitespace
        before a trigger is markup.
        """
        byte_count = len(text.rstrip())
        if not byte_count:
            return self.history
        return self.history.replace_span_end(
            self.history.byte_count - len(self.partial_marker) + byte_count
        )

    def can_accept_special_token(self, name: bytes) -> bool:
        marker_prefix = self.partial_marker + name
        return any(
            successor and marker.startswith(marker_prefix)
            for marker, successor in self.triggers.items()
        )

    def compute_token_masks(self) -> TokenMasks:
        return _compute_free_text_masks(self, list(self.triggers))

    def is_accepting(self) -> bool:
        return True

    def find_completion_suffix(self) -> bytes:
        return b""

    def get_spans(self, is_final: bool) -> tuple[SegmentSpan, ...]:
        return (
            self.history.replace_span_end(self.history.byte_count) if is_final else self.history
        ).spans

    def get_active_segment(self) -> ActiveSegment:
        return ActiveSegment("", self.history.spans[-1].start)

    @property
    def is_valid_if_truncated(self) -> bool:
        return True
