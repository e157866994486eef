"""Assembly of a reply's segments: optional reasoning, followed by tool calls or an answer."""

import functools
from collections.abc import Iterator

from constrain.matchers.base import Matcher
from constrain.matchers.segments.base import Segment, SegmentFactory, SegmentHistory
from constrain.matchers.segments.calls import ToolCallSegmentBuilder, ToolChoice
from constrain.matchers.segments.constrained import AnswerSegment
from constrain.matchers.segments.formats import ReasoningFormat, ReplyFormat
from constrain.matchers.segments.markup import (
    BranchSegment,
    TurnEndSegment,
    prepend_marker,
    prepend_whitespace,
)
from constrain.matchers.segments.matcher import SegmentMatcher
from constrain.matchers.segments.unconstrained import ReasoningSegment, UnconstrainedSegment
from constrain.matchers.vocabulary import Vocabulary

_EMPTY_REASONING_FORMAT = ReasoningFormat("", "")


class _ReplySegmentBuilder:
    def __init__(
        self,
        reply_format: ReplyFormat,
        answer_matcher: Matcher | None,
        tool_choice: ToolChoice | None,
        max_reasoning_tokens: int | None,
    ) -> None:
        self._reasoning_format = reply_format.reasoning_format
        self._answer_format = (
            reply_format.reasoning_format
            or reply_format.closed_reasoning_format
            or _EMPTY_REASONING_FORMAT
        )
        """The format that defines the markers around the answer."""
        self._is_reasoning_open = reply_format.is_reasoning_open
        self._answer_matcher = answer_matcher
        self._tool_choice = tool_choice
        self._max_reasoning_tokens = max_reasoning_tokens
        self._call_builder: ToolCallSegmentBuilder | None = None
        if tool_choice is not None:
            assert reply_format.call_format is not None
            self._call_builder = ToolCallSegmentBuilder(reply_format.call_format, tool_choice)
        # Whitespace with which the answer can start belongs to the answer, so it is not skipped.
        self._skipped_whitespace = bytes(
            byte
            for byte in b"\n "
            if answer_matcher is None or not answer_matcher.can_accept_bytes(bytes([byte]))
        )
        self._body_factory = prepend_whitespace(
            SegmentFactory(self._create_body_segment), self._skipped_whitespace
        )

    def create_first_segment(self, history: SegmentHistory) -> Segment:
        if self._is_reasoning_open:
            return self._create_reasoning_segment(history)
        if self._reasoning_format is not None:
            return prepend_whitespace(
                SegmentFactory(self._create_reasoning_or_body_segment), self._skipped_whitespace
            ).create_segment(history)
        if self._tool_choice is not None and self._tool_choice.is_required:
            return self._create_body_segment(history)
        return self._body_factory.create_segment(history)

    def _create_reasoning_or_body_segment(self, history: SegmentHistory) -> Segment:
        assert self._reasoning_format is not None
        transitions = {
            self._reasoning_format.start.encode(): SegmentFactory(self._create_reasoning_segment)
        }
        return BranchSegment(history, transitions, fallback=self._create_body_segment(history))

    def _create_reasoning_segment(self, history: SegmentHistory) -> Segment:
        assert self._reasoning_format is not None
        history = history.start_span("reasoning")
        allow_direct_answer = self._is_reasoning_open and self._answer_matcher is not None
        segment = ReasoningSegment(
            history,
            self._reasoning_format.end.encode(),
            self._body_factory,
            self._max_reasoning_tokens,
            direct_answer=self._body_factory.create_segment(history)
            if allow_direct_answer
            else None,
            triggers=self._build_reasoning_triggers(),
        )
        return segment.force_end_marker() if self._max_reasoning_tokens == 0 else segment

    def _build_reasoning_triggers(self) -> dict[bytes, SegmentFactory]:
        """Return the call tags that end reasoning, because models may omit its end marker."""
        if (
            self._call_builder is None
            or self._reasoning_format is None
            or not self._reasoning_format.start
        ):
            return {}
        end_marker = self._reasoning_format.end.encode()
        tags = self._call_builder.tag_transitions.items()
        return {
            tag: successor
            for tag, successor in tags
            if tag[:1] in b"<[" and not tag.startswith(end_marker)
        }

    def _create_answer_header_segment(self, history: SegmentHistory) -> Segment:
        header = self._answer_format.answer_header
        if not self._answer_format.is_header_optional:
            return prepend_marker(
                header, SegmentFactory(self._create_answer_segment)
            ).create_segment(history)
        transitions = {
            header.encode(): prepend_whitespace(
                SegmentFactory(self._create_answer_segment), self._skipped_whitespace
            )
        }
        return BranchSegment(history, transitions, fallback=self._create_answer_segment(history))

    def _create_post_answer_segment(self, history: SegmentHistory) -> Segment:
        opening_transitions = (
            self._call_builder.build_opening_transitions(is_answer_unconstrained=False)
            if self._call_builder
            else {}
        )
        return (
            BranchSegment(history, opening_transitions, fallback=TurnEndSegment(history))
            if opening_transitions
            else TurnEndSegment(history)
        )

    def _create_body_segment(self, history: SegmentHistory) -> Segment:
        """Create the segment after the reasoning: tool calls, an answer or a choice of both."""
        answer_factory = SegmentFactory(self._create_answer_header_segment)
        if (
            self._call_builder is None
            or self._tool_choice is None
            or not self._tool_choice.matcher_factories
        ):
            return answer_factory.create_segment(history)
        if self._tool_choice.is_required:
            return BranchSegment(
                history, self._call_builder.build_opening_transitions(is_answer_unconstrained=True)
            )
        opening_transitions = self._call_builder.build_opening_transitions(
            is_answer_unconstrained=self._answer_matcher is None
        )
        if self._answer_matcher is None:
            opening_transitions |= self._call_builder.build_preamble_transitions()
        return BranchSegment(
            history, opening_transitions, fallback=answer_factory.create_segment(history)
        )

    def _create_answer_segment(self, history: SegmentHistory) -> Segment:
        history = history.start_span("answer")
        if self._answer_matcher is not None:
            return AnswerSegment(history, self._answer_matcher)
        return UnconstrainedSegment(history, self._triggers)

    @functools.cached_property
    def _triggers(self) -> dict[bytes, SegmentFactory | None]:
        triggers = self._call_builder.build_triggers() if self._call_builder else {}
        if self._answer_format.answer_end:
            triggers[self._answer_format.answer_end.encode()] = SegmentFactory(
                self._create_post_answer_segment
            )
        return triggers


def create_reply_matcher(
    vocabulary: Vocabulary,
    reply_format: ReplyFormat,
    answer_matcher: Matcher | None,
    tool_choice: ToolChoice | None,
    max_reasoning_tokens: int | None,
) -> Matcher:
    """Create a matcher for a complete reply in `reply_format`.

    `answer_matcher` is None for an unconstrained answer. `tool_choice` is None without tools.
    """
    first_segment = _ReplySegmentBuilder(
        reply_format, answer_matcher, tool_choice, max_reasoning_tokens
    ).create_first_segment(SegmentHistory(vocabulary))
    return SegmentMatcher(
        first_segment, list(_iterate_strings(reply_format._replace(prompt_suffix="")))
    )


def _iterate_strings(value: object) -> Iterator[str]:
    """Yield every string in the nested tuple `value`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iterate_strings(item)
