"""An adapter from a chain of segments to the `Matcher` interface."""

import re

import numpy as np

from constrain.matchers.base import (
    ActiveSegment,
    CompletionFailure,
    Matcher,
    OutputParts,
    RawToolCall,
)
from constrain.matchers.segments.base import Segment, TokenMasks
from constrain.matchers.segments.constrained import AnswerSegment, JsonArgumentsSegment
from constrain.matchers.segments.unconstrained import ReasoningSegment


class SegmentMatcher(Matcher):
    """A matcher over segments. Special token names in `markup_texts` denote those tokens."""

    def __init__(self, first_segment: Segment, markup_texts: list[str]) -> None:
        self.vocabulary = first_segment.history.vocabulary
        self._segment = first_segment
        all_markup = "\0".join(markup_texts).encode()
        special_token_names = [
            name for name in self.vocabulary.special_token_of if name in all_markup
        ]
        self._special_token_pattern = re.compile(
            b"(%s)" % (b"|".join(map(re.escape, special_token_names)) or b"(?!)")
        )

    def compute_token_masks(self) -> TokenMasks:
        token = self.compute_forced_token()
        if token is None:
            return self._segment.compute_token_masks()
        mask = np.zeros(len(self.vocabulary), np.bool_)
        mask[token] = True
        return mask, mask.copy()

    @property
    def inner_matcher(self) -> Matcher | None:
        return (
            self._segment.matcher
            if isinstance(self._segment, AnswerSegment | JsonArgumentsSegment)
            else None
        )

    def can_accept_bytes(self, piece: bytes) -> bool:
        return self._segment.can_accept_bytes(piece)

    def accept_bytes(self, piece: bytes) -> None:
        next_segment = self._segment.consume_bytes(piece)
        assert next_segment is not None
        self._segment = next_segment

    def is_accepting(self) -> bool:
        return self._segment.is_accepting()

    def is_terminated(self) -> bool:
        return self._segment.is_terminated()

    def compute_forced_token(self) -> int | None:
        forced_bytes = self._segment.compute_forced_bytes()
        if not forced_bytes:
            return self._segment.compute_forced_token()
        tokens = self.tokenize_bytes(forced_bytes)
        if tokens and self.get_token_piece(tokens[0]) is None:
            # The special token's name occurs inside a value here, so tokenize it as text.
            tokens = self.vocabulary.spell(forced_bytes)
        if not tokens or (len(tokens) == 1 and self._can_merge_with_next_text(forced_bytes)):
            return None
        return tokens[0]

    def _can_merge_with_next_text(self, piece: bytes) -> bool:
        """Return True if a longer token could cover forced `piece` and the text after it."""
        next_segment = self._segment.consume_bytes(piece)
        if (
            piece in self.vocabulary.special_token_of
            or next_segment is None
            or next_segment.is_terminated()
        ):
            return False
        return len(self.vocabulary.starting_with(piece)) > 1

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        return self._segment.find_suffix_after_piece(piece, remaining_token_count, previous_suffix)

    def tokenize_bytes(self, data: bytes) -> tuple[int, ...] | None:
        tokens: list[int] = []
        for index, part in enumerate(self._special_token_pattern.split(data)):
            is_special_token = index % 2 == 1
            if is_special_token:
                tokens.append(self.vocabulary.special_token_of[part])
            elif (part_tokens := self.vocabulary.spell(part)) is not None:
                tokens += part_tokens
            else:
                return None
        return tuple(tokens)

    def get_token_piece(self, token: int) -> bytes | None:
        if token not in self.vocabulary.special_tokens:
            return super().get_token_piece(token)
        name = self.vocabulary.pieces[token]
        return name if name and self._segment.can_accept_special_token(name) else None

    def split_output(self, data: bytes, is_final: bool) -> OutputParts:
        texts_by_kind = {}
        calls = []
        for kind, start, end, tool_name, json_text in self._segment.get_spans(is_final):
            # A stop string may have truncated `data` before this span.
            if start > len(data):
                break
            if json_text is not None:
                calls.append(RawToolCall(tool_name, json_text, data[start:end]))
            elif kind == "call":
                calls.append(RawToolCall(tool_name, data[start:end]))
            else:
                texts_by_kind[kind] = data[start:end]
        return OutputParts(
            texts_by_kind.get("reasoning"),
            texts_by_kind.get("answer"),
            tuple(calls),
            texts_by_kind.get("unparsed call"),
        )

    def get_active_segment(self) -> ActiveSegment | None:
        return self._segment.get_active_segment()

    @property
    def is_valid_if_truncated(self) -> bool:
        return self._segment.is_valid_if_truncated

    @property
    def is_reasoning(self) -> bool:
        return isinstance(self._segment, ReasoningSegment)

    def force_reasoning_end(self) -> None:
        assert isinstance(self._segment, ReasoningSegment)
        self._segment = self._segment.force_end_marker()
