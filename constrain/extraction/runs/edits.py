"""Field-level differences between JSON values. A list is treated as a single field."""

from collections.abc import Iterator, Mapping
from typing import Any

from constrain.compiler.json_schema.outline import format_json
from constrain.utils.json_pointer import format_pointer

type FieldEdits = dict[str, Any]
"""New values by JSON pointer, applied in insertion order. The pointer "" is the root."""


def diff_values(old_value: Any, new_value: Any) -> FieldEdits:
    return dict(_iterate_differences(old_value, new_value, ""))


def _iterate_differences(old_value: Any, new_value: Any, pointer: str) -> Iterator[tuple[str, Any]]:
    if isinstance(old_value, dict) and isinstance(new_value, dict):
        for key in dict.fromkeys([*new_value, *old_value]):
            yield from _iterate_differences(
                old_value.get(key), new_value.get(key), pointer + format_pointer(key)
            )
    elif old_value != new_value or (format_json(old_value) in ("true", "false")) != (
        format_json(new_value) in ("true", "false")
    ):
        yield pointer, new_value


def merge_edits(previous_edits: Mapping[str, Any], new_edits: Mapping[str, Any]) -> FieldEdits:
    """Return the union of both mappings, ordered so that `new_edits` are applied last."""
    retained_edits = {
        pointer: value for pointer, value in previous_edits.items() if pointer not in new_edits
    }
    return {**retained_edits, **new_edits}
