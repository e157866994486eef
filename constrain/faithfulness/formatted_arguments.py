"""Masked steps in non-JSON tool arguments: their JSON offsets, and strings truncated by tags."""

import re
from collections.abc import Iterator

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masked_steps import MaskedStep
from constrain.faithfulness.steps import EOS_MARKER, DivergentStep, LookaheadFunction
from constrain.matchers.argument_formats.argument_format import ArgumentFormat
from constrain.matchers.argument_formats.interpretations import (
    advance_interpretations,
    create_initial_interpretations,
    find_json_divergence,
)
from constrain.results import Spoil
from constrain.utils.json_lexer import iterate_leaves
from constrain.utils.json_pointer import format_pointer

_PARTIAL_TAG = re.compile(rb"\s*(?:</?[^\s<>=]*)?")
_FIRST_WORD = re.compile(rb"\s*+(<?+[^\s<>=\0]++)[\s<>=\0]")


def map_masked_steps_to_json(
    cursor: ReplyCursor, lookahead: LookaheadFunction | None = None
) -> list[MaskedStep]:
    """Return the cursor's masked steps, as if all tool arguments had been generated as JSON."""
    call_format = cursor.reply.reply_format.call_format
    if call_format is None or call_format.argument_format is None:
        return list(cursor.masked_steps)
    calls = enumerate(cursor.get_parts().calls)
    calls_by_pointer = {f"/tool_calls/{index}/arguments": call for index, call in calls}
    json_steps = []
    for step in cursor.masked_steps:
        if (call := calls_by_pointer.get(step.pointer)) is None:
            json_steps.append(step)
            continue
        prefix = (call.formatted_arguments or b"")[: step.offset]
        if json_step := _map_step_to_json(
            step, call_format.argument_format, prefix, call.arguments, lookahead
        ):
            json_steps.append(json_step)
    return json_steps


def find_tag_truncated_strings(
    cursor: ReplyCursor, lookahead: LookaheadFunction | None
) -> Iterator[tuple[Spoil, float]]:
    """Yield each raw string that was truncated because it contains its unescaped closing tag."""
    call_format = cursor.reply.reply_format.call_format
    if call_format is None or call_format.argument_format is None:
        return
    argument_format = call_format.argument_format
    markup = " ".join(map(str, (*call_format, *argument_format))).encode()
    for index, call in enumerate(cursor.get_parts().calls):
        pointer = f"/tool_calls/{index}/arguments"
        for step in cursor.masked_steps:
            if step.pointer != pointer or step.top_token is None or not step.top_token.piece:
                continue
            prefix = (call.formatted_arguments or b"")[: step.offset]
            tag_ends = (
                prefix.rfind(tag) + len(tag)
                for tag in argument_format.raw_string_terminators
                if tag in prefix
            )
            end = max(tag_ends, default=0)
            if not end or not _PARTIAL_TAG.fullmatch(prefix, end):
                continue
            continuation = DivergentStep(step, step.top_token, lookahead).get_unconstrained_text(
                prefix[end:], _FIRST_WORD
            )
            word = _FIRST_WORD.match(continuation)
            if word and word[1] not in markup and not word[1].startswith((b",", b"}")):
                distortion = _describe_truncation(
                    argument_format, prefix[:end], call.arguments, continuation
                )
                if distortion:
                    yield distortion.prefix_pointer(pointer), step.top_token.allowed_probability
                break


def _describe_truncation(
    argument_format: ArgumentFormat, formatted_text: bytes, json_text: bytes, continuation: bytes
) -> Spoil | None:
    interpretations = create_initial_interpretations(argument_format)
    for byte in formatted_text:
        advanced = advance_interpretations(interpretations, byte)
        interpretations = [item for item in advanced if json_text.startswith(item.json_text)]
    json_length = max((len(item.json_text) for item in interpretations), default=0)
    *_, leaf = [None, *(item for item in iterate_leaves(json_text) if item.end <= json_length)]
    if leaf is None or not isinstance(leaf.value, str):
        return None
    tail = continuation.removesuffix(EOS_MARKER).decode(errors="replace")
    reason = f"the model was going on with {tail!r}, but a closing tag in the string had ended it"
    return Spoil(format_pointer(*leaf.path), leaf.value + tail, leaf.value, reason)


def _map_step_to_json(
    masked_step: MaskedStep,
    argument_format: ArgumentFormat,
    prefix: bytes,
    json_text: bytes,
    lookahead: LookaheadFunction | None,
) -> MaskedStep | None:
    top_token = masked_step.top_token
    if top_token is None or not top_token.piece:
        return None
    continuation = top_token.piece
    if find_json_divergence(argument_format, prefix, continuation, json_text) is None:
        return None
    if lookahead is not None and top_token.token is not None:
        continuation += lookahead(masked_step, lambda _: False).removesuffix(EOS_MARKER)
    divergence = find_json_divergence(argument_format, prefix, continuation, json_text)
    if divergence is None:
        return None
    offset, piece = divergence
    # `token=None` disables further lookahead.
    json_token = top_token._replace(token=None, piece=piece)
    return masked_step._replace(offset=offset, top_token=json_token)
