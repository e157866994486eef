"""Plain text formatting of tables, checkboxes and superscripts, shared by all readers."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CELL_DELIMITER = " | "
_SUPERSCRIPT_TRANSLATION = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_MAX_SPANNED_COLUMNS = 100


class TableCell(NamedTuple):
    text: str
    column_span: int = 1
    row_span: int = 1


def to_superscript(text: str) -> str:
    """Convert digits and signs to superscripts, to separate them from a preceding number."""
    return text.translate(_SUPERSCRIPT_TRANSLATION)


def format_text_run(text: str, is_superscript: bool, is_strikethrough: bool) -> str:
    if is_strikethrough and text.strip():
        return f" (struck out: {text}) "
    return to_superscript(text) if is_superscript else text


def format_checkbox(is_checked: bool) -> str:
    return "[x]" if is_checked else "[ ]"


def format_table_lines(rows: Iterable[Iterable[TableCell]]) -> Iterator[str]:
    """Yield one delimited line for each non-empty row.

    The text of a merged cell appears in its first row and column, and the others are empty.
    """
    row_span_end_by_column: dict[int, int] = {}
    for row_index, row in enumerate(rows):
        cell_texts: list[str] = []
        for cell in row:
            while row_span_end_by_column.get(len(cell_texts), 0) > row_index:
                cell_texts.append("")
            column_span = max(min(cell.column_span, _MAX_SPANNED_COLUMNS - len(cell_texts)), 1)
            for column_index in range(
                len(cell_texts), min(len(cell_texts) + column_span, _MAX_SPANNED_COLUMNS)
            ):
                row_span_end_by_column[column_index] = row_index + cell.row_span
            cell_texts += [" ".join(cell.text.split()), *[""] * (column_span - 1)]
        if any(cell_texts):
            yield " ".join(CELL_DELIMITER.join(cell_texts).split())


def normalize_whitespace(text: str) -> str:
    """Remove redundant spaces and blank lines from `text` to reduce its token count."""
    lines = (
        re.sub(r"[^\S\t]+", " ", line).strip() for line in text.replace("\xad", "").split("\n")
    )
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
