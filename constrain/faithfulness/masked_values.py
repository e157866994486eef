"""Finds the values in which the mask removed most of the model's probability."""

import bisect
from collections.abc import Iterator

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.masked_steps import MIN_RETAINED_PROBABILITY, MaskedStep
from constrain.faithfulness.formatted_arguments import map_masked_steps_to_json
from constrain.faithfulness.parts import iterate_constrained_parts
from constrain.utils.json_lexer import JsonLeaf, find_leaf_at_offset, iterate_leaves
from constrain.utils.json_pointer import format_pointer


def find_masked_values(cursor: ReplyCursor) -> dict[str, float]:
    """Return the minimum retained probability of each heavily masked value, by JSON pointer."""
    probabilities: dict[str, float] = {}
    if cursor.masked_steps:
        for pointer, probability in _iterate_low_probability_steps(cursor):
            rounded_probability = float(f"{probability:.3g}")
            probabilities[pointer] = min(probabilities.get(pointer, 1.0), rounded_probability)
    return probabilities


def _iterate_low_probability_steps(cursor: ReplyCursor) -> Iterator[tuple[str, float]]:
    masked_steps = [
        step
        for step in map_masked_steps_to_json(cursor)
        if step.retained_probability < MIN_RETAINED_PROBABILITY
    ]
    for part in iterate_constrained_parts(cursor, masked_steps):
        is_json = part.constraint.is_json
        leaves = list(iterate_leaves(part.text)) if is_json and part.masked_steps else []
        for step in part.masked_steps:
            pointer = _find_value_pointer(step, leaves, part.text) if is_json else ""
            if pointer is not None and step.retained_probability < MIN_RETAINED_PROBABILITY:
                yield part.pointer + pointer, step.retained_probability
    name_pointers = {f"/tool_calls/{index}/name" for index in range(len(cursor.get_parts().calls))}
    yield from (
        (step.pointer, step.retained_probability)
        for step in masked_steps
        if step.pointer in name_pointers
    )


def _find_value_pointer(masked_step: MaskedStep, leaves: list[JsonLeaf], text: bytes) -> str | None:
    """Return the affected value's pointer, or None in a key or between values, which are forced."""
    offset = masked_step.offset
    if not masked_step.is_list_resized:
        leaf = find_leaf_at_offset(offset, text, leaves)
        return None if leaf is None else format_pointer(*leaf.path)
    started_count = bisect.bisect_right(leaves, offset, key=lambda leaf: leaf.start)
    for leaf in leaves[max(started_count - 1, 0) : started_count + 1]:
        array_depths = [depth for depth, key in enumerate(leaf.path) if isinstance(key, int)]
        if array_depths:
            return format_pointer(*leaf.path[: array_depths[-1]])
        if leaf.value == [] and offset < leaf.end:
            return format_pointer(*leaf.path)
    return None
