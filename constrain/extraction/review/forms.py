"""Conversion of a record to the review page's form fields, and of form input to values."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from constrain import SchemaView
from constrain.compiler.json_schema.outline import format_json
from constrain.compiler.json_schema.view import TEMPORAL_FORMATS
from constrain.extraction.pipeline.dates import parse_temporal_value
from constrain.extraction.pipeline.extraction_schema import NUMERIC_KINDS
from constrain.extraction.pipeline.numbers import parse_amount
from constrain.extraction.review.corrected_records import CORRECTED_KEY, RecordDict
from constrain.extraction.review.values import get_choices, get_input_type, get_value_at_path
from constrain.extraction.runs.digests import compute_value_digest
from constrain.utils.json_lexer import JsonPath
from constrain.utils.json_pointer import format_pointer

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_EXAMPLES_BY_FORMAT = {
    "number": "1234.5",
    "decimal": "1234.50",
    "integer": "1234",
    "date": "2024-12-31",
    "time": "14:30:00Z",
    "time-local": "14:30:00",
    "date-time": "2024-12-31T14:30:00Z",
    "date-time-local": "2024-12-31T14:30:00",
    "duration": "P1DT2H",
}


def _convert_text(text: str, view: SchemaView | None) -> Any:
    """Convert `text` to the type of `view`, without locale-dependent parsing.

    Unconvertible input is returned as a string, so that it is saved and fails validation visibly.
    """
    input_type = get_input_type(view)
    stripped_text = text.strip()
    is_non_nullable_string = (
        view is not None and input_type == "string" and "null" not in view.all_types
    )
    if not stripped_text or (stripped_text == "null" and not is_non_nullable_string):
        return None
    if input_type in ("number", "integer") and _NUMBER_PATTERN.fullmatch(stripped_text):
        is_integer = input_type == "integer" or stripped_text.lstrip("+-").isdecimal()
        number = Decimal(stripped_text)
        if is_integer and number == number.to_integral_value():
            return int(number)
        return float(number) if math.isfinite(float(number)) else stripped_text
    if input_type in ("json", "choice", "group", "list"):
        try:
            return json.loads(stripped_text, parse_constant=str)
        except ValueError:
            return text
    return stripped_text


def parse_selected_text(selected_text: str, view: SchemaView | None, source_text: str) -> Any:
    """Convert `selected_text` to the type of `view`.

    An unambiguous number or date is parsed as in extraction, using the conventions of
    `source_text`.
    """
    input_type = get_input_type(view)
    if (
        input_type in NUMERIC_KINDS
        and len(amounts := parse_amount(selected_text, source_text, input_type == "integer")) == 1
    ):
        return _convert_text(f"{amounts[0]:f}", view)
    if input_type in TEMPORAL_FORMATS and view is not None:
        formats = {
            alternative.keywords["format"]
            for alternative in view.ways
            if "format" in alternative.keywords
        }
        parsed_time = parse_temporal_value(selected_text, source_text, None, formats)
        if parsed_time is not None and not parsed_time.warnings:
            return parsed_time.value
    return _convert_text(selected_text, view)


def parse_typed_text(typed_text: str, view: SchemaView | None, source_text: str) -> Any:
    """Convert `typed_text` with `parse_selected_text`, unless it is in the canonical format."""
    is_canonical = _NUMBER_PATTERN.fullmatch(typed_text.strip()) or re.match(
        r"\s*(\d{4}-|P[\dT]|\d\d:\d\d:)", typed_text
    )
    return (
        _convert_text(typed_text, view)
        if is_canonical
        else parse_selected_text(typed_text, view, source_text)
    )


def find_list_item_path(path: JsonPath) -> JsonPath | None:
    """Return the path of the outermost list item that contains `path`, or None."""
    return next(
        (path[: depth + 1] for depth, step in enumerate(path) if isinstance(step, int)), None
    )


class ReviewForm:
    """Builder of the JSON field tree that the review page renders for one record."""

    def __init__(
        self, record: RecordDict, validation_errors: dict[str, str], source_text: str | None
    ) -> None:
        self._record = record
        self._source_text = source_text
        self._validation_errors = dict(validation_errors)
        self._warnings = dict(record.get("doubts") or {})

    def build_fields(self, view: SchemaView) -> dict[str, Any]:
        """Return the root field, which also receives errors and warnings that match no field."""
        root = self._build_field(self._record["value"], view, (), "value")
        for key, unassigned in (
            ("validationError", self._validation_errors),
            ("warning", self._warnings),
        ):
            messages = [f"{pointer}: {message}" for pointer, message in unassigned.items()]
            root[key] = "; ".join(filter(None, [root[key], *messages]))
        return root

    def _get_annotation(self, name: str, pointer: str) -> Any:
        return (self._record.get(name) or {}).get(pointer)

    def _build_field(
        self, value: Any, view: SchemaView | None, path: JsonPath, name: str
    ) -> dict[str, Any]:
        pointer = format_pointer(*path)
        input_type = get_input_type(view)
        if value is not None and not isinstance(
            value, {"group": dict, "list": list}.get(input_type, object)
        ):
            input_type = "json"
        is_unquoted_string = isinstance(value, str) and input_type not in ("json", "choice")
        formats = [alternative.keywords.get("format") for alternative in view.ways] if view else []
        example = _EXAMPLES_BY_FORMAT.get(
            str(max(filter(None, formats), key=len, default=input_type))
        )
        validation_error = self._validation_errors.pop(pointer, "")
        if validation_error and value is None:
            validation_error = "A value is required."
        elif validation_error and example:
            is_unparsed = isinstance(value, str) and (
                input_type in TEMPORAL_FORMATS or not _NUMBER_PATTERN.fullmatch(value)
            )
            validation_error = (
                f"Invalid format. Example: {example}" if is_unparsed else validation_error
            )
        field = {
            "path": path,
            "itemDigest": self._compute_item_digest(path),
            "name": name,
            "description": view.description if view else "",
            "inputType": input_type,
            "example": example,
            # The value is sent as a string, because JavaScript would round a large number.
            "text": "" if value is None else value if is_unquoted_string else format_json(value),
            "isNull": value is None,
            "isNullable": view is None or "null" in view.all_types,
            "choices": [_build_option(choice) for choice in get_choices(view)],
            "validationError": validation_error,
            "warning": self._warnings.pop(pointer, ""),
            "isCorrected": pointer in self._record.get(CORRECTED_KEY, ()),
            "confidence": self._get_annotation("confidence", pointer),
            "alternatives": [
                _build_option(alternative)
                for alternative in self._get_annotation("alternatives", pointer) or ()
            ],
            "span": self._get_valid_span(pointer, value),
            "page": self._get_annotation("pages", pointer),
            "bbox": self._get_annotation("boxes", pointer),
        }
        if input_type in ("group", "list") and view is not None:
            field["members"] = self._build_members(value, view, path, name)
            field["text"] = ""
        return field

    def _compute_item_digest(self, path: JsonPath) -> str | None:
        item_path = find_list_item_path(path)
        return (
            None
            if item_path is None
            else compute_value_digest(get_value_at_path(self._record["value"], item_path))
        )

    def _build_members(
        self, value: Any, view: SchemaView, path: JsonPath, name: str
    ) -> list[dict[str, Any]]:
        if value is None:
            return []
        if isinstance(value, list):
            item_view = view.at([0])
            return [
                self._build_field(item, item_view, (*path, index), f"{name} {index + 1}")
                for index, item in enumerate(value)
            ]
        keys = dict.fromkeys([*view.all_properties, *value])
        return [
            self._build_field(value.get(key), view.at([key]), (*path, key), key) for key in keys
        ]

    def _get_valid_span(self, pointer: str, value: Any) -> Any:
        """Return the span of `pointer`, or None if the source text at that span has changed."""
        span = self._get_annotation("spans", pointer)
        if span is None or self._source_text is None:
            return None
        expected_text = self._get_annotation("written", pointer) or str(value)
        return (
            span if self._source_text[span[0] : span[1]].split() == expected_text.split() else None
        )


def _build_option(value: Any) -> dict[str, str]:
    label = {True: "yes", False: "no"}[value] if isinstance(value, bool) else value
    return {
        "label": label if isinstance(label, str) else format_json(value),
        "json": format_json(value),
    }
