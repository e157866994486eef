"""Detection of a model's tool call format from its template's rendering of a sample call."""

import itertools
import re
from collections.abc import Iterator

from constrain.chat.messages import Message, create_message
from constrain.chat.tool_formats import DEFAULT_CALL_FORMAT, LFM_CALL_FORMAT, TOOL_CALL_FORMATS
from constrain.matchers.segments.formats import ToolCallFormat
from constrain.matchers.vocabulary import Vocabulary

_SAMPLE_TOOL_NAME = "sample"
_SAMPLE_ARGUMENTS = {"key": "zvaluez", "other": "more"}
_SAMPLE_QUESTION = "A question."
_SAMPLE_ANSWER = "Yes."
_SAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in _SAMPLE_ARGUMENTS},
    "required": ["key"],
}
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": _SAMPLE_TOOL_NAME,
        "description": "A tool.",
        "parameters": _SAMPLE_PARAMETERS,
    },
}
_SAMPLE_CALL = {
    "id": "sample123",
    "type": "function",
    "function": {"name": _SAMPLE_TOOL_NAME, "arguments": _SAMPLE_ARGUMENTS},
}
SAMPLE_CALL_MESSAGES: list[Message] = [
    create_message("user", _SAMPLE_QUESTION),
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
    {
        "role": "tool",
        "content": "A result.",
        "tool_call_id": "sample123",
        "name": _SAMPLE_TOOL_NAME,
    },
]
SAMPLE_ANSWER_MESSAGES = [
    create_message("user", _SAMPLE_QUESTION),
    create_message("assistant", _SAMPLE_ANSWER),
    create_message("user", "So?"),
]

_TAG_PATTERN = re.compile(r"<[^<>\s=]+>|\[[A-Z_]+\]|<[^<>\s=/]+[= ]")


def has_sample_call(rendered_prompt: str) -> bool:
    return _SAMPLE_ARGUMENTS["key"] in rendered_prompt


def _iterate_sample_serializations(call_format: ToolCallFormat) -> Iterator[str]:
    """Yield every serialization of the sample call in `call_format`."""
    tags = ("",) if call_format.is_tag_optional else call_format.tags
    # The second argument distinguishes formats that differ only in the argument separator.
    serialized_arguments = map(
        call_format.serialize_arguments, (_SAMPLE_ARGUMENTS, {"key": _SAMPLE_ARGUMENTS["key"]})
    )
    parts = itertools.product(tags, call_format.heads, serialized_arguments, call_format.tails)
    for tag, head, arguments, tail in parts:
        yield (tag + call_format.opening + head + arguments + tail).replace(
            "$name", _SAMPLE_TOOL_NAME
        )


def _contains_call(rendered: str, call: str) -> bool:
    """Return True if `rendered` contains `call`, with any ID substituted for `$id`."""
    return bool(re.search("[a-z0-9]+".join(map(re.escape, call.split("$id"))), rendered))


def _normalize_formatting(text: str) -> str:
    return re.sub(r"\s", "", text).replace("'", '"')


def _find_best_format(rendered_call: str) -> ToolCallFormat | None:
    """Return the format with the longest match in `rendered_call`, or None.

    If no format matches exactly, differences in whitespace and quote style are ignored.
    """
    for normalize in (str, _normalize_formatting):
        formats_by_length = {
            len(call): call_format
            for call_format in reversed(TOOL_CALL_FORMATS)
            for call in _iterate_sample_serializations(call_format)
            if _contains_call(normalize(rendered_call), normalize(call))
        }
        if formats_by_length:
            return formats_by_length[max(formats_by_length)]
    return None


def _find_call_tag(rendered_call: str, rendered_answer: str) -> str:
    """Return the first tag that is in `rendered_call` but not in `rendered_answer`, or ""."""
    call_prefix = rendered_call.partition(_SAMPLE_QUESTION)[2].partition(_SAMPLE_ARGUMENTS["key"])[
        0
    ]
    answer = rendered_answer.partition(_SAMPLE_QUESTION)[2]
    tags = (tag for tag in _TAG_PATTERN.findall(call_prefix) if "think" not in tag.lower())
    return next((tag for tag in tags if tag not in answer), "")


def _find_untagged_call_prefix(rendered_call: str, rendered_answer: str) -> str:
    """Return the text between the start of the reply and the tool name, such as "functools["."""
    answer_prefix = rendered_answer.partition(_SAMPLE_QUESTION)[2].partition(_SAMPLE_ANSWER)[0]
    name_prefix = rendered_call.partition(_SAMPLE_QUESTION)[2].partition(_SAMPLE_TOOL_NAME)[0]
    if not name_prefix.startswith(answer_prefix):
        return ""
    call_marker = name_prefix.removeprefix(answer_prefix).partition("{")[0].strip()
    # A bare bracket can also start an answer.
    return call_marker if any(map(str.isalpha, call_marker)) else ""


def detect_format_from_rendered_call(rendered_call: str, rendered_answer: str) -> ToolCallFormat:
    """Return the format of `rendered_call`, or the default JSON format if it is unknown."""
    call_marker = _find_call_tag(rendered_call, rendered_answer)
    best_format = _find_best_format(rendered_call)
    if best_format is None and not call_marker:
        call_marker = _find_untagged_call_prefix(rendered_call, rendered_answer)
    if best_format is not None and any(
        call_marker in call for call in _iterate_sample_serializations(best_format)
    ):
        return best_format
    return DEFAULT_CALL_FORMAT._replace(unparsed_call_prefix=call_marker)


def detect_format_from_template_source(
    source: str, prompt: str, vocabulary: Vocabulary
) -> ToolCallFormat:
    """Detect the format of a template that does not render tool calls, from tags in `source`.

    `prompt` is the template's rendering of the sample tool.
    """
    for call_format in TOOL_CALL_FORMATS:
        if not call_format.is_tag_optional and call_format.tags[0] in source:
            return call_format
    # LFM's templates do not contain the format, but the vocabulary has a token for its tag.
    tag = LFM_CALL_FORMAT.tags[0].encode()
    has_tag_token = tag in vocabulary.special_token_of or tag in vocabulary.token_of
    return LFM_CALL_FORMAT if has_tag_token and _SAMPLE_TOOL_NAME in prompt else DEFAULT_CALL_FORMAT
