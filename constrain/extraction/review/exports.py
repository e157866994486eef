"""Serializers for xlsx, CSV and Parquet. Values that a format would alter are written as text."""

import csv
import datetime
import io
import json
import re
from decimal import Decimal
from typing import Any

from constrain import InvalidOption
from constrain.errors import import_optional_module
from constrain.extraction.review.table import ExportColumn
from constrain.extraction.runs.formats import format_cell

_MAX_EXCEL_ROWS = 1_048_576
_MAX_EXCEL_COLUMNS = 16_384
_MAX_EXCEL_CELL_LENGTH = 32_767
_EXCEL_INTEGER_LIMIT = 10**15
_MIN_EXCEL_YEAR = 1901
_MAX_COLUMN_WIDTH = 50
_MAX_SHEET_NAME_LENGTH = 31
_MAX_EXCEL_DIGITS = 15
_NUMBER_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
}


def _convert_to_text(cell: Any) -> str | None:
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    if isinstance(cell, Decimal):
        return f"{cell:f}"
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _transpose_columns(columns: list[ExportColumn]) -> list[tuple[Any, ...]]:
    """Transpose `columns` into rows, starting with the header row."""
    return list(zip(*([column.name, *column.cells] for column in columns), strict=True))


def export_csv(columns: list[ExportColumn]) -> bytes:
    buffer = io.StringIO()
    for row in _transpose_columns(columns):
        typed_flags = [isinstance(cell, datetime.date | datetime.time | Decimal) for cell in row]
        cells = zip(row, typed_flags, strict=True)
        csv.writer(buffer).writerow(
            _convert_to_text(cell) if is_typed else format_cell(cell) for cell, is_typed in cells
        )
    # Without a byte order mark, Excel decodes the file as Windows-1252.
    return buffer.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _is_native_excel_value(cell: Any) -> bool:
    """Return True if Excel can store `cell` as a non-text value without loss."""
    if isinstance(cell, Decimal):
        return len(cell.normalize().as_tuple().digits) <= _MAX_EXCEL_DIGITS
    if isinstance(cell, datetime.date | datetime.time):
        return (
            getattr(cell, "tzinfo", None) is None and getattr(cell, "year", 9999) >= _MIN_EXCEL_YEAR
        )
    return (
        cell is None
        or isinstance(cell, float)
        or (isinstance(cell, int) and abs(cell) < _EXCEL_INTEGER_LIMIT)
    )


def export_xlsx(sheets: dict[str, list[ExportColumn]]) -> bytes:
    """Return a workbook with one worksheet for each item of `sheets`.

    Raises `InvalidOption` if a table or a cell exceeds Excel's limits.
    """
    buffer = io.BytesIO()
    # If XlsxWriter used temporary files, a full disk would leave the workbook partially closed.
    workbook = import_optional_module("xlsxwriter", "xlsx").Workbook(buffer, {"in_memory": True})
    styles = {
        cell_type: workbook.add_format({"num_format": number_format})
        for cell_type, number_format in _NUMBER_FORMATS.items()
    }
    styles[str] = workbook.add_format({"quote_prefix": True})
    used_titles: set[str] = set()
    for name, columns in sheets.items():
        title = re.sub(r"[][:*?/\\'\x00-\x1f]", " ", name)[:_MAX_SHEET_NAME_LENGTH]
        sheet = workbook.add_worksheet(None if title.lower() in used_titles else title)
        used_titles.add(title.lower())
        sheet.set_row(0, None, workbook.add_format({"bold": True}))
        _write_sheet(sheet, columns, styles)
    workbook.close()
    return buffer.getvalue()


def _write_sheet(sheet: Any, columns: list[ExportColumn], styles: dict[type, Any]) -> None:
    rows = _transpose_columns(columns)
    if len(rows) > _MAX_EXCEL_ROWS or len(columns) > _MAX_EXCEL_COLUMNS:
        raise InvalidOption(
            f"{len(rows):,} rows of {len(columns):,} columns exceed Excel's limit of "
            f"{_MAX_EXCEL_ROWS:,} rows and {_MAX_EXCEL_COLUMNS:,} columns; export CSV or Parquet"
        )
    for row_index, row in enumerate(rows):
        for column_index, cell in enumerate(row):
            if _is_native_excel_value(cell):
                sheet.write(row_index, column_index, cell, styles.get(type(cell)))
                continue
            text = (_convert_to_text(cell) or "").encode(errors="backslashreplace").decode()
            if len(text) > _MAX_EXCEL_CELL_LENGTH:
                raise InvalidOption(
                    f"column {columns[column_index].name!r} of record {row[0]} has {len(text):,} "
                    f"characters, but an Excel cell holds at most {_MAX_EXCEL_CELL_LENGTH:,}; "
                    "export CSV or Parquet"
                )
            # XlsxWriter would write a string that is enclosed in these tags as unescaped XML.
            if text.startswith("<r>") and text.endswith("</r>"):
                sheet.write_rich_string(row_index, column_index, text[:1], text[1:2], text[2:])
                continue
            # The quote prefix stops text that starts with = from becoming a formula on editing.
            sheet.write_string(
                row_index, column_index, text, styles[str] if format_cell(text) != text else None
            )
    for column_index, column in enumerate(columns):
        max_length = max(len(_convert_to_text(cell) or "") for cell in [column.name, *column.cells])
        sheet.set_column(column_index, column_index, min(max_length + 4, _MAX_COLUMN_WIDTH))
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(rows) - 1, len(columns) - 1)


def export_parquet(columns: list[ExportColumn]) -> bytes:
    pyarrow = import_optional_module("pyarrow", "parquet")
    parquet = import_optional_module("pyarrow.parquet", "parquet")
    buffer = io.BytesIO()
    arrays = [_create_arrow_array(pyarrow, column) for column in columns]
    parquet.write_table(pyarrow.table(arrays, names=[column.name for column in columns]), buffer)
    return buffer.getvalue()


def _create_arrow_array(pyarrow: Any, column: ExportColumn) -> Any:
    """Convert `column` to a typed Arrow array, or to a string array if no type represents it."""
    timezone_flags = {
        getattr(cell, "tzinfo", None) is not None for cell in column.cells if cell is not None
    }
    arrow_types = {
        "boolean": pyarrow.bool_(),
        "integer": pyarrow.int64(),
        "number": pyarrow.float64(),
        "date": pyarrow.date32(),
        "array": None,
        "decimal": None,
    }
    if True not in timezone_flags:
        arrow_types |= {"time": pyarrow.time64("us"), "date-time": pyarrow.timestamp("us")}
    elif False not in timezone_flags:
        arrow_types["date-time"] = pyarrow.timestamp("us", "UTC")
    if column.data_type in arrow_types:
        try:
            array = pyarrow.array(column.cells, arrow_types[column.data_type])
        except pyarrow.ArrowException, OverflowError, UnicodeError:
            # The column has an integer beyond 64 bits, or a list with mixed item types.
            array = None
        # Parquet cannot store a struct without fields.
        if array is not None and "struct<>" not in str(array.type):
            return array
    texts = (_convert_to_text(cell) for cell in column.cells)
    return pyarrow.array(
        [text and text.encode(errors="backslashreplace").decode() for text in texts],
        pyarrow.string(),
    )
