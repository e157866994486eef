"""CSV reader and conversion of table rows to dicts.

The header is the first row that contains the name of the text column.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from constrain import InvalidInput
from constrain.extraction.documents import text_decoding

_MAX_COLUMN_NAME_LENGTH = 1000
_DELIMITERS = ",;\t|"
# A noncharacter, for single-column files, which can contain any usual delimiter unquoted.
_NO_DELIMITER = "\ufdd0"
MAX_TITLE_ROWS = 50


class MalformedRow(dict[str, Any]):
    """The readable cells of a malformed row, which produces an error record."""

    def __init__(self, cells: dict[str, Any], reason: str, raw_text: str) -> None:
        super().__init__(cells)
        self.reason = reason
        self.raw_text = raw_text


class DuplicateColumn(NamedTuple):
    """A placeholder for the cells of two columns with the same name. Selecting it is an error."""

    source_name: str
    column_name: str


def normalize_column_name(name: Any) -> str:
    """Return `name` case-folded, with runs of whitespace, "_" and "-" replaced by one space."""
    text = str(name)
    if len(text) > _MAX_COLUMN_NAME_LENGTH:
        # Every cell of the leading rows is compared as a column name, even one of many megabytes.
        return text
    return re.sub(r"[\s_-]+", " ", text.replace("\ufeff", "")).strip().casefold()


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def count_nonblank_cells(cells: Sequence[Any]) -> int:
    return sum(not _is_blank(cell) for cell in cells)


def find_header_index(rows: Sequence[Sequence[Any]], column_name: str) -> int | None:
    """Return the index of the first of `rows` that contains `column_name`, or None."""
    matching_indices = [
        index
        for index, row in enumerate(rows)
        if normalize_column_name(column_name) in map(normalize_column_name, row)
    ]
    return matching_indices[0] if matching_indices else None


def create_missing_column_error(
    source_name: str, column_name: str, flag: str, available_columns: Iterable[Any]
) -> InvalidInput:
    column_list = ", ".join(
        f"{str(column).strip():.40}" for column in available_columns if not _is_blank(column)
    )
    return InvalidInput(
        f"{source_name} has no column {column_name!r}; name one with {flag}. Available columns: "
        f"{column_list or 'none'}"
    )


def _select_header_row(
    source_name: str, leading_rows: list[Sequence[Any]], text_column: str
) -> int:
    """Return the index of the header in `leading_rows`.

    Raises `InvalidInput` if no row contains `text_column`, or if the row that does appears to be
    data.
    """
    header_index = find_header_index(leading_rows[:MAX_TITLE_ROWS], text_column)
    if header_index is None:
        raise create_missing_column_error(
            source_name,
            text_column,
            "--column",
            max(leading_rows[:MAX_TITLE_ROWS], key=count_nonblank_cells),
        )
    header = leading_rows[header_index]
    column_index = list(map(normalize_column_name, header)).index(
        normalize_column_name(text_column)
    )
    similar_rows = [
        row
        for row in leading_rows[:header_index]
        if len(row) == len(header) and count_nonblank_cells(row) >= count_nonblank_cells(header) > 1
    ]
    if not similar_rows or not count_nonblank_cells(leading_rows[header_index - 1]):
        return header_index
    # A similar row precedes it, so this may be a data row with a cell equal to the column name.
    data_rows = (
        row
        for row in leading_rows[header_index + 1 :]
        if column_index < len(row) and not _is_header(row, header)
    )
    is_name_repeated = any(
        normalize_column_name(row[column_index]) == normalize_column_name(text_column)
        for row in data_rows
    )
    if (
        is_name_repeated
        or len(similar_rows) > 1
        or any(str(cell).strip().isdecimal() for cell in header)
    ):
        raise create_missing_column_error(source_name, text_column, "--column", similar_rows[0])
    text_decoding.emit_input_warning(
        f"{source_name}: using {list(header)} for the header, and skipping the rows above it as a "
        "title"
    )
    return header_index


def _is_header(row: Sequence[Any], header: Sequence[Any]) -> bool:
    """Return True if `row` repeats `header`, as happens in concatenated files."""
    if normalize_column_name(row[0] if row else "") != normalize_column_name(header[0]):
        return False
    names = ["" if cell is None else normalize_column_name(cell) for cell in row[: len(header)]]
    return names == ["" if cell is None else normalize_column_name(cell) for cell in header]


def parse_table_rows(
    source_name: str, rows: Iterator[Sequence[Any]], text_column: str, can_cells_shift: bool
) -> Iterator[dict[str, Any]]:
    """Yield each data row as a dict, or as a `MalformedRow` if it has too many cells.

    Set `can_cells_shift` for formats in which an unquoted delimiter shifts the following cells.
    """
    leading_rows = list(
        itertools.islice(
            itertools.dropwhile(lambda row: not count_nonblank_cells(row), rows), 2 * MAX_TITLE_ROWS
        )
    )
    if not leading_rows:
        return
    header_index = _select_header_row(source_name, leading_rows, text_column)
    full_width = len(leading_rows[header_index])
    header = ["" if cell is None else str(cell) for cell in leading_rows[header_index]]
    while _is_blank(header[-1]):
        header.pop()
    duplicate_columns = {
        cell: DuplicateColumn(source_name, cell) for cell in header if header.count(cell) > 1
    }
    # Some programs append a delimiter to every row except the header.
    usual_width = min(
        (len(row) for row in leading_rows[header_index + 1 :] if len(row) >= full_width), default=0
    )

    for row in itertools.chain(leading_rows[header_index + 1 :], rows):
        # In a single-column table, a quoted empty cell is an empty text and not a blank row.
        is_blank_row = not count_nonblank_cells(row) and (len(header) > 1 or list(row) != [""])
        has_byte_order_mark = bool(row) and str(row[0]).startswith("\ufeff")
        if is_blank_row or ((len(header) > 1 or has_byte_order_mark) and _is_header(row, header)):
            continue
        cells = dict(zip(header, itertools.chain(row, itertools.repeat(None)), strict=False))
        cells |= duplicate_columns
        has_extra_cells = len(row) > max(usual_width, full_width) and not _is_blank(
            row[full_width - 1]
        )
        if count_nonblank_cells(row[full_width:]) or (can_cells_shift and has_extra_cells):
            reason = (
                f"the row has {len(row)} cells but the header has {len(header)}; is a quote "
                "missing?"
            )
            cells = MalformedRow(cells, reason, " | ".join(map(str, row)))
        yield cells


def _detect_delimiter(lines: list[str], text_column: str) -> str:
    """Return the delimiter that splits the header into the most cells."""

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        rows = [
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines
        ]
        header_index = find_header_index(rows, text_column)
        if header_index is None:
            return False, 0, max(map(len, rows[:5]), default=0)
        return True, -header_index, len(rows[header_index])

    return max(_NO_DELIMITER + _DELIMITERS, key=score_delimiter)


def read_csv(
    source_name: str, file: IO[str], text_column: str, delimiter: str | None, enable_quoting: bool
) -> Iterator[dict[str, Any]]:
    """Yield the rows of a CSV `file`, detecting the delimiter if `delimiter` is None.

    Raises `InvalidInput` if the quoting is invalid or `text_column` is missing.
    """
    csv.field_size_limit(2**31 - 1)
    leading_lines = list(itertools.islice(itertools.dropwhile(str.isspace, file), MAX_TITLE_ROWS))
    delimiter = delimiter or _detect_delimiter(leading_lines, text_column)
    reader = csv.reader(
        itertools.chain(leading_lines, file),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if enable_quoting else csv.QUOTE_NONE,
        skipinitialspace=_has_space_after_delimiter(leading_lines, delimiter, text_column),
        # Without strict mode, an unmatched quote would merge all following rows into one cell.
        strict=True,
    )
    last_valid_line = 0

    def iter_rows() -> Iterator[list[str]]:
        nonlocal last_valid_line
        has_warned = False
        for row in reader:
            if not has_warned and _has_merged_rows(row, delimiter):
                has_warned = True
                text_decoding.emit_input_warning(
                    f"{source_name}: lines {last_valid_line + 1} to {reader.line_num} are one row "
                    "because of quotes; if quotes are literal characters in this file, pass "
                    "--no-quotes"
                )
            last_valid_line = reader.line_num
            yield row

    try:
        yield from parse_table_rows(source_name, iter_rows(), text_column, can_cells_shift=True)
    except csv.Error as error:
        raise InvalidInput(
            f"{source_name}, between lines {last_valid_line + 1} and {reader.line_num}: invalid "
            f"quoting ({error}); correct it, or pass --no-quotes if quotes are literal characters "
            "in this file"
        ) from None


def _has_space_after_delimiter(lines: list[str], delimiter: str, text_column: str) -> bool:
    """Return True if a space follows each delimiter as padding, and is not cell content."""
    header = next(
        (
            line
            for line in lines
            if normalize_column_name(text_column) in normalize_column_name(line)
        ),
        "",
    )
    space_before_quote = re.compile(f'{re.escape(delimiter)} +"(?!")')
    return f"{delimiter} " in header or any(map(space_before_quote.search, lines))


def _has_merged_rows(row: list[str], delimiter: str) -> bool:
    """Return True if two unmatched quotes appear to have merged several rows into one cell."""
    lines = delimiter.join(row).split("\n")
    return len(row) > 1 < len(lines) and all(
        line.count(delimiter) == len(row) - 1 for line in lines
    )
