"""Descriptions of the markup that model families generate around their answers."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from constrain.matchers.argument_formats.argument_format import ArgumentFormat


class ReasoningFormat(NamedTuple):
    """The markers around a model's reasoning and its answer."""

    start: str
    end: str
    answer_header: str = ""
    """The marker before the answer, with or without preceding reasoning."""
    answer_end: str = ""
    is_header_optional: bool = False


class ToolCallFormat(NamedTuple):
    """The syntax of tool calls. A call consists of a head, the arguments and a tail.

    All variants of a tag, head or tail are accepted, and the first is used for serialization.
    `$name` is a placeholder for the tool name, and `$id` for an ID or index, which is discarded.
    """

    name: str
    tags: tuple[str, ...]
    """The variants of the tag before the first call. If empty, the head identifies a call."""
    heads: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    argument_format: ArgumentFormat | None = None
    """None if the arguments are a JSON object with the spacing of `json.dumps`."""
    separator: str | None = ""
    """The text between calls, after optional whitespace. None if a reply has at most one call."""
    opening: str = ""
    """The text after the tag. `closing` is its counterpart after the last call."""
    closing: str = ""
    is_tag_optional: bool = False
    end_tag: str = ""
    """A tag in the tail that is forbidden in unconstrained text."""
    preamble_markers: tuple[str, str] | None = None
    """The start and end markers of text that the model generates before its calls."""
    unparsed_call_prefix: str = ""
    """The prefix of the model's native calls, if this format is a fallback for an unknown one."""

    def serialize_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.argument_format is None:
            return json.dumps(arguments, ensure_ascii=False)
        return self.argument_format.serialize_arguments(arguments)

    def serialize_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """Serialize `calls`, which are pairs of a tool name and a `serialize_arguments` result."""
        serialized_calls = []
        for index, (tool_name, arguments) in enumerate(calls):
            head, tail = (
                variants[0].replace("$id", str(index)).replace("$name", tool_name)
                for variants in (self.heads, self.tails)
            )
            serialized_calls.append(head + arguments + tail)
        tag = "" if self.is_tag_optional else self.tags[0]
        line_break = "\n" if self.tails[0] and not self.closing else ""
        separator = line_break + (self.separator or "")
        return tag + self.opening + separator.join(serialized_calls) + self.closing


class ReplyFormat(NamedTuple):
    """The reasoning and markup that can accompany the answer after a specific prompt."""

    reasoning_format: ReasoningFormat | None = None
    """None if the reply cannot contain reasoning."""
    is_reasoning_open: bool = False
    """True if the prompt has opened the reasoning. Otherwise the model may open it."""
    call_format: ToolCallFormat | None = None
    prompt_suffix: str = ""
    closed_reasoning_format: ReasoningFormat | None = None
    """The format of reasoning that the prompt closed, if answer markup is still expected."""
    is_after_tool_result: bool = False
    """True if the last message of the prompt is a tool result."""
    repeated_tools: frozenset[str] = frozenset()
    """The tools whose latest call and result duplicate a previous call and result."""

    def replace_reasoning_marker(self, marker: str | None) -> ReplyFormat:
        """Return a copy whose reasoning ends at `marker`, or has no reasoning if that is None."""
        reasoning_format = None if marker is None else ReasoningFormat("", marker)
        return self._replace(
            reasoning_format=reasoning_format,
            is_reasoning_open=reasoning_format is not None,
            closed_reasoning_format=None,
        )
