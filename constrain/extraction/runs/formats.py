"""Serializers and parsers for JSON Lines and CSV outputs. The parsers accept manual edits."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from constrain.extraction.runs import digests

JSON_COLUMNS = (
    *("value", "doubts", "spans", "confidence", "overruled", "pages", "alternatives"),
    *("written", "boxes"),
)
RESERVED_COLUMNS = ("id", "status", "error", "raw_text", "raw_output", "digest", *JSON_COLUMNS)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_MAX_TRUNCATED_TOKEN_LENGTH = len("\\ud83d\\ud83")

type StoredRecord = dict[str, Any]
"""A record in its on-disk representation. In CSV, every cell is a string."""


def escape_passthrough_name(column_name: str) -> str:
    """Prefix `column_name` with "input." if it could collide with a column of the record."""
    return (
        f"input.{column_name}"
        if column_name in RESERVED_COLUMNS or column_name.startswith(("value.", "input."))
        else column_name
    )


def normalize_id(row_id: Any) -> str:
    """Return `row_id` as a string that is unchanged by a round trip through either format."""
    return unescape_formula(row_id) if isinstance(row_id, str) else format_cell(row_id)


def normalize_status(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with a trimmed, lowercase status that defaults to "ok", for manual edits."""
    return record | {"status": str(record.get("status") or "ok").strip().lower()}


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and format_cell(cell[1:]) == cell else cell


def _encode_text(text: str) -> bytes:
    # JSON input can contain an unpaired surrogate, which is written back as the same escape.
    return text.encode(errors="backslashreplace")


class ParsedLine(NamedTuple):
    """A stored record and its character offsets in the file's text."""

    stored_record: StoredRecord
    start: int
    end: int


class OutputFormat(Protocol):
    def serialize_header(self) -> bytes: ...

    def to_stored_record(self, record: dict[str, Any]) -> StoredRecord: ...

    def serialize_record(self, stored_record: StoredRecord) -> bytes: ...

    def parse_lines(self, text: str) -> Iterator[ParsedLine]:
        """Yield the records in `text`, skipping a truncated last line.

        Raises `ValueError`, with the line number, for any other malformed line.
        """


class JsonLinesFormat:
    def serialize_header(self) -> bytes:
        return b""

    def to_stored_record(self, record: dict[str, Any]) -> StoredRecord:
        return record

    def serialize_record(self, stored_record: StoredRecord) -> bytes:
        text = json.dumps(stored_record, ensure_ascii=False)
        # Some parsers also treat these characters as line separators.
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        return _encode_text(f"{text}\n")

    def parse_lines(self, text: str) -> Iterator[ParsedLine]:
        end = 0
        for line_number, line in enumerate(io.StringIO(text, newline="\n"), start=1):
            start = end
            end += len(line)
            if not line.strip():
                continue
            try:
                stored_record = json.loads(line)
            except json.JSONDecodeError as error:
                if _is_truncated_line(line, error):
                    return
                raise ValueError(f"line {line_number} is not JSON ({error.msg})") from None
            if not isinstance(stored_record, dict) or not stored_record.keys() >= {
                "id",
                "status",
                "value",
            }:
                raise ValueError(
                    f"line {line_number} is not a JSON object with the keys id, status and value"
                )
            yield ParsedLine(stored_record, start, end)


def _is_truncated_line(line: str, error: json.JSONDecodeError) -> bool:
    """Return True if `error` results from an incomplete write of `line`, not from an edit."""
    is_error_at_end = (
        "Unterminated" in error.msg or error.pos >= len(line) - _MAX_TRUNCATED_TOKEN_LENGTH
    )
    is_terminated = line.endswith("\n") or (
        line.endswith("}") and digests.DIGEST_PATTERN.search(line)
    )
    return is_error_at_end and '{"id": '.startswith(line[:7]) and not is_terminated


class CsvFormat:
    """CSV with the complete value as JSON in `value`, and each top-level field in `value.NAME`."""

    def __init__(
        self, field_names: Sequence[str], passthrough_columns: Sequence[str], has_confidence: bool
    ) -> None:
        self.columns = [
            "id",
            "status",
            "value",
            "error",
            *(f"value.{name}" for name in field_names),
        ]
        self.columns += [
            *passthrough_columns,
            *["confidence"] * has_confidence,
            "raw_text",
            "raw_output",
        ]
        self.columns += ["overruled", "spans", "pages", "alternatives", "doubts", "written"]
        # The digest is the last column, so its presence shows that the line is complete.
        self.columns += ["boxes", "digest"]
        self._delimiter = ","

    def serialize_header(self) -> bytes:
        return self.serialize_record(
            dict(zip(self.columns, map(format_cell, self.columns), strict=True))
        )

    def to_stored_record(self, record: dict[str, Any]) -> StoredRecord:
        value = record["value"]
        fields = value.items() if isinstance(value, dict) else ()
        cells = record | {f"value.{name}": field_value for name, field_value in fields}
        if isinstance(value, str):
            cells["value"] = json.dumps(value, ensure_ascii=False)
        return {name: format_cell(cell) for name, cell in cells.items()}

    def serialize_record(self, stored_record: StoredRecord) -> bytes:
        buffer = io.StringIO()
        cells = [stored_record.get(name, "") for name in self.columns]
        csv.writer(buffer, delimiter=self._delimiter).writerow(cells)
        return _encode_text(buffer.getvalue())

    def parse_lines(self, text: str) -> Iterator[ParsedLine]:
        """Yield the records in `text`, and adopt its delimiter and column order for later writes.

        Columns that the file does not have are appended after the existing ones.
        """
        if self.serialize_header().decode().startswith(text):
            return
        self._delimiter = next((char for char in text if char in ",;\t"), ",")
        rows = _iterate_csv_rows(text, self._delimiter)
        column_names = list(map(unescape_formula, next(rows, ([], 0, 0))[0]))
        if not {"id", "status", "value"} <= set(column_names) or len(set(column_names)) < len(
            column_names
        ):
            raise ValueError(
                "the header line must have the columns id, status and value, and no duplicates"
            )
        self.columns = list(dict.fromkeys([*column_names, *self.columns]))
        for row_number, (cells, start, end) in enumerate(rows, start=2):
            has_all_cells = len(cells) == len(column_names)
            if not text.endswith(("\n", "\r")) and end == len(text):
                requires_digest = "digest" in column_names or not has_all_cells
                if requires_digest and not digests.DIGEST_PATTERN.search(text, start):
                    return
            if not "".join(cells).strip():
                continue
            if not has_all_cells:
                raise ValueError(
                    f"row {row_number} has {len(cells)} cells, expected {len(column_names)}"
                )
            yield ParsedLine(dict(zip(column_names, cells, strict=True)), start, end)


def _iterate_csv_rows(text: str, delimiter: str) -> Iterator[tuple[list[str], int, int]]:
    """Yield the cells and the start and end offsets of each row, except a truncated last row."""
    csv.field_size_limit(2**31 - 1)
    file = io.StringIO(text, newline="")
    reader = csv.reader(iter(file.readline, ""), delimiter=delimiter, strict=True)
    start = 0
    try:
        for cells in reader:
            yield cells, start, file.tell()
            start = file.tell()
    except csv.Error as error:
        if "end of data" not in str(error) or digests.DIGEST_PATTERN.search(text, start):
            line_number = text.count("\n", 0, start) + 1
            raise ValueError(f"unbalanced quote in or after line {line_number}") from None


def format_cell(value: Any) -> str:
    """Return `value` as the text of a CSV cell: empty for None, and JSON for a non-string."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    # A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
    is_formula = value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value
