"""Column selection for input rows. Names are matched regardless of case and spacing."""

import datetime
import decimal
import functools
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from constrain import ConstrainError, InvalidInput
from constrain.extraction.documents.document_reader import DocumentFile
from constrain.extraction.documents.tables import (
    DuplicateColumn,
    MalformedRow,
    create_missing_column_error,
    normalize_column_name,
)
from constrain.extraction.documents.text_decoding import emit_input_warning
from constrain.extraction.rows.sources import InputSource

_MAX_LOOKAHEAD_ROWS = 1000
_MISSING: Any = object()


class InputRow(NamedTuple):
    id: Any
    text: str | None
    passthrough_cells: dict[str, Any]
    expected_value: Any = None
    error: str | None = None
    has_positional_id: bool = False
    """True if `id` is the row number, because the row has no ID column."""
    file: DocumentFile | None = None
    """The document from which `load_text` reads `text`."""

    def copy_unloaded(self) -> InputRow:
        """Return a copy without the cached file content, to reduce memory use."""
        if self.file is None:
            return self
        file = self.file.copy_unloaded()
        passthrough_cells = {
            name: file if cell is self.file else cell
            for name, cell in self.passthrough_cells.items()
        }
        return self._replace(file=file, passthrough_cells=passthrough_cells)

    def load_text(self) -> InputRow:
        """Return this row with `text` read from `file`, or with `error` set if reading fails."""
        if self.file is None or self.text is not None:
            return self
        try:
            row = self._replace(text=self.file.read_text())
        except ConstrainError as error:
            row = self._replace(error=str(error))
        passthrough_cells = {
            name: row.text if cell is self.file else cell
            for name, cell in self.passthrough_cells.items()
        }
        return row._replace(passthrough_cells=passthrough_cells)


@functools.lru_cache(256)
def _resolve_column_key(keys: tuple[str, ...], column_name: str) -> str | None:
    """Return the key that matches `column_name`, or None. Raises `InvalidInput` if ambiguous."""
    if column_name in keys:
        return column_name
    matching_keys = [
        key for key in keys if normalize_column_name(key) == normalize_column_name(column_name)
    ]
    if len(matching_keys) > 1:
        raise InvalidInput(
            f"the column name {column_name!r} matches each of {matching_keys}; pass the exact name"
        )
    return matching_keys[0] if matching_keys else None


def _get_cell(row: dict[str, Any], column_name: str, default: Any = None) -> Any:
    key = _resolve_column_key(tuple(row), column_name)
    return default if key is None else _to_json_value(row[key])


def _to_json_value(cell: Any) -> Any:
    """Convert `cell` to a JSON-compatible value. Raises `InvalidInput` for a `DuplicateColumn`."""
    match cell:
        case DuplicateColumn():
            raise InvalidInput(
                f"{cell.source_name} has more than one column {cell.column_name!r}; rename one"
            )
        case dict():
            return {str(key): _to_json_value(item) for key, item in cell.items()}
        case list() | tuple():
            return list(map(_to_json_value, cell))
        case decimal.Decimal():
            return float(cell) if decimal.Decimal(repr(float(cell))) == cell else str(cell)
        case float():
            return cell if math.isfinite(cell) else None
        case bytes():
            return cell.decode(errors="backslashreplace")
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return cell if cell is None or isinstance(cell, str | int | DocumentFile) else str(cell)


@dataclass(frozen=True)
class ColumnSelection:
    text_column: str
    id_column: str | None = None
    """If None, the column "id" is used if it exists, and otherwise the row number."""
    passthrough_columns: tuple[str, ...] = ()
    expected_column: str | None = None

    def read_rows(self, source: InputSource) -> Iterator[InputRow]:
        """Yield an `InputRow` with the selected columns for each row of `source`."""
        rows = source.iter_rows()
        leading_rows = self._validate_columns(source.name, rows)
        seen_id_states: set[bool] = set()
        for row_number, row in enumerate(itertools.chain(leading_rows, rows), start=1):
            if not (self.id_column or isinstance(row, MalformedRow) or len(seen_id_states) == 2):
                seen_id_states.add(_resolve_column_key(tuple(row), "id") is None)
                if len(seen_id_states) == 2:
                    emit_input_warning(
                        f"{source.name}: some rows have no id, so their row numbers are used "
                        "instead"
                    )
            text = _get_cell(row, self.text_column, _MISSING)
            error = None
            if isinstance(row, MalformedRow):
                text = row.raw_text
                error = row.reason
            elif text is _MISSING:
                text = _to_json_value(row)
                error = f"the row has no column {self.text_column!r}"
            file = text if isinstance(text, DocumentFile) else None
            if file is not None:
                text = None
            if not (text is None or isinstance(text, str)):
                text = json.dumps(text, ensure_ascii=False)
            yield InputRow(
                _get_cell(row, self.id_column)
                if self.id_column
                else _get_cell(row, "id", row_number),
                text,
                {name: _get_cell(row, name) for name in self.passthrough_columns},
                self._parse_expected_value(row, f"{source.name}, row {row_number}"),
                error,
                has_positional_id=not self.id_column
                and _resolve_column_key(tuple(row), "id") is None,
                file=file,
            )

    def _validate_columns(
        self, source_name: str, rows: Iterator[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        """Consume `rows` until every selected column has occurred, and return the consumed rows.

        Several rows can be necessary because JSON rows may omit keys. Raises `InvalidInput` if a
        column does not occur in the first `_MAX_LOOKAHEAD_ROWS` rows.
        """
        flag_by_column = {
            self.text_column: "--column",
            self.id_column: "--id-column",
            self.expected_column: "--expected",
        }
        missing_columns = {
            column_name: flag
            for column_name, flag in (
                flag_by_column | dict.fromkeys(self.passthrough_columns, "--keep")
            ).items()
            if column_name
        }
        leading_rows = []
        for row in itertools.islice(rows, _MAX_LOOKAHEAD_ROWS):
            leading_rows.append(row)
            missing_columns = {
                column_name: flag
                for column_name, flag in missing_columns.items()
                if _resolve_column_key(tuple(row), column_name) is None
            }
            if not missing_columns:
                break
        available_columns = dict.fromkeys(key for row in leading_rows for key in row)
        if leading_rows and not available_columns and isinstance(leading_rows[0], MalformedRow):
            raise InvalidInput(
                f"{source_name} has no readable row ({leading_rows[0].reason}); try --format"
            )
        for column, flag in missing_columns.items() if leading_rows else ():
            raise create_missing_column_error(source_name, column, flag, available_columns)
        return leading_rows

    def _parse_expected_value(self, row: dict[str, Any], location: str) -> Any:
        cell = None if self.expected_column is None else _get_cell(row, self.expected_column)
        if not isinstance(cell, str):
            return cell
        try:
            return json.loads(cell) if cell.strip() else None
        except ValueError as error:
            raise InvalidInput(
                f"{location}: {self.expected_column!r} is not JSON ({error})"
            ) from None
