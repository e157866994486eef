"""Construction and editing of the value under review: empty, partial or corrected."""

from typing import Any

from constrain import SchemaView
from constrain.extraction.runs.corrections import Correction
from constrain.utils.json_lexer import JsonPath
from constrain.utils.json_pointer import parse_pointer
from constrain.utils.partial_json import parse_partial_json

_MAX_EMPTY_VALUE_DEPTH = 8


def get_choices(view: SchemaView | None) -> list[Any]:
    """Return the non-null values that `view` allows, or an empty list if it is not an enum."""
    if view is None:
        return []
    if view.kind == "boolean":
        return [True, False]
    leaf_views = [
        alternative
        for alternative in view.ways
        if not alternative.ways[1:] and alternative.types != ["null"]
    ]
    if any(alternative.values is None for alternative in leaf_views):
        return []
    return [
        value
        for alternative in leaf_views
        for value in alternative.values or ()
        if value is not None
    ]


def get_input_type(view: SchemaView | None) -> str:
    """Return the form control for `view`: "choice", "group", "list", "json" or a scalar type."""
    if view is None:
        return "json"
    if get_choices(view):
        return "choice"
    if view.all_properties and sum(bool(alternative.properties) for alternative in view.ways) == 1:
        return "group"
    if view.kind == "array" and view.at([0]) is not None:
        return "list"
    return "json" if view.kind in (None, "object", "array") else view.kind


def create_empty_value(view: SchemaView | None, depth: int = 0) -> Any:
    """Return [] for a list, an object with its required keys for a group, and otherwise None."""
    input_type = get_input_type(view)
    if view is None or input_type not in ("group", "list") or depth > _MAX_EMPTY_VALUE_DEPTH:
        return None
    if input_type == "list":
        return []
    required_names = {
        name for alternative in view.ways for name in alternative.keywords.get("required", ())
    }
    return {
        name: None
        if "null" in property_view.all_types
        else create_empty_value(property_view, depth + 1)
        for name, property_view in view.all_properties.items()
        if name in required_names
    }


def get_initial_value(record: dict[str, Any], view: SchemaView | None) -> Any:
    """Return the value of `record` or, if it failed, the parsable part of its raw output."""
    if record["value"] is not None or record["status"] in ("ok", "doubtful"):
        return record["value"]
    empty_value = create_empty_value(view)
    try:
        partial_value = parse_partial_json(record.get("raw_output") or "")
    except ValueError:
        return empty_value
    if isinstance(empty_value, dict):
        return empty_value | partial_value if isinstance(partial_value, dict) else empty_value
    return empty_value if partial_value is None else partial_value


def get_value_at_path(value: Any, path: JsonPath) -> Any:
    """Return the part of `value` at `path`, or None if `path` does not exist."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        else:
            is_in_range = isinstance(value, list) and isinstance(step, int) and step < len(value)
            value = value[step] if is_in_range else None
    return value


def replace_value_at_path(
    value: Any, path: JsonPath, replacement: Any, view: SchemaView | None
) -> Any:
    """Return a copy of `value` with `replacement` at `path`.

    Setting an optional, non-nullable field to None removes it.
    """
    if not path:
        return replacement
    step = path[0]
    child_view = view and view.at([step])
    if isinstance(step, int):
        items = list(value) if isinstance(value, list) else []
        # Slice assignment appends the item if another tab has removed it, so no input is lost.
        items[step : step + 1] = [
            replace_value_at_path(
                get_value_at_path(value, (step,)), path[1:], replacement, child_view
            )
        ]
        return items
    fields = dict(value) if isinstance(value, dict) else create_empty_value(view) or {}
    fields[step] = replace_value_at_path(fields.get(step), path[1:], replacement, child_view)
    is_required = view and any(
        step in alternative.keywords.get("required", ()) for alternative in view.ways
    )
    if (
        fields[step] is None
        and child_view
        and "null" not in child_view.all_types
        and not is_required
    ):
        del fields[step]
    return fields


def get_corrected_value(
    record: dict[str, Any], correction: Correction, view: SchemaView | None
) -> Any:
    value = get_initial_value(record, view)
    for pointer, field_value in correction.migrate_draft(value).fields.items():
        value = replace_value_at_path(value, parse_pointer(pointer), field_value, view)
    return value
