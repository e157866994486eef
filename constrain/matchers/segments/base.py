"""The `Segment` interface. Segments are immutable: consuming bytes returns the next segment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from constrain.matchers.base import ActiveSegment, CompletionFailure
from constrain.matchers.vocabulary import TokenMask, Vocabulary

type SegmentKind = Literal["reasoning", "answer", "call", "unparsed call"]
type TokenMasks = tuple[TokenMask, TokenMask | None]


class SegmentSpan(NamedTuple):
    """The byte range of one part of the output. For a tool call, the range of its arguments."""

    kind: SegmentKind
    start: int
    end: int
    tool_name: str = ""
    json_text: bytes | None = None
    """The JSON equivalent of arguments in an `ArgumentFormat`."""


class SegmentHistory(NamedTuple):
    """The output before a segment: its length in bytes and the spans of its parts."""

    vocabulary: Vocabulary
    byte_count: int = 0
    spans: tuple[SegmentSpan, ...] = ()

    def start_span(self, kind: SegmentKind, tool_name: str = "") -> SegmentHistory:
        return self._replace(
            spans=(*self.spans, SegmentSpan(kind, self.byte_count, self.byte_count, tool_name))
        )

    def skip_bytes(self, byte_count: int) -> SegmentHistory:
        """Return the history after `byte_count` bytes that belong to no span."""
        return self._replace(byte_count=self.byte_count + byte_count)

    def replace_span_end(self, end: int) -> SegmentHistory:
        return self._replace(spans=(*self.spans[:-1], self.spans[-1]._replace(end=end)))

    def append_json(self, json_fragment: bytes) -> SegmentHistory:
        *previous_spans, last_span = self.spans
        json_text = (last_span.json_text or b"") + json_fragment
        return self._replace(spans=(*previous_spans, last_span._replace(json_text=json_text)))

    def extend_span(self, byte_count: int) -> SegmentHistory:
        """Return the history after `byte_count` more bytes of the last span."""
        return self.skip_bytes(byte_count).replace_span_end(self.byte_count + byte_count)

    @property
    def call_count(self) -> int:
        return sum(span.kind == "call" for span in self.spans)


@dataclass(frozen=True)
class Segment(ABC):
    """An immutable parser state. Methods shared with `Matcher` have the same semantics."""

    history: SegmentHistory

    def consume_bytes(self, piece: bytes) -> Segment | None:
        """Return the segment after `piece`, or None if `piece` is not allowed."""
        return self._consume_bytes(piece) if piece else self

    @abstractmethod
    def _consume_bytes(self, piece: bytes) -> Segment | None: ...

    def can_accept_bytes(self, piece: bytes) -> bool:
        return self.consume_bytes(piece) is not None

    def can_accept_special_token(self, name: bytes) -> bool:
        """Return True if the special token `name` is allowed next."""
        return False

    @abstractmethod
    def compute_token_masks(self) -> TokenMasks: ...

    def is_accepting(self) -> bool:
        return False

    def is_terminated(self) -> bool:
        return False

    def compute_forced_token(self) -> int | None:
        return None

    def compute_forced_bytes(self) -> bytes:
        """Return the bytes that must follow, including those of subsequent segments."""
        return b""

    @abstractmethod
    def find_completion_suffix(self) -> bytes | CompletionFailure: ...

    def find_suffix_after_piece(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        """Implement `Matcher.find_completion_suffix` for this segment."""
        next_segment = self.consume_bytes(piece)
        return (
            CompletionFailure.IMPOSSIBLE
            if next_segment is None
            else next_segment.find_completion_suffix()
        )

    def get_spans(self, is_final: bool) -> tuple[SegmentSpan, ...]:
        return self.history.spans

    def get_active_segment(self) -> ActiveSegment | None:
        return None

    @property
    def is_valid_if_truncated(self) -> bool:
        return False


class SegmentFactory:
    """A lazy constructor for the successor of a segment."""

    def __init__(self, create_segment: Callable[[SegmentHistory], Segment]) -> None:
        self.create_segment = create_segment
        self._cached_suffix: bytes | CompletionFailure | None = None

    def append_completion_suffix(
        self, prefix: bytes | CompletionFailure, history: SegmentHistory
    ) -> bytes | CompletionFailure:
        """Return `prefix`, which leads to this factory's segment, plus that segment's suffix."""
        if isinstance(prefix, CompletionFailure):
            return prefix
        if self._cached_suffix is None:
            self._cached_suffix = self.create_segment(history).find_completion_suffix()
        return (
            self._cached_suffix
            if isinstance(self._cached_suffix, CompletionFailure)
            else prefix + self._cached_suffix
        )


def merge_masks(first: TokenMasks, second: TokenMasks) -> TokenMasks:
    """Return the union of two mask pairs. A token that either pair verifies is verified."""
    mask = first[0] | second[0]
    unverified_mask = mask.copy()
    for input_mask, input_unverified_mask in (first, second):
        unverified_mask &= (
            ~input_mask if input_unverified_mask is None else ~input_mask | input_unverified_mask
        )
    return mask, unverified_mask
