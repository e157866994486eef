"""The segment for tool call arguments in an `ArgumentFormat`, constrained through their JSON."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from constrain.matchers.argument_formats.argument_format import ArgumentFormat
from constrain.matchers.argument_formats.frames import MarkupFrame
from constrain.matchers.argument_formats.interpretations import (
    ArgumentInterpretation,
    advance_interpretations,
    create_initial_interpretations,
    find_common_prefix,
    prune_interpretations,
    serialize_completion_suffix,
)
from constrain.matchers.base import ActiveSegment, CompletionFailure, Matcher
from constrain.matchers.segments.base import Segment, SegmentFactory, SegmentHistory, TokenMasks

_FREE_TEXT_PROBE_BYTES = (b"a", b"Z", b"7", b" ")


def create_formatted_arguments_segment(
    history: SegmentHistory,
    argument_format: ArgumentFormat,
    matcher: Matcher,
    successor: SegmentFactory,
) -> Segment:
    initial_segment = FormattedArgumentsSegment(history, matcher, (), successor)
    return initial_segment.replace_interpretations(
        history,
        prune_interpretations(
            create_initial_interpretations(argument_format), matcher.can_accept_bytes
        ),
    )


@dataclass(frozen=True)
class FormattedArgumentsSegment(Segment):
    """Non-JSON arguments, which are converted to JSON incrementally for `matcher`."""

    matcher: Matcher
    """The JSON matcher, advanced by the common prefix of all interpretations."""
    interpretations: tuple[ArgumentInterpretation, ...]
    """The interpretations, each with the JSON that it has emitted beyond the common prefix."""
    successor: SegmentFactory

    def replace_interpretations(
        self, history: SegmentHistory, interpretations: list[ArgumentInterpretation]
    ) -> FormattedArgumentsSegment:
        """Return a copy with `interpretations`, whose common JSON prefix the matcher consumes."""
        common_json = find_common_prefix(
            interpretation.json_text for interpretation in interpretations
        )
        matcher = self.matcher
        if common_json:
            matcher = matcher.fork()
            matcher.accept_bytes(common_json)
        remainders = tuple(
            ArgumentInterpretation(
                interpretation.json_text[len(common_json) :], interpretation.stack
            )
            for interpretation in interpretations
        )
        return replace(
            self,
            history=history.append_json(common_json),
            matcher=matcher,
            interpretations=remainders,
        )

    def _parse_piece(self, piece: bytes) -> tuple[list[ArgumentInterpretation], int]:
        """Return the interpretations after `piece`, and how many of its bytes are arguments."""
        is_valid = functools.cache(self.matcher.can_accept_bytes)
        interpretations = list(self.interpretations)
        for byte_count, byte in enumerate(piece, 1):
            interpretations = advance_interpretations(interpretations, byte)
            # One check of the common prefix rejects most forbidden bytes.
            if not interpretations or not is_valid(
                find_common_prefix(interpretation.json_text for interpretation in interpretations)
            ):
                return [], byte_count
            if completed := [
                interpretation
                for interpretation in interpretations
                if not interpretation.stack and is_valid(interpretation.json_text)
            ]:
                return completed[:1], byte_count
        return prune_interpretations(interpretations, is_valid), len(piece)

    def _consume_bytes(self, piece: bytes) -> Segment | None:
        interpretations, byte_count = self._parse_piece(piece)
        if not interpretations:
            return None
        history = self.history.extend_span(byte_count)
        if not interpretations[0].stack:
            return self.successor.create_segment(
                history.append_json(interpretations[0].json_text)
            ).consume_bytes(piece[byte_count:])
        return self.replace_interpretations(history, interpretations)

    def can_accept_bytes(self, piece: bytes) -> bool:
        interpretations, byte_count = self._parse_piece(piece)
        return bool(interpretations) and (
            byte_count == len(piece) or super().can_accept_bytes(piece)
        )

    def _list_expected_markup(self) -> list[bytes]:
        top_frames = (interpretation.stack[0] for interpretation in self.interpretations)
        return [frame.text for frame in top_frames if isinstance(frame, MarkupFrame)]

    def can_accept_special_token(self, name: bytes) -> bool:
        return any(markup.startswith(name) for markup in self._list_expected_markup())

    def compute_token_masks(self) -> TokenMasks:
        """Mask tokens by first byte and mark all as unverified: llguidance sees only the JSON."""
        vocabulary = self.history.vocabulary
        if all(map(self.can_accept_bytes, _FREE_TEXT_PROBE_BYTES)):
            mask = vocabulary.matching(b".").copy()
        else:
            is_allowed = [self.can_accept_bytes(bytes([byte])) for byte in range(256)]
            mask = np.array(is_allowed)[vocabulary.first_bytes] & vocabulary.matching(b".")
        for name, token in vocabulary.special_token_of.items():
            mask[token] = self.can_accept_special_token(name)
        return mask, mask.copy()

    def compute_forced_bytes(self) -> bytes:
        expected_markup = self._list_expected_markup()
        if len(expected_markup) < len(self.interpretations) or not (
            text := find_common_prefix(expected_markup)
        ):
            return b""
        next_segment = self.consume_bytes(text)
        return text + next_segment.compute_forced_bytes() if next_segment else b""

    def find_completion_suffix(self) -> bytes | CompletionFailure:
        return self.find_suffix_within_budget(remaining_token_count=0)

    def find_suffix_after_piece(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        next_segment = self.consume_bytes(piece)
        if isinstance(next_segment, FormattedArgumentsSegment):
            return next_segment.find_suffix_within_budget(remaining_token_count)
        return (
            CompletionFailure.IMPOSSIBLE
            if next_segment is None
            else next_segment.find_completion_suffix()
        )

    def find_suffix_within_budget(self, remaining_token_count: float) -> bytes | CompletionFailure:
        suffixes = []
        failure = CompletionFailure.IMPOSSIBLE
        for interpretation in self.interpretations:
            # Markup makes the text longer than its JSON, so only an unlimited budget allows an
            # estimate.
            json_suffix = self.matcher.find_completion_suffix(
                interpretation.json_text,
                remaining_token_count if remaining_token_count == math.inf else 0,
                None,
            )
            if isinstance(json_suffix, bytes) and remaining_token_count == math.inf:
                return json_suffix
            suffix = (
                serialize_completion_suffix(interpretation, interpretation.json_text + json_suffix)
                if isinstance(json_suffix, bytes)
                else None
            )
            if suffix is not None:
                suffixes.append(suffix)
            elif json_suffix is not CompletionFailure.IMPOSSIBLE:
                failure = CompletionFailure.UNKNOWN
        return self.successor.append_completion_suffix(
            min(suffixes, key=len) if suffixes else failure, self.history
        )

    def get_active_segment(self) -> ActiveSegment:
        pointer = f"/tool_calls/{self.history.call_count - 1}/arguments"
        return ActiveSegment(pointer, self.history.spans[-1].start, has_argument_format=True)
