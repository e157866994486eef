"""The reasoning formats of model families, and detection of a prompt's reasoning state."""

import re
from typing import NamedTuple

from constrain.matchers.segments.formats import ReasoningFormat

_THINK_TAG_FORMAT = ReasoningFormat("<think>", "</think>")
_COHERE_FORMAT = ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>")
_INKLING_FORMAT = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|><|message_model|>",
    answer_header="<|content_text|>",
    answer_end="<|end_message|>",
)
_INKLING_2_FORMAT = ReasoningFormat(
    "<|message_model|><|content_thinking|>",
    "<|end_message|>",
    answer_header="<|message_model|><|content_text|>",
    answer_end="<|end_message|>",
)


def _add_answer_markers(
    reasoning_format: ReasoningFormat, header: str, end: str
) -> ReasoningFormat:
    return reasoning_format._replace(answer_header=header, answer_end=end, is_header_optional=True)


_GRANITE_FORMAT = _add_answer_markers(_THINK_TAG_FORMAT, "<response>", "</response>")
_REASONING_FORMATS = (
    _THINK_TAG_FORMAT,
    # Mistral
    ReasoningFormat("[THINK]", "[/THINK]"),
    # Gemma 4
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    # gpt-oss
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_header="<|channel|>final<|message|>",
    ),
    # Solar Open
    ReasoningFormat("<|think|>", "<|end|><|begin|>assistant", answer_header="<|content|>"),
    _add_answer_markers(_COHERE_FORMAT, "<|START_TEXT|>", "<|END_TEXT|>"),
    _add_answer_markers(_COHERE_FORMAT, "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    _COHERE_FORMAT,
    # Kimi K3
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_header="<|open|>response<|sep|>",
        answer_end="<|close|>response<|sep|>",
    ),
    # Muse
    ReasoningFormat(
        "to=self<|message|>", "<|eom|><|start|>assistant", answer_header="to=user<|message|>"
    ),
    _INKLING_FORMAT,
    ReasoningFormat("<think:opensource>", "</think:opensource>"),
    # Apertus
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    # Apriel
    ReasoningFormat("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
)
OPENING_MARKERS = tuple(
    marker
    for reasoning_format in _REASONING_FORMATS
    for marker in (reasoning_format.start, reasoning_format.answer_header)
    if marker
)
"""The markers that can precede the answer at the start of an output."""
_OPEN_JSON_STRING = re.compile(r'(?=[{\["])(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+"(?:[^"\\]++|\\.)*+')


class SplitOutput(NamedTuple):
    reasoning: str
    answer: str


def create_reasoning_variables(enable_reasoning: bool) -> dict[str, bool]:
    """Return the template variables that toggle reasoning. DeepSeek and Granite use `thinking`."""
    return {"enable_thinking": enable_reasoning, "thinking": enable_reasoning}


def _has_format_markers(reasoning_format: ReasoningFormat, text: str) -> bool:
    """Return True if `text` contains the markers that identify `reasoning_format`."""
    if reasoning_format.is_header_optional:
        return reasoning_format.answer_header in text and reasoning_format.end in text
    if reasoning_format.answer_header:
        # The end marker of such a format can also end an ordinary turn.
        return reasoning_format.start in text
    return reasoning_format.start in text or reasoning_format.end in text


def detect_reasoning_format(template: str, prompt: str) -> ReasoningFormat | None:
    """Return the reasoning format that `template` uses, or None.

    `prompt` is a rendered sample, which is needed if the template concatenates its markers.
    """
    text = template + prompt
    if "<response></response>" in text:
        return _GRANITE_FORMAT
    detected_format = next(
        (candidate for candidate in _REASONING_FORMATS if _has_format_markers(candidate, text)),
        None,
    )
    is_inkling_2 = detected_format is _INKLING_FORMAT and not prompt.endswith("<|message_model|>")
    return _INKLING_2_FORMAT if is_inkling_2 else detected_format


def find_open_reasoning(
    prompt: str, native_format: ReasoningFormat | None
) -> ReasoningFormat | None:
    """Return `native_format` or the <think> format if `prompt` ends with its start marker."""
    stripped_prompt = prompt.rstrip()
    return next(
        (
            candidate
            for candidate in (native_format, _THINK_TAG_FORMAT)
            if candidate and stripped_prompt.endswith(candidate.start.strip())
        ),
        None,
    )


def _has_unpaired_end_marker(text: str, reasoning_format: ReasoningFormat) -> bool:
    """Return True if `text` closes reasoning that the prompt opened. A quoted marker does not."""
    before, marker, after = text.partition(reasoning_format.end)
    if not marker or reasoning_format.start in before or _OPEN_JSON_STRING.fullmatch(before):
        return False
    adjacent_text = f"{before[-2:]}\0{after[:1]}"
    return not re.search(r"""([`"'])\0\1|\w \0[ .,]""", adjacent_text)


def split_reasoning(text: str) -> SplitOutput:
    """Split the complete output `text` of a model whose reasoning format is unknown.

    The start marker can be in the prompt. Reasoning without an end marker has an empty answer.
    """
    content = text.lstrip()
    reasoning = ""
    formats = [
        candidate for candidate in _REASONING_FORMATS if content.startswith(candidate.start)
    ] or [
        candidate
        for candidate in _REASONING_FORMATS
        if not content.startswith(OPENING_MARKERS) and _has_unpaired_end_marker(content, candidate)
    ]
    if formats:
        reasoning, _, content = content.removeprefix(formats[0].start).partition(formats[0].end)
        text = content = content.lstrip()
    for candidate in _REASONING_FORMATS:
        if candidate.answer_header and content.startswith(candidate.answer_header):
            text = content.removeprefix(candidate.answer_header).removesuffix(candidate.answer_end)
    return SplitOutput(reasoning, text)


def find_streamable_format(text: str) -> ReasoningFormat | None:
    """Return the format whose reasoning `text` starts, unless its answer has markers too."""
    reasoning_format = next(
        (candidate for candidate in _REASONING_FORMATS if text.startswith(candidate.start)), None
    )
    return None if reasoning_format is None or reasoning_format.answer_header else reasoning_format


def is_reasoning_closed(prompt: str, reasoning_format: ReasoningFormat) -> bool:
    """Return True if `prompt` ends after the reasoning, where the answer starts."""
    # If the answer header is required, the end marker also ends every prompt, so test for the
    # header.
    has_header = reasoning_format.answer_header and not reasoning_format.is_header_optional
    return prompt.rstrip().endswith(
        reasoning_format.answer_header if has_header else reasoning_format.end
    )
