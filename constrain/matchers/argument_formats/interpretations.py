"""Operations on the set of possible interpretations of partial tool call arguments."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from constrain.matchers.argument_formats.argument_format import ArgumentFormat
from constrain.matchers.argument_formats.frames import (
    FrameStack,
    FrameTransition,
    MarkupFrame,
    create_initial_transition,
)


class ArgumentInterpretation(NamedTuple):
    """One transducer state, and the JSON that was emitted to reach it."""

    json_text: bytes
    stack: FrameStack
    """The remaining frames. Empty once the arguments are complete."""


@functools.lru_cache(1 << 12)
def _compute_epsilon_closure(stack: FrameStack) -> tuple[FrameTransition, ...]:
    """Return the stacks reachable from `stack` without input that await input or are empty."""
    if not stack:
        return ((b"", ()),)
    top_frame = stack[0]
    transitions = [
        (emitted_json + closure_json, next_stack)
        for emitted_json, frames in top_frame.iterate_epsilon_transitions()
        for closure_json, next_stack in _compute_epsilon_closure(frames + stack[1:])
    ]
    is_awaiting_input = top_frame.can_consume_input and top_frame != MarkupFrame(b"")
    return (*transitions, (b"", stack)) if is_awaiting_input else tuple(transitions)


@functools.lru_cache(1 << 14)
def _compute_byte_transitions(stack: FrameStack, byte: bytes) -> tuple[FrameTransition, ...]:
    return tuple(
        (emitted_json + closure_json, next_stack)
        for emitted_json, frames in (stack[0].iterate_byte_transitions(byte) if stack else ())
        for closure_json, next_stack in _compute_epsilon_closure(frames + stack[1:])
    )


def create_initial_interpretations(
    argument_format: ArgumentFormat, allow_number_separators: bool = False
) -> list[ArgumentInterpretation]:
    emitted_json, stack = create_initial_transition(argument_format, allow_number_separators)
    return [
        ArgumentInterpretation(emitted_json + closure_json, next_stack)
        for closure_json, next_stack in _compute_epsilon_closure(stack)
    ]


def advance_interpretations(
    interpretations: Iterable[ArgumentInterpretation], byte: int
) -> list[ArgumentInterpretation]:
    """Return the successors of `interpretations` after `byte`, in order of preference."""
    return [
        ArgumentInterpretation(json_text + emitted_json, next_stack)
        for json_text, stack in interpretations
        for emitted_json, next_stack in _compute_byte_transitions(stack, bytes([byte]))
    ]


def prune_interpretations(
    interpretations: Iterable[ArgumentInterpretation], is_valid: Callable[[bytes], bool]
) -> list[ArgumentInterpretation]:
    """Return the first interpretation per distinct stack whose JSON satisfies `is_valid`."""
    interpretations_by_stack: dict[FrameStack, ArgumentInterpretation] = {}
    for interpretation in interpretations:
        if interpretation.stack not in interpretations_by_stack and is_valid(
            interpretation.json_text
        ):
            interpretations_by_stack[interpretation.stack] = interpretation
    return list(interpretations_by_stack.values())


def find_common_prefix(texts: Iterable[bytes]) -> bytes:
    text_list = list(texts)
    first, last = min(text_list), max(text_list)
    return next((first[:size] for size, byte in enumerate(first) if last[size] != byte), first)


def serialize_completion_suffix(
    interpretation: ArgumentInterpretation, target_json: bytes
) -> bytes | None:
    """Return the input that completes `interpretation` as `target_json`, or None."""
    suffix = b""
    interpretations = [interpretation]
    while interpretations:
        for json_text, stack in interpretations:
            if not stack:
                return suffix
            if text := stack[0].propose_next_input(target_json[len(json_text) :]):
                break
        else:
            return None
        suffix += text
        interpretations = [ArgumentInterpretation(json_text, stack)]
        for byte in text:
            interpretations = prune_interpretations(
                advance_interpretations(interpretations, byte), target_json.startswith
            )
    return None


def find_json_divergence(
    argument_format: ArgumentFormat, prefix: bytes, unconstrained_text: bytes, final_json: bytes
) -> tuple[int, bytes] | None:
    """Find where the JSON for `prefix + unconstrained_text` diverges from `final_json`.

    Return the offset and the diverging JSON. Return None if there is no divergence, or if
    `unconstrained_text` is only different markup.
    """

    def count_matching_bytes(interpretation: ArgumentInterpretation) -> int:
        return len(find_common_prefix([interpretation.json_text, final_json]))

    interpretations = create_initial_interpretations(argument_format, allow_number_separators=True)
    for index, byte in enumerate(prefix + unconstrained_text):
        next_interpretations = advance_interpretations(interpretations, byte)
        if not next_interpretations and index <= len(prefix):
            return None
        if not next_interpretations:
            break
        interpretations = prune_interpretations(
            sorted(next_interpretations, key=count_matching_bytes, reverse=True), lambda _: True
        )

    offset = max(map(count_matching_bytes, interpretations))
    remainders = [
        interpretation.json_text[offset:]
        for interpretation in interpretations
        if count_matching_bytes(interpretation) == offset
    ]
    if not all(remainders):
        return None
    return offset, find_common_prefix(
        remainder for remainder in remainders if remainder[0] == remainders[0][0]
    )
