"""Tests that values are extracted as the originating application displays them."""

import docx
import openpyxl
import pytest

from support.sample_documents import create_docx, create_outlook_message, save_to_bytes


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.075, "0.00%", "7.50%"),
        (501, "00000", "00501"),
        (2.5, "0", "3"),
        (-1200, "#,##0;(#,##0)", "(1,200)"),
        (19.9, '0.00 "kg"', "19.90 kg"),
        (0.1 + 0.2, "General", "0.3"),
    ],
)
def test_xlsx_number_format_is_applied(read_document, value, number_format, expected):
    workbook = openpyxl.Workbook()
    workbook.active.append(["It is", value])
    workbook.active["B1"].number_format = number_format
    assert f"It is | {expected}" in read_document("a.xlsx", save_to_bytes(workbook)).splitlines()


def create_math_element(tag, text):
    return f"<m:{tag}><m:r><m:t>{text}</m:t></m:r></m:{tag}>"


@pytest.mark.parametrize(
    ("math_xml", "expected"),
    [
        (f"<m:f>{create_math_element('num', 3)}{create_math_element('den', 4)}</m:f>", "3/4"),
        (f"<m:sSup>{create_math_element('e', 10)}{create_math_element('sup', 6)}</m:sSup>", "10⁶"),
    ],
)
def test_docx_equation_is_linearized(read_document, math_xml, expected):
    equation = f"<m:oMath {docx.oxml.ns.nsdecls('m')}>{math_xml}</m:oMath>"
    assert expected in read_document("a.docx", create_docx("Dose: ", extra_xml=equation))


def test_rtf_accepts_tracked_changes_and_includes_footnotes(read_document):
    text = read_document(
        "a.rtf", rb"{\rtf1\ansi Fee {\deleted 40}{\revised 55} net{\footnote Due in May}}"
    )
    assert "Fee 55 net" in text
    assert "Due in May" in text


@pytest.mark.parametrize(
    ("headers", "expected"),
    [("From: =?UTF-8?Q?Zo=C3=AB?= <z@a>", "Zoë"), ("Date: 1 May 2026 23:00 -0700", "01 May 2026")],
)
def test_outlook_message_uses_transport_headers(read_document, headers, expected):
    assert expected in read_document("a.msg", create_outlook_message("", "Hello", headers))
