"""The segments that wrap a constraint's matcher: the answer and JSON tool call arguments."""

from dataclasses import dataclass, replace

from constrain.matchers.base import ActiveSegment, CompletionFailure, Matcher
from constrain.matchers.segments.base import Segment, SegmentFactory, TokenMasks, merge_masks


def _fork_and_advance(matcher: Matcher, piece: bytes) -> Matcher:
    next_matcher = matcher.fork()
    next_matcher.accept_bytes(piece)
    return next_matcher


@dataclass(frozen=True)
class AnswerSegment(Segment):
    """A constrained answer, which extends to the end of the output."""

    matcher: Matcher

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        if not self.can_accept_bytes(piece):
            return None
        return AnswerSegment(
            self.history.extend_span(len(piece)), _fork_and_advance(self.matcher, piece)
        )

    def can_accept_bytes(self, piece: bytes) -> bool:
        return self.matcher.can_accept_bytes(piece)

    def compute_token_masks(self) -> TokenMasks:
        return self.matcher.compute_token_masks()

    def is_accepting(self) -> bool:
        return self.matcher.is_accepting()

    def is_terminated(self) -> bool:
        return self.matcher.is_terminated()

    def compute_forced_token(self) -> int | None:
        return self.matcher.compute_forced_token()

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        return self.matcher.find_completion_suffix(b"", 0, None)

    def find_suffix_after_piece(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        return self.matcher.find_completion_suffix(piece, remaining_token_count, previous_suffix)

    def get_active_segment(self) -> ActiveSegment:
        return ActiveSegment("", self.history.spans[-1].start)


@dataclass(frozen=True)
class JsonArgumentsSegment(Segment):
    """A JSON object. The token that contains its closing brace can extend into `successor`."""

    matcher: Matcher
    successor: SegmentFactory

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        byte_count = len(piece)
        while byte_count and not self.matcher.can_accept_bytes(piece[:byte_count]):
            byte_count = piece.rfind(b"}", 0, byte_count - 1) + 1
        if not byte_count:
            return None
        next_matcher = _fork_and_advance(self.matcher, piece[:byte_count])
        history = self.history.extend_span(byte_count)
        if next_matcher.is_accepting():
            return self.successor.create_segment(history).consume_bytes(piece[byte_count:])
        return (
            replace(self, history=history, matcher=next_matcher)
            if byte_count == len(piece)
            else None
        )

    def can_accept_bytes(self, piece: bytes) -> bool:
        return self.matcher.can_accept_bytes(piece) or super().can_accept_bytes(piece)

    def compute_token_masks(self) -> TokenMasks:
        brace_crossing_mask = self.history.vocabulary.matching(rb".*\}.")
        return merge_masks(
            self.matcher.compute_token_masks(), (brace_crossing_mask, brace_crossing_mask)
        )

    def compute_forced_bytes(self) -> bytes:
        forced_bytes = self.matcher.compute_forced_bytes()
        next_segment = self.consume_bytes(forced_bytes) if forced_bytes else None
        if next_segment is None:
            return b""
        return (
            forced_bytes
            if isinstance(next_segment, JsonArgumentsSegment)
            else forced_bytes + next_segment.compute_forced_bytes()
        )

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        return self.find_suffix_after_piece(b"", 0, None)

    def find_suffix_after_piece(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        if not self.matcher.can_accept_bytes(piece):
            return super().find_suffix_after_piece(piece, remaining_token_count, previous_suffix)
        successor_suffix = self.successor.append_completion_suffix(b"", self.history)
        assert isinstance(successor_suffix, bytes)
        previous_arguments_suffix = previous_suffix and previous_suffix.removesuffix(
            successor_suffix
        )
        return self.successor.append_completion_suffix(
            self.matcher.find_completion_suffix(
                piece, remaining_token_count - len(successor_suffix), previous_arguments_suffix
            ),
            self.history,
        )

    def get_active_segment(self) -> ActiveSegment:
        pointer = f"/tool_calls/{self.history.call_count - 1}/arguments"
        return ActiveSegment(pointer, self.history.spans[-1].start)
