"""The specification of a complete reply: optional reasoning, then tool calls or an answer."""

import re
from dataclasses import dataclass, replace
from typing import Any

from constrain.constraints.base import Constraint, ReasoningOptions
from constrain.constraints.tools import CHAT_TEMPLATE_REQUIRED_MESSAGE, ToolsConstraint
from constrain.errors import InvalidConstraint
from constrain.matchers.base import Matcher
from constrain.matchers.leading_space import allow_sentencepiece_space
from constrain.matchers.llguidance_matcher import validate_tokenizable
from constrain.matchers.segments.formats import ReasoningFormat, ReplyFormat
from constrain.matchers.segments.replies import create_reply_matcher
from constrain.matchers.vocabulary import Vocabulary, get_byte_vocabulary

_MAX_RESERVED_ANSWER_TOKENS = 1024
"""Reasoning reserves half of the token budget for the answer, up to this many tokens."""
# Models merge a minus sign with the preceding space, so forcing a bare space excludes the sign.
_NUMBER_START_PATTERN = re.compile(rb" ?-?[0-9]| -?\Z")
_TERMINATOR_LOOKAHEAD_BYTES = 8
"""The bytes after a closing tag that determine whether the tag was part of a raw string."""
_CONTAINER_DELIMITER_PATTERN = re.compile(rb"[,\]}]")


@dataclass(frozen=True)
class ReplySpec[T = Any]:
    """A user's constraint combined with the reply format of one prompt."""

    constraint: Constraint[T]
    """The constraint on the answer."""
    reply_format: ReplyFormat
    tools: ToolsConstraint | None
    reasoning_options: ReasoningOptions

    @classmethod
    def from_constraint(cls, constraint: Constraint[T], reply_format: ReplyFormat) -> ReplySpec[T]:
        """Combine the user's `constraint` with the `reply_format` of the prompt."""
        tools = constraint if isinstance(constraint, ToolsConstraint) else None
        answer_constraint = constraint if tools is None else tools.answer_constraint
        reasoning_options = constraint.reasoning_options
        if reasoning_options.after is not None:
            stripped_marker = reasoning_options.after.strip()
            if stripped_marker and reply_format.prompt_suffix.rstrip().endswith(stripped_marker):
                reasoning_options = reasoning_options._replace(after=None)
            reply_format = reply_format.replace_reasoning_marker(reasoning_options.after)
        elif reply_format.reasoning_format is not None and _includes_reasoning(
            answer_constraint, reply_format.reasoning_format
        ):
            reply_format = reply_format.replace_reasoning_marker(None)
        return cls(
            answer_constraint, reply_format._replace(prompt_suffix=""), tools, reasoning_options
        )

    @property
    def constraints(self) -> list[Constraint]:
        """The constraints on the answer and on each tool's arguments."""
        return [self.constraint, *(self.tools.argument_constraints.values() if self.tools else ())]

    @property
    def has_segments(self) -> bool:
        """True if the output can contain reasoning, markup or tool calls besides the answer."""
        return bool(
            self.reply_format.reasoning_format
            or self.reply_format.closed_reasoning_format
            or self.tools
        )

    @property
    def should_strip_markup(self) -> bool:
        """True if a backend's reply must be reduced to the answer.

        With `after` and no tools, the reply is returned in full.
        """
        return self.has_segments and (
            self.reasoning_options.after is None or self.tools is not None
        )

    def exclude_repeated_tools(self) -> ReplySpec[T] | None:
        """Return a copy that forbids the repeated tools, to break a loop of required calls.

        The result is None unless a call is required and some, but not all, tools are repeated.
        """
        if self.tools is None or not self.tools.tool_choice.is_required:
            return None
        remaining_tools = self.tools.exclude_tools(self.reply_format.repeated_tools)
        has_alternative_tool = (
            0
            < len(remaining_tools.tool_choice.matcher_factories)
            < len(self.tools.tool_choice.matcher_factories)
        )
        return replace(self, tools=remaining_tools) if has_alternative_tool else None

    def can_truncate_value(self, answer: bytes) -> bool:
        return self.tools is not None or self.constraint.can_truncate_value(answer)

    def can_distort_value(self, prefix: bytes, forced_bytes: bytes) -> bool:
        """Return True if forcing `forced_bytes` after `prefix` can alter a value.

        Forced text can determine a number, the size of a container or the end of a raw string.
        """
        argument_format = (
            self.reply_format.call_format and self.reply_format.call_format.argument_format
        )
        terminators = argument_format.raw_string_terminators if argument_format else ()
        if any(
            terminator in prefix[-len(terminator) - _TERMINATOR_LOOKAHEAD_BYTES :]
            for terminator in terminators
        ):
            return True
        if _NUMBER_START_PATTERN.match(forced_bytes):
            if self.constraint.is_json and not self.has_segments:
                return prefix.rstrip()[-1:] in b":,["
            return not self.constraint.is_choice and not prefix[-1:].isdigit()
        if not (prefix.endswith(b"[") or _CONTAINER_DELIMITER_PATTERN.search(forced_bytes)):
            return False
        return any(constraint.has_size_limits for constraint in self.constraints)

    def create_matcher(self, vocabulary: Vocabulary, max_tokens: int | None) -> Matcher:
        """Create the matcher for the reply. `max_tokens` sets the default reasoning limit."""
        if not self.has_segments:
            answer_matcher = self.constraint.create_matcher(vocabulary)
            return (
                answer_matcher
                if answer_matcher.is_unconstrained
                else allow_sentencepiece_space(answer_matcher)
            )
        if self.tools is not None:
            if self.reply_format.call_format is None:
                raise InvalidConstraint(CHAT_TEMPLATE_REQUIRED_MESSAGE)
            for create_arguments_matcher in self.tools.tool_choice.matcher_factories.values():
                # Report a tool that is incompatible with the vocabulary before decoding starts.
                create_arguments_matcher(vocabulary)
        after, max_reasoning_tokens = self.reasoning_options
        if max_reasoning_tokens is None and max_tokens is not None:
            max_reasoning_tokens = max(max_tokens // 2, max_tokens - _MAX_RESERVED_ANSWER_TOKENS)
        matcher = create_reply_matcher(
            vocabulary,
            self.reply_format,
            None
            if self.constraint.is_unconstrained
            else self.constraint.create_matcher(vocabulary),
            None if self.tools is None else self.tools.tool_choice,
            max_reasoning_tokens,
        )
        if after is not None and matcher.tokenize_bytes(after.encode()) is None:
            validate_tokenizable(vocabulary, after)
        return matcher


def _includes_reasoning(constraint: Constraint, reasoning_format: ReasoningFormat) -> bool:
    """Return True if `constraint` is a regex or grammar that includes the reasoning markers."""
    if constraint.is_json or constraint.is_unconstrained:
        return False
    shortest_output = constraint.create_matcher(get_byte_vocabulary()).find_completion_suffix(
        b"", 0, None
    )
    return isinstance(shortest_output, bytes) and reasoning_format.end.encode() in shortest_output
