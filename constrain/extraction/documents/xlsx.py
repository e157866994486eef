"""Reader that converts an xlsx workbook to one document, with each visible sheet under its name."""

import datetime
import io
import re
from collections.abc import Iterator
from typing import Any

from constrain.extraction.documents import number_formats, text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.mail import EmbeddedContentReader
from constrain.extraction.documents.office_package import OfficePackage, get_attribute
from constrain.extraction.documents.pptx import read_shapes
from constrain.extraction.documents.xlsx_rows import (
    UnevaluatedFormula,
    open_workbook,
    read_cell_values,
)

_WORKBOOK_PART = "xl/workbook.xml"
_HEADER_FORMAT_CODE = re.compile(r'&"[^"]*"|&K\w{6}|&\d+|&[A-Z]')


def read_workbook(data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    package = OfficePackage(data)
    sheet_parts = package.find_related_parts(_WORKBOOK_PART, "worksheet")
    parts: list[str] = []
    with (
        open_workbook(io.BytesIO(data), True) as workbook,
        open_workbook(io.BytesIO(data), False) as formula_workbook,
    ):
        for sheet_element in package.parse_xml(_WORKBOOK_PART).iterfind("{*}sheets/{*}sheet"):
            title = sheet_element.get("name")
            sheet_part = sheet_parts.get(get_attribute(sheet_element, "id") or "")
            if sheet_part is not None and sheet_element.get("state", "visible") == "visible":
                parts.append(_read_sheet(workbook[title], formula_workbook[title]))
                parts += _iterate_sheet_annotations(package, sheet_part, embedded_reader)
    return join_documents(
        [*parts, Document("", package.describe_skipped_parts("worksheet", "threadedComment"))]
    )


def _read_sheet(sheet: Any, formula_sheet: Any) -> Document:
    rows = []
    skipped_parts = []
    for result_cells, formula_cells in zip(
        sheet.iter_rows(), formula_sheet.iter_rows(), strict=True
    ):
        values = read_cell_values(result_cells, formula_cells)
        rows.append(
            [
                text_formatting.TableCell(_format_cell(*value_and_cell))
                for value_and_cell in zip(values, result_cells, strict=True)
            ]
        )
        if any(isinstance(value, UnevaluatedFormula) for value in values):
            skipped_parts.append(f"formulas on {sheet.title} have no saved result")
    return Document(
        "\n".join([f"Sheet: {sheet.title}", *text_formatting.format_table_lines(rows)]),
        skipped_parts,
    )


def _format_cell(value: Any, cell: Any) -> str:
    """Return `value` as Excel displays it in `cell`.

    Dates are in ISO 8601, because their displayed order of day and month depends on the locale.
    """
    if value is None or isinstance(value, UnevaluatedFormula):
        return ""
    if type(value) in (int, float):
        return number_formats.apply_number_format(value, cell.number_format)
    if isinstance(value, datetime.timedelta):
        hours, seconds = divmod(round(value.total_seconds()), 3600)
        return f"{hours}:{seconds // 60:02}:{seconds % 60:02}"
    return str(value).upper() if isinstance(value, bool) else str(value).removesuffix(" 00:00:00")


def _iterate_sheet_annotations(
    package: OfficePackage, sheet_part: str, embedded_reader: EmbeddedContentReader
) -> Iterator[str]:
    """Yield the text of a sheet's comments, drawings, headers and footers."""
    for part_name in package.find_related_parts(sheet_part, "comments").values():
        for comment in package.parse_xml(part_name).iter("{*}comment"):
            yield (
                f"Note on {comment.get('ref')}: "
                f"{''.join(element.text or '' for element in comment.iter('{*}t'))}"
            )
    for part_name in package.find_related_parts(sheet_part, "drawing").values():
        yield read_shapes(package, part_name, embedded_reader)
    for header_or_footer in package.parse_xml(sheet_part).iterfind("{*}headerFooter/*"):
        yield text_formatting.normalize_whitespace(
            _HEADER_FORMAT_CODE.sub(" ", header_or_footer.text or "").replace("&&", "&")
        )
