"""Conversion of records to tables with typed columns."""

import datetime
import decimal
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from constrain import InvalidOption, SchemaView
from constrain.extraction.review.corrected_records import CHECKED_KEY, CORRECTED_KEY, RecordDict
from constrain.extraction.runs.formats import RESERVED_COLUMNS
from constrain.utils.json_pointer import format_pointer

type FieldPath = tuple[str, ...]

_MAX_FLATTEN_DEPTH = 8
"""The depth to which nested objects are flattened. It also bounds a recursive schema."""
_TRAILING_COLUMNS = ("error", "doubts", "overruled", "alternatives")
_JSON_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_TEMPORAL_CLASSES = {"date": datetime.date, "time": datetime.time, "date-time": datetime.datetime}


class ExportColumn(NamedTuple):
    name: str
    data_type: str
    """A value of `SchemaView.kind`, or "json" if the cells have mixed types."""
    cells: list[Any]


class _ExportRow(NamedTuple):
    record: RecordDict
    cells: dict[FieldPath, Any]
    item_index: int | None = None
    """The index of this row's item in the exploded list."""


def _iterate_schema_columns(
    schema: SchemaView | None, path: FieldPath, exploded_path: FieldPath | None
) -> Iterator[tuple[FieldPath, str | None]]:
    """Yield the path and type of each column in `schema`, expanding the list `exploded_path`."""
    if path == exploded_path:
        schema = schema and schema.at([0])
    if schema is None:
        return
    if schema.all_properties and schema.kind in ("object", None) and len(path) < _MAX_FLATTEN_DEPTH:
        for name, property_schema in schema.all_properties.items():
            yield from _iterate_schema_columns(property_schema, (*path, name), exploded_path)
    elif schema.kind != "object":
        yield path, schema.kind


def _flatten_value(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if isinstance(value, dict) and len(path) < _MAX_FLATTEN_DEPTH:
        for name, member in value.items():
            yield from _flatten_value(member, (*path, name))
    elif value is not None:
        yield path, value


def _build_rows(record: RecordDict, exploded_path: FieldPath | None) -> list[_ExportRow]:
    """Return one row per item of the list at `exploded_path`, or one row if it has no items."""
    cells = dict(_flatten_value(record["value"], ()))
    if exploded_path is None or not isinstance(cells.get(exploded_path), list):
        return [_ExportRow(record, cells)]
    items = enumerate(cells.pop(exploded_path))
    rows = [
        _ExportRow(record, cells | dict(_flatten_value(item, exploded_path)), index)
        for index, item in items
    ]
    return rows or [_ExportRow(record, cells)]


def _find_list_paths(records: list[RecordDict], schema: SchemaView | None) -> dict[str, FieldPath]:
    """Return the path of each list in `schema` or `records`, by its dotted name."""
    cells = (cell for record in records for cell in _flatten_value(record["value"], ()))
    list_paths = [
        path
        for path, data_type in _iterate_schema_columns(schema, (), None)
        if data_type == "array"
    ]
    list_paths += [path for path, cell in cells if isinstance(cell, list)]
    return {".".join(path) or "value": path for path in list_paths}


def build_sheets(
    records: list[RecordDict], schema: SchemaView | None, include_provenance: bool
) -> dict[str, list[ExportColumn]]:
    """Return a "records" sheet, and one sheet with the items of each list of objects.

    In the "records" sheet, the column of such a list contains its item count.
    """
    record_columns = build_columns(records, schema, None, include_provenance)
    sheets = {"records": record_columns}
    for name, path in _find_list_paths(records, schema).items():
        rows = [
            row
            for record in records
            for row in _build_rows(record, path)
            if row.item_index is not None
        ]
        field_paths = dict.fromkeys(
            field_path for field_path, _ in _iterate_schema_columns(schema, (), path)
        )
        field_paths |= dict.fromkeys(field_path for row in rows for field_path in row.cells)
        item_paths = [
            field_path
            for field_path in field_paths
            if field_path[: len(path)] == path and field_path != path
        ]
        if not item_paths:
            continue
        id_column = _build_column("id", None, [row.record["id"] for row in rows])
        item_number_column = ExportColumn(
            "item", "integer", [(row.item_index or 0) + 1 for row in rows]
        )
        data_types = dict(_iterate_schema_columns(schema, (), path))
        columns = _build_field_columns(
            rows,
            {field_path: data_types.get(field_path) for field_path in item_paths},
            path,
            set(),
            include_provenance,
        )
        sheets[name if name not in sheets else f"value.{name}"] = [
            id_column,
            item_number_column,
            *columns,
        ]
        for index, column in enumerate(record_columns):
            if column.name in (name, f"value.{name}") and column.data_type == "array":
                item_counts = [None if cell is None else len(cell) for cell in column.cells]
                record_columns[index] = ExportColumn(column.name, "integer", item_counts)
    return sheets


def build_columns(
    records: list[RecordDict],
    schema: SchemaView | None,
    exploded_field: str | None,
    include_provenance: bool,
) -> list[ExportColumn]:
    """Return one table for `records`, with one row per item of `exploded_field` if it is set.

    `include_provenance` adds each field's page, source text, warning and corrected flag. Raises
    `InvalidOption` if `exploded_field` is not a list.
    """
    list_paths = {} if exploded_field is None else _find_list_paths(records, schema)
    if exploded_field is not None and exploded_field not in list_paths:
        raise InvalidOption(
            f"--explode {exploded_field} is not a list field; "
            f"the lists are: {', '.join(list_paths) or 'none'}"
        )
    exploded_path = None if exploded_field is None else list_paths[exploded_field]
    rows = [row for record in records for row in _build_rows(record, exploded_path)]
    data_types = dict(_iterate_schema_columns(schema, (), exploded_path))
    data_types |= {path: data_types.get(path) for row in rows for path in row.cells}
    record_keys = dict.fromkeys(key for record in records for key in record)
    passthrough_names = [
        name for name in record_keys if name not in (*RESERVED_COLUMNS, CORRECTED_KEY, CHECKED_KEY)
    ]

    def build_record_column(name: str) -> ExportColumn:
        format_value = _format_warnings if name == "doubts" else lambda cell: cell
        return _build_column(name, None, [format_value(row.record.get(name)) for row in rows])

    field_columns = _build_field_columns(
        rows,
        data_types,
        exploded_path,
        {"id", "status", *passthrough_names, *_TRAILING_COLUMNS},
        include_provenance,
    )
    checked_name = "checked"
    while checked_name in {*passthrough_names, *(column.name for column in field_columns)}:
        checked_name = f"review.{checked_name}"
    checked_column = ExportColumn(
        checked_name, "boolean", [bool(row.record.get(CHECKED_KEY)) for row in rows]
    )
    return [
        build_record_column("id"),
        build_record_column("status"),
        *field_columns,
        *map(build_record_column, passthrough_names),
        *map(build_record_column, _TRAILING_COLUMNS),
        checked_column,
    ]


def _format_warnings(warnings: dict[str, str] | None) -> str | None:
    lines = (
        f"{pointer[1:]}: {warning}" if pointer else warning
        for pointer, warning in (warnings or {}).items()
    )
    return "\n".join(lines) or None


def _build_field_columns(
    rows: list[_ExportRow],
    data_types: dict[FieldPath, str | None],
    exploded_path: FieldPath | None,
    used_names: set[str],
    include_provenance: bool,
) -> list[ExportColumn]:
    """Return a column for each path in `data_types`, adding its unique name to `used_names`."""
    columns = []
    for path, data_type in data_types.items():
        name = ".".join(path) or "value"
        while name in used_names:
            name = f"value.{name}"
        used_names.add(name)
        columns.append(_build_column(name, data_type, [row.cells.get(path) for row in rows]))
        if include_provenance:
            columns += _build_provenance_columns(name, path, rows, exploded_path)
    return columns


def _build_provenance_columns(
    name: str, path: FieldPath, rows: list[_ExportRow], exploded_path: FieldPath | None
) -> list[ExportColumn]:
    pages, source_texts, warnings, corrected_flags = [], [], [], []
    for record, cells, item_index in rows:
        pointer = format_pointer(*path)
        if (
            exploded_path is not None
            and item_index is not None
            and path[: len(exploded_path)] == exploded_path
        ):
            pointer = format_pointer(*exploded_path, item_index, *path[len(exploded_path) :])
        pages.append((record.get("pages") or {}).get(pointer))
        verbatim_text = str(cells.get(path)) if pointer in (record.get("spans") or {}) else None
        source_texts.append((record.get("written") or {}).get(pointer, verbatim_text))
        record_warnings = (record.get("doubts") or {}).items()
        field_warnings = [
            warning
            for warning_pointer, warning in record_warnings
            if f"{warning_pointer}/".startswith(f"{pointer}/")
        ]
        warnings.append("; ".join(field_warnings) or None)
        corrected_flags.append(pointer in record.get(CORRECTED_KEY, ()))
    return [
        ExportColumn(f"{name} (page)", "integer", pages),
        ExportColumn(f"{name} (as written)", "string", source_texts),
        ExportColumn(f"{name} (doubt)", "string", warnings),
        ExportColumn(f"{name} (corrected)", "boolean", corrected_flags),
    ]


def _build_column(name: str, declared_type: str | None, cells: list[Any]) -> ExportColumn:
    """Return a column of `declared_type` if all `cells` conform to it, or else infer the type."""
    cell_types = {_JSON_TYPE_NAMES.get(type(cell), "json") for cell in cells if cell is not None}
    if (
        declared_type in _TEMPORAL_CLASSES
        and cell_types <= {"string"}
        and (temporal_cells := _parse_temporal_cells(declared_type, cells)) is not None
    ):
        return ExportColumn(name, declared_type, temporal_cells)
    if declared_type == "decimal" and all(map(_is_decimal_cell, cells)):
        return ExportColumn(
            name,
            declared_type,
            [None if cell is None else decimal.Decimal(str(cell)) for cell in cells],
        )
    if cell_types == {"integer", "number"} or (
        cell_types == {"integer"} and declared_type == "number"
    ):
        cell_types = {"number"}
    if not cell_types:
        return ExportColumn(name, declared_type or "string", cells)
    return ExportColumn(name, cell_types.pop() if len(cell_types) == 1 else "json", cells)


def _parse_temporal_cells(data_type: str, cells: list[Any]) -> list[Any] | None:
    """Parse ISO 8601 `cells`. Return None if Python cannot represent one, such as a leap second."""
    temporal_class: Any = _TEMPORAL_CLASSES[data_type]
    try:
        return [cell and temporal_class.fromisoformat(cell.upper()) for cell in cells]
    except ValueError:
        return None


def _is_decimal_cell(cell: Any) -> bool:
    """Return True if `cell` is None or a decimal number, as opposed to a code such as 007."""
    return cell is None or re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", str(cell)) is not None
