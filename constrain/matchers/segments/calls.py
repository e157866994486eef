"""Construction of the segments that start, contain and separate tool calls."""

import string
from collections.abc import Callable, Mapping
from typing import NamedTuple

from constrain.matchers.base import Matcher
from constrain.matchers.segments.base import Segment, SegmentFactory, SegmentHistory
from constrain.matchers.segments.constrained import JsonArgumentsSegment
from constrain.matchers.segments.formats import ToolCallFormat
from constrain.matchers.segments.formatted_arguments import create_formatted_arguments_segment
from constrain.matchers.segments.markup import (
    END_SEGMENT_FACTORY,
    BranchSegment,
    TurnEndSegment,
    WhitespaceSegment,
    prepend_marker,
    prepend_whitespace,
)
from constrain.matchers.segments.unconstrained import UnconstrainedSegment
from constrain.matchers.vocabulary import Vocabulary

type MatcherFactory = Callable[[Vocabulary], Matcher]

_ID_BYTES = f"{string.ascii_letters}{string.digits}_-".encode()
_MAX_ID_BYTES = 48
_NAME_KEY_PREFIX = b'{"name":'


class ToolChoice(NamedTuple):
    matcher_factories: Mapping[str, MatcherFactory]
    """The argument matcher factory of each callable tool, by tool name."""
    is_required: bool
    allow_parallel_calls: bool


def _build_transitions(
    successors: Mapping[str, SegmentFactory], is_tool_name: bool
) -> dict[bytes, SegmentFactory]:
    """Build `BranchSegment` transitions for the keys of `successors`, which may contain `$id`."""
    transitions: dict[bytes, SegmentFactory] = {}
    successors_by_id_prefix: dict[str, dict[str, SegmentFactory]] = {}
    for text, successor in successors.items():
        prefix, has_id, suffix = text.partition("$id")
        if has_id:
            successors_by_id_prefix.setdefault(prefix, {})[suffix] = successor
        else:
            transitions[text.encode()] = successor
    for prefix, suffix_transitions in successors_by_id_prefix.items():
        transitions[prefix.encode()] = prepend_whitespace(
            _create_branch_factory(suffix_transitions, is_tool_name), _ID_BYTES, _MAX_ID_BYTES
        )
    return transitions


def _create_branch_factory(
    successors: Mapping[str, SegmentFactory], is_tool_name: bool = False
) -> SegmentFactory:
    transitions = _build_transitions(successors, is_tool_name)
    if b"" in transitions:
        return transitions[b""]
    return SegmentFactory(
        lambda history: BranchSegment(history, transitions, is_tool_name=is_tool_name)
    )


class ToolCallSegmentBuilder:
    """A builder of the segments for one `ToolCallFormat` and `ToolChoice`."""

    def __init__(self, call_format: ToolCallFormat, tool_choice: ToolChoice) -> None:
        self._call_format = call_format
        self._tool_choice = tool_choice
        tail_factory = _create_branch_factory(
            dict.fromkeys(call_format.tails, SegmentFactory(self._create_post_call_segment))
        )
        argument_factories = {
            tool_name: self._create_arguments_factory(tool_name, tail_factory)
            for tool_name in tool_choice.matcher_factories
        }
        heads = {
            head.replace("$name", tool_name): successor
            for tool_name, successor in argument_factories.items()
            for head in call_format.heads
        }
        self._head_transitions = _build_transitions(heads, is_tool_name=True)
        opening_heads = {call_format.opening + head: successor for head, successor in heads.items()}
        self._untagged_transitions = _build_transitions(opening_heads, is_tool_name=True)
        """The transitions for a first call that has no preceding tag."""
        self._call_factory = _create_branch_factory(heads, is_tool_name=True)
        self._opening_factory = prepend_marker(call_format.opening, self._call_factory)
        self._separator_factory = prepend_whitespace(
            SegmentFactory(self._create_next_call_or_end_segment)
        )

    def _create_arguments_factory(
        self, tool_name: str, successor: SegmentFactory
    ) -> SegmentFactory:
        create_matcher = self._tool_choice.matcher_factories[tool_name]
        argument_format = self._call_format.argument_format

        def create_segment(history: SegmentHistory) -> Segment:
            history = history.start_span("call", tool_name)
            if argument_format is None:
                return JsonArgumentsSegment(history, create_matcher(history.vocabulary), successor)
            return create_formatted_arguments_segment(
                history, argument_format, create_matcher(history.vocabulary), successor
            )

        return SegmentFactory(create_segment)

    def _create_post_call_segment(self, history: SegmentHistory) -> Segment:
        if self._tool_choice.allow_parallel_calls and self._call_format.separator is not None:
            return self._separator_factory.create_segment(history)
        return prepend_marker(self._call_format.closing, END_SEGMENT_FACTORY).create_segment(
            history
        )

    def _create_next_call_or_end_segment(self, history: SegmentHistory) -> Segment:
        separator = (self._call_format.separator or "").lstrip()
        transitions = (
            {separator.encode(): self._call_factory} if separator else self._head_transitions
        )
        closing = self._call_format.closing.lstrip().encode()
        return BranchSegment(
            history,
            transitions | ({closing: END_SEGMENT_FACTORY} if closing else {}),
            fallback=TurnEndSegment(history),
        )

    @property
    def tag_transitions(self) -> dict[bytes, SegmentFactory]:
        return {
            tag.encode(): self._opening_factory
            for tag in self._call_format.tags
            if self._head_transitions
        }

    def build_opening_transitions(
        self, is_answer_unconstrained: bool
    ) -> dict[bytes, SegmentFactory]:
        """Return the transitions for the markers that start a tool call at the start of a reply."""
        if not self._call_format.is_tag_optional:
            return self.tag_transitions
        heads = self._untagged_transitions
        if not is_answer_unconstrained:
            # A JSON answer can share a prefix with a call, so require the complete head.
            return self.tag_transitions | heads
        name_key_heads = [head for head in heads if head.startswith(_NAME_KEY_PREFIX)]
        transitions = {
            head: successor for head, successor in heads.items() if head not in name_key_heads
        }
        if suffix_transitions := {
            head.removeprefix(_NAME_KEY_PREFIX): heads[head] for head in name_key_heads
        }:
            transitions[_NAME_KEY_PREFIX] = SegmentFactory(
                lambda history: BranchSegment(history, suffix_transitions, is_tool_name=True)
            )
        return self.tag_transitions | transitions

    def build_preamble_transitions(self) -> dict[bytes, SegmentFactory]:
        """Return the transition that starts a preamble, which tool calls must follow."""
        if self._call_format.preamble_markers is None:
            return {}
        start_marker, end_marker = (
            marker.encode() for marker in self._call_format.preamble_markers
        )
        calls_factory = SegmentFactory(
            lambda history: WhitespaceSegment(
                history,
                SegmentFactory(
                    lambda tag_history: BranchSegment(tag_history, self.tag_transitions)
                ),
            )
        )
        return {
            start_marker: SegmentFactory(
                lambda history: UnconstrainedSegment(
                    history.start_span("answer"), {end_marker: calls_factory}
                )
            )
        }

    def build_triggers(self) -> dict[bytes, SegmentFactory | None]:
        """Return the markers that start a call inside text. A forbidden marker maps to None."""
        call_format = self._call_format
        triggers: dict[bytes, SegmentFactory | None] = {
            tag.encode(): None for tag in call_format.tags
        }
        triggers |= self.tag_transitions
        if call_format.end_tag:
            triggers[call_format.end_tag.encode()] = None
        if call_format.unparsed_call_prefix:
            unparsed_factory = SegmentFactory(
                lambda history: UnconstrainedSegment(history.start_span("unparsed call"), {})
            )
            triggers[call_format.unparsed_call_prefix.encode()] = unparsed_factory
        if call_format.is_tag_optional:
            for head, successor in self._untagged_transitions.items():
                # Omit the trailing space, because half of the vocabulary would complete it.
                trigger = head.removesuffix(b" ")
                # A bare tool name can be a word of the answer, so require a delimiter.
                if any(delimiter in head for delimiter in b"{<["):
                    triggers[trigger] = prepend_marker(head[len(trigger) :].decode(), successor)
        return triggers
