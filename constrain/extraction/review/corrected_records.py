"""Application of corrections to records, including the remapping of their annotations."""

from collections.abc import Iterator
from typing import Any

from constrain.compiler.json_schema.outline import format_json
from constrain.constraints.json_schema import JsonConstraint
from constrain.extraction.review import values
from constrain.extraction.runs.corrections import CorrectionMatch
from constrain.extraction.runs.edits import diff_values
from constrain.utils.json_lexer import JsonPath
from constrain.utils.json_pointer import format_pointer

type RecordDict = dict[str, Any]

CORRECTED_KEY = "value.corrected"
"""The prefix "value." is reserved, so this key cannot collide with a passthrough column."""
CHECKED_KEY = "value.checked"
_LEGACY_DRAFT_WARNING = (
    "the correction predates the last run, and does not record which fields were edited"
)
STALE_CORRECTION_WARNING = "the correction was created for another text, and is not applied"
_ANNOTATION_KEYS = (
    "doubts",
    "spans",
    "pages",
    "boxes",
    "written",
    "confidence",
    "overruled",
    "alternatives",
)
_MISSING: Any = object()


def _iterate_path_mapping(
    old_value: Any, new_value: Any, old_path: JsonPath, new_path: JsonPath
) -> Iterator[tuple[JsonPath, JsonPath | None]]:
    """Yield each path in `new_value` with its path in `old_value`, or with None if it changed."""
    if isinstance(new_value, dict) and new_value:
        if isinstance(old_value, dict) and (
            not new_path or format_json(old_value) == format_json(new_value)
        ):
            yield new_path, old_path
        for key, new_child in new_value.items():
            old_child = old_value.get(key, _MISSING) if isinstance(old_value, dict) else _MISSING
            yield from _iterate_path_mapping(
                old_child, new_child, (*old_path, key), (*new_path, key)
            )
    elif isinstance(new_value, list) and new_value:
        old_items = old_value if isinstance(old_value, list) else []
        yield new_path, old_path if format_json(old_items) == format_json(new_value) else None
        for new_index, old_index in enumerate(_align_items(old_items, new_value)):
            old_child = _MISSING if old_index is None else old_items[old_index]
            yield from _iterate_path_mapping(
                old_child, new_value[new_index], (*old_path, old_index or 0), (*new_path, new_index)
            )
    else:
        is_unchanged = (None if old_value is _MISSING else old_value) == new_value and (
            old_value is True
        ) == (new_value is True)
        yield new_path, old_path if is_unchanged else None


def _align_items(old_items: list[Any], new_items: list[Any]) -> list[int | None]:
    """Return the index in `old_items` of each of `new_items`, or None for an added item.

    Identical items are matched first. An edited item is then matched with the remaining old item
    that has the most equal fields.
    """
    indexes_by_json: dict[str, list[int]] = {}
    for index, item in enumerate(old_items):
        indexes_by_json.setdefault(format_json(item), []).append(index)
    old_indexes = [
        indexes_by_json[format_json(item)].pop(0)
        if indexes_by_json.get(format_json(item))
        else None
        for item in new_items
    ]
    unmatched_indexes = sorted(index for indexes in indexes_by_json.values() for index in indexes)
    for index, item in enumerate(new_items):
        if old_indexes[index] is None and unmatched_indexes:
            best_index = max(
                unmatched_indexes,
                key=lambda old_index: _count_equal_fields(old_items[old_index], item),
            )
            if _count_equal_fields(old_items[best_index], item):
                old_indexes[index] = best_index
                unmatched_indexes.remove(best_index)
    return old_indexes


def _count_equal_fields(left: Any, right: Any) -> int:
    if not (isinstance(left, dict) and isinstance(right, dict)):
        return 0
    return sum(value is not None and left.get(key) == value for key, value in right.items())


def replace_record_value(record: RecordDict, value: Any, is_checked: bool) -> RecordDict:
    """Return a copy of `record` with `value`, and with its annotations and status updated.

    A changed field loses its annotations, and its pointer is listed under `CORRECTED_KEY`.
    `is_checked` marks the record as approved, which clears its warnings.
    """
    pointer_mapping = {
        format_pointer(*new_path): None if old_path is None else format_pointer(*old_path)
        for new_path, old_path in _iterate_path_mapping(record["value"], value, (), ())
    }
    new_record = record | {"value": value}
    for key in _ANNOTATION_KEYS:
        annotations = record.get(key) or {}
        new_record[key] = {
            new_pointer: annotations[old_pointer]
            for new_pointer, old_pointer in pointer_mapping.items()
            if old_pointer in annotations
        } or None
    new_record[CORRECTED_KEY] = [
        new_pointer for new_pointer, old_pointer in pointer_mapping.items() if old_pointer is None
    ]
    if is_checked:
        return new_record | {"status": "ok", "error": None, "doubts": None, "alternatives": None}
    if record["status"] in ("error", "empty"):
        warnings = {"": "the value was entered manually, and is not yet marked as right"}
        return new_record | {"status": "doubtful", "doubts": warnings}
    return new_record | {"status": "doubtful" if new_record["doubts"] else "ok"}


def apply_correction(
    record: RecordDict, correction_match: CorrectionMatch | None, constraint: JsonConstraint | None
) -> tuple[RecordDict, str | None]:
    """Return the record to export, and a warning if an edit is invalid or not fully applied."""
    record = record | {CHECKED_KEY: False}
    if correction_match is not None and correction_match.is_stale:
        return _add_warning(record, STALE_CORRECTION_WARNING), STALE_CORRECTION_WARNING
    if correction_match is None:
        # Validate anyway, because the output file itself may have been edited.
        errors = (
            constraint.collect_validation_errors(record["value"])
            if constraint and record["status"] == "ok"
            else {}
        )
        warning = f"the value does not match the schema: {_format_errors(errors)}"
        return (_add_warning(record, warning), warning) if errors else (record, None)

    correction = correction_match.correction
    value = values.get_corrected_value(record, correction, constraint.view if constraint else None)
    if correction.stage == "aside":
        return replace_record_value(record, value, is_checked=False) | {"status": "aside"}, None
    is_checked = correction.stage == "ok"
    errors = constraint.collect_validation_errors(value) if constraint else {}
    if not is_checked:
        # Errors in unedited fields are already among the record's warnings.
        errors = {
            pointer: message
            for pointer, message in errors.items()
            if _is_edited(pointer, record["value"], value)
        }
    if errors:
        warning = f"the correction does not match the schema: {_format_errors(errors)}"
        reverted_value = _revert_invalid_fields(errors, value, record["value"])
        return _add_warning(
            replace_record_value(record, reverted_value, is_checked=False), warning
        ), warning
    new_record = replace_record_value(record, value, is_checked) | {CHECKED_KEY: is_checked}
    if (
        correction.legacy_first_value is not None
        and len(diff_values(record["value"], correction.legacy_first_value)) > 1
    ):
        return _add_warning(new_record, _LEGACY_DRAFT_WARNING), _LEGACY_DRAFT_WARNING
    return new_record, None


def _format_errors(errors: dict[str, str]) -> str:
    return "; ".join(f"{pointer or '(root)'}: {message}" for pointer, message in errors.items())


def _is_edited(pointer: str, old_value: Any, new_value: Any) -> bool:
    """Return True if the values differ at `pointer`, or at one of its ancestors or descendants."""
    return any(
        f"{pointer}/".startswith(f"{edited_pointer}/")
        or f"{edited_pointer}/".startswith(f"{pointer}/")
        for edited_pointer in diff_values(old_value, new_value)
    )


def _revert_invalid_fields(
    errors: dict[str, str], new_value: Any, old_value: Any, pointer: str = ""
) -> Any:
    """Return `new_value` with each field in `errors` reverted to its state in `old_value`.

    An invalid field or list item that `old_value` does not have is removed.
    """
    if not any(f"{error_pointer}/".startswith(f"{pointer}/") for error_pointer in errors):
        return new_value
    if pointer in errors or not isinstance(new_value, dict | list):
        return old_value
    if isinstance(new_value, dict):
        if not isinstance(old_value, dict):
            return old_value
        members = {
            key: _revert_invalid_fields(
                errors, new_value[key], old_value.get(key, _MISSING), pointer + format_pointer(key)
            )
            for key in new_value
        }
        return {key: member for key, member in members.items() if member is not _MISSING}
    old_items = old_value if isinstance(old_value, list) else []
    items = (
        _revert_invalid_fields(
            errors,
            new_value[new_index],
            _MISSING if old_index is None else old_items[old_index],
            f"{pointer}/{new_index}",
        )
        for new_index, old_index in enumerate(_align_items(old_items, new_value))
    )
    return [item for item in items if item is not _MISSING]


def _add_warning(record: RecordDict, warning: str) -> RecordDict:
    """Return `record` with `warning` added at the root, and "ok" downgraded to "doubtful"."""
    warnings = record.get("doubts") or {}
    status = "doubtful" if record["status"] == "ok" else record["status"]
    root_warning = "; ".join(filter(None, [warnings.get(""), warning]))
    return record | {"status": status, "doubts": warnings | {"": root_warning}}
