"""Separates a server's reasoning from its answer, in the text and in the logprobs."""

import itertools
from collections.abc import Sequence

from constrain.backends.openai.protocol import ResponseToken
from constrain.chat.reasoning import (
    OPENING_MARKERS,
    SplitOutput,
    find_streamable_format,
    split_reasoning,
)
from constrain.constraints.base import Constraint
from constrain.matchers.segments.formats import ReasoningFormat


class ReasoningSplitter:
    """Splits the `content` of one choice, which includes the reasoning if no parser removed it.

    Args:
        text_constraint: The constraint of an answer that is not JSON. Content that satisfies it is
            not split, because the constraint can allow the markers.
        is_json: True if the answer is JSON.
    """

    def __init__(self, text_constraint: Constraint | None = None, is_json: bool = False) -> None:
        self._text_constraint = text_constraint
        self._is_json = is_json
        self._buffer = ""
        self._format: ReasoningFormat | None = None
        """The format of the reasoning that is being streamed."""
        self.has_reasoning_ended = False
        self._has_answer_started = False

    def split_delta(self, text: str, is_final: bool, has_reasoning_field: bool) -> SplitOutput:
        """Return the new reasoning and answer. Text is buffered while it could be either."""
        if self._has_answer_started:
            return SplitOutput("", text)
        self._buffer += text
        if self._format is not None:
            return self._split_open_reasoning(self._format, is_final)
        content = self._buffer.lstrip()
        has_marker = content.startswith(OPENING_MARKERS)
        if is_final:
            return self._split_buffer() if has_marker or not has_reasoning_field else self._flush()
        if has_marker:
            self._format = None if self._text_constraint else find_streamable_format(content)
            if self._format is None:
                return SplitOutput("", "")
            self._buffer = content.removeprefix(self._format.start)
            return self._split_open_reasoning(self._format, is_final)
        # Text that cannot start a JSON answer may be reasoning that the prompt has opened.
        is_undecided = any(marker.startswith(content) for marker in OPENING_MARKERS) or (
            self._is_json and content[0] not in '{["'
        )
        return SplitOutput("", "") if is_undecided else self._flush()

    def split_streamed_answer(self, text: str) -> SplitOutput:
        """Split the concatenated answer deltas, if they began inside the prompt's open reasoning.

        An unconstrained stream is delivered before its end marker can reveal that.
        """
        is_unconstrained = self._text_constraint is None and not self._is_json
        if is_unconstrained and not self.has_reasoning_ended:
            return split_reasoning(text)
        return SplitOutput("", text)

    def _flush(self) -> SplitOutput:
        """Return the buffer as the start of the answer."""
        self._has_answer_started = True
        return SplitOutput("", self._buffer)

    def _split_buffer(self) -> SplitOutput:
        output = split_reasoning(self._buffer)
        constraint = self._text_constraint
        if output.answer == self._buffer or (constraint and constraint.is_valid(self._buffer)):
            return self._flush()
        self._has_answer_started = True
        self.has_reasoning_ended = not self._buffer.endswith(output.reasoning)
        return output

    def _split_open_reasoning(
        self, reasoning_format: ReasoningFormat, is_final: bool
    ) -> SplitOutput:
        reasoning = ""
        if not self.has_reasoning_ended:
            reasoning, end_marker, self._buffer = self._buffer.partition(reasoning_format.end)
            self.has_reasoning_ended = bool(end_marker)
        if self.has_reasoning_ended:
            answer = self._buffer.lstrip()
            self._has_answer_started = bool(answer)
            return SplitOutput(reasoning, answer)
        if not is_final:
            # The end marker can span several deltas.
            marker_length = len(reasoning_format.end)
            reasoning, self._buffer = reasoning[:-marker_length], reasoning[-marker_length:]
        return SplitOutput(reasoning, "")


def select_answer_tokens(
    tokens: Sequence[ResponseToken], output: SplitOutput
) -> list[ResponseToken]:
    """Return `tokens` from the start of the answer, or an empty list if they do not contain it.

    Some servers report logprobs for the reasoning too, even if its text is in a separate field.
    """
    pieces = [token.piece for token in tokens]
    data = b"".join(pieces)
    reasoning, answer = (text.strip().encode(errors="replace") for text in output)
    if not answer:
        return []
    if data.strip() == answer or (not reasoning and data.lstrip().startswith(answer)):
        return list(tokens)
    reasoning_end = data.find(reasoning) + len(reasoning) if reasoning in data else 0
    end_offsets = list(itertools.accumulate(map(len, pieces)))
    for index, end in reversed(list(enumerate(end_offsets))):
        start = end - len(pieces[index].lstrip())
        if reasoning_end <= start < end and data.startswith(answer, start):
            return list(tokens[index:])
    return [] if reasoning else list(tokens)
