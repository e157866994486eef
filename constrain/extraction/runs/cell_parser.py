"""Parser that rebuilds a record from the cells of a CSV or xlsx row, including manual edits."""

import json
import re
from typing import Any

from constrain import InvalidInput, SchemaView
from constrain.compiler.json_schema.view import TEMPORAL_FORMATS
from constrain.extraction.documents.tables import normalize_column_name
from constrain.extraction.runs import digests, formats
from constrain.utils.json_pointer import format_pointer

_MAX_SPREADSHEET_DIGITS = 11
"""A spreadsheet displays a longer integer in scientific notation."""


def _restore_column_names(cells: dict[str, Any], expected_names: list[str]) -> dict[str, Any]:
    """Rename the columns that differ from one of `expected_names` only in case or spacing."""
    missing_names = {
        normalize_column_name(name): name for name in expected_names if name not in cells
    }
    return {
        missing_names.get(normalize_column_name(name), name): cell for name, cell in cells.items()
    }


def parse_record_cells(
    cells: dict[str, Any], schema: SchemaView | None, location: str
) -> dict[str, Any]:
    """Return the record in `cells`, with each edited `value.NAME` cell merged into its value.

    Raises `InvalidInput`, prefixed with `location`, if the `value` column is missing, a JSON
    cell is malformed, or an edited `value` cell conflicts with a `value.NAME` cell.
    """
    fields = schema.all_properties if schema else {}
    cells = _restore_column_names(
        cells, [*formats.RESERVED_COLUMNS, *(f"value.{name}" for name in fields)]
    )
    if "value" not in cells:
        raise InvalidInput(f"{location} has no 'value' column; pass an output of constrain extract")
    record: dict[str, Any] = {}
    for name, cell in cells.items():
        if name in formats.JSON_COLUMNS:
            record[name] = _parse_json_cell(cell, f"{location}: {name!r}")
        elif not name.startswith("value."):
            record[name] = formats.unescape_formula(cell) or None if isinstance(cell, str) else cell

    value = record["value"]
    edits = {}
    for column, cell in cells.items():
        name = column.removeprefix("value.")
        original_value = value.get(name) if isinstance(value, dict) else None
        if name != column and _convert_to_text(cell) != formats.unescape_formula(
            formats.format_cell(original_value)
        ):
            field_type = fields[name].kind if name in fields else None
            is_text = field_type in ("string", *TEMPORAL_FORMATS) or isinstance(original_value, str)
            edits[name] = _parse_edited_cell(_convert_to_text(cell), is_text)
    # A spreadsheet saves 1.50 as 1.5 and true as TRUE. Such changes are not edits.
    edits = {name: edit for name, edit in edits.items() if edit != (value or {}).get(name)}
    edits = {
        name: edit
        for name, edit in edits.items()
        if not _is_reformatted_code(edit, (value or {}).get(name))
    }
    digest = digests.RecordDigest.from_record(record)
    if (
        edits
        and digest
        and digest.value_digest
        not in (digests.compute_value_digest(value), digests.UNKNOWN_VALUE_DIGEST)
    ):
        # The `value` cell was edited, so the differing field cells must hold the original value.
        if digests.compute_value_digest((value or {}) | edits) != digest.value_digest:
            column = f"value.{next(iter(edits))}"
            raise InvalidInput(
                f"{location}: the edited 'value' cell conflicts with {column!r}; make them equal"
            )
        edits = {}
    if edits:
        # A failed record has no value, so its unedited fields default to null.
        record["value"] = (value or dict.fromkeys(fields)) | edits
        edited_prefixes = tuple(f"{format_pointer(name)}/" for name in edits)
        warnings = (record.get("doubts") or {}).items()
        remaining_warnings = {
            pointer: warning
            for pointer, warning in warnings
            if not f"{pointer}/".startswith(edited_prefixes)
        }
        record |= {
            "status": "doubtful" if remaining_warnings else "ok",
            "error": None,
            "doubts": remaining_warnings or None,
        }
    return record


def _is_reformatted_code(cell: Any, original_value: Any) -> bool:
    """Return True if `cell` is the digit string `original_value` after conversion to a number.

    A spreadsheet saves the code 02134 as 2134, and a long code in the format 1.2E+15.
    """
    if not (
        isinstance(cell, str) and isinstance(original_value, str) and original_value.isdecimal()
    ):
        return False
    is_rounded = (
        re.fullmatch(r"\d([.,]\d+)?E\+\d+", cell) and len(original_value) > _MAX_SPREADSHEET_DIGITS
    )
    return bool(is_rounded) or cell == (original_value.lstrip("0") or "0")


def _convert_to_text(cell: Any) -> str:
    if hasattr(cell, "isoformat"):
        return str(cell.isoformat()).removesuffix("T00:00:00")
    return formats.unescape_formula(formats.format_cell(cell))


def _parse_json_cell(cell: Any, location: str) -> Any:
    text = _convert_to_text(cell)
    try:
        return json.loads(text) if text.strip() else None
    except ValueError as error:
        raise InvalidInput(f"{location} is not JSON ({error}); correct that cell") from None


def _parse_edited_cell(text: str, is_text: bool) -> Any:
    """Parse `text` as JSON unless `is_text` is set. Invalid JSON is returned as a string."""
    if not text or is_text:
        return text or None
    try:
        # A spreadsheet saves booleans as TRUE and FALSE.
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text
