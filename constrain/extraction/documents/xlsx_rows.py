"""Reader that converts one sheet of an xlsx workbook to input rows."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

from constrain import ConstrainError, InvalidInput
from constrain.errors import import_optional_module
from constrain.extraction.documents import archives, number_formats, tables
from constrain.extraction.documents.tables import MalformedRow
from constrain.extraction.limits import MAX_WORKBOOK_BYTES


class UnevaluatedFormula(str):
    """A formula without a cached result, as in a workbook that a script generated."""


def read_xlsx_rows(
    source_name: str, file: IO[bytes], text_column: str, sheet_name: str | None
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `sheet_name`, or by default of the sheet that has `text_column`."""
    archives.list_archive_members(source_name, file, MAX_WORKBOOK_BYTES)
    try:
        with (
            open_workbook(file, data_only=True) as workbook,
            open_workbook(file, data_only=False) as formula_workbook,
        ):
            title = _select_sheet(source_name, workbook, text_column, sheet_name)
            rows = map(
                read_cell_values,
                workbook[title].iter_rows(),
                formula_workbook[title].iter_rows(),
                strict=True,
            )
            for row in tables.parse_table_rows(
                source_name, rows, text_column, can_cells_shift=False
            ):
                yield _clear_unevaluated_formulas(row, text_column)
    except ConstrainError:
        raise
    except Exception as error:
        # openpyxl raises arbitrary exception types for a damaged file.
        raise InvalidInput(
            f"{source_name} is damaged, or is not an xlsx workbook: {error}"
        ) from error


@contextlib.contextmanager
def open_workbook(file: IO[bytes], data_only: bool) -> Iterator[Any]:
    """Open `file` read-only, with cached results if `data_only` and with formulas otherwise."""
    openpyxl = import_optional_module("openpyxl", "xlsx")
    with warnings.catch_warnings():
        # openpyxl warns about styles and extensions, which do not affect cell values.
        warnings.simplefilter("ignore", UserWarning)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
    with contextlib.closing(workbook):
        for sheet in workbook.worksheets:
            # Some programs store incorrect dimensions, which would truncate the sheet.
            sheet.reset_dimensions()
        yield workbook


def _select_sheet(
    source_name: str, workbook: Any, text_column: str, requested_title: str | None
) -> str:
    """Return the title of the sheet to read. Raises `InvalidInput` if missing or ambiguous."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if requested_title is not None:
        if requested_title not in sheets:
            raise InvalidInput(
                f"{source_name} has no sheet {requested_title!r}; pass one of these with --sheet: "
                f"{', '.join(sheets)}"
            )
        return requested_title

    def has_text_column(title: str) -> bool:
        leading_rows = itertools.islice(
            filter(tables.count_nonblank_cells, sheets[title].values), tables.MAX_TITLE_ROWS
        )
        return tables.find_header_index(list(leading_rows), text_column) is not None

    matching_titles = list(filter(has_text_column, sheets))
    matching_titles = [
        title for title in matching_titles if sheets[title].sheet_state == "visible"
    ] or matching_titles
    if len(matching_titles) > 1:
        raise InvalidInput(
            f"{source_name} has the column {text_column!r} on several sheets; select one with "
            f"--sheet: {', '.join(matching_titles)}"
        )
    return str((matching_titles or list(sheets))[0])


def read_cell_values(result_cells: Any, formula_cells: Any) -> list[Any]:
    """Return the values of one row, with an `UnevaluatedFormula` for each missing result."""
    values: list[Any] = []
    for result, formula in zip(result_cells, formula_cells, strict=True):
        # A formula whose result is an empty string has the data type "str".
        if result.value is None and formula.data_type == "f" and result.data_type == "n":
            values.append(UnevaluatedFormula(formula.value))
        elif isinstance(result.value, str):
            values.append(re.sub(r"(_x000D_|\r)\n", "\n", result.value))
        elif type(result.value) is int and re.match(r"\W*00[-0 \\)]*$", result.number_format):
            # An identifier whose leading zeros exist only in its number format.
            values.append(number_formats.apply_number_format(result.value, result.number_format))
        else:
            values.append(result.value)
    return values


def _clear_unevaluated_formulas(row: dict[str, Any], text_column: str) -> dict[str, Any]:
    """Set unevaluated formulas to None. Return a `MalformedRow` if one is in `text_column`."""
    formulas = {
        column_name: cell
        for column_name, cell in row.items()
        if isinstance(cell, UnevaluatedFormula)
    }
    row.update(dict.fromkeys(formulas))
    for column_name, formula in formulas.items():
        if tables.normalize_column_name(column_name) == tables.normalize_column_name(text_column):
            reason = "the cell is a formula with no saved result; open the workbook and save it"
            return MalformedRow(row, reason, str(formula))
    return row
