"""Tests of the HTML, DOCX, email and other Office readers."""

import io
import zipfile

import docx
import odfdo
import openpyxl
import pptx
import pytest

from support import sample_documents
from support.sample_documents import save_to_bytes


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<p>$12<sup>99</sup>", "$12⁹⁹"),
        (
            "<p>Now <s>20</s> 15<span hidden>0</span><i style='display: none'>0</i>",
            "Now (struck out: 20) 15",
        ),
        (
            "Name <input value=Ada><input type=password value=x><input type=checkbox checked>",
            "Name Ada [x]",
        ),
        ("<select><option>No<option selected>Yes</select>", "Yes"),
        ("<ol start=3><li>Term<li>Rent</ol>", "3. Term\n4. Rent"),
        (
            "<table><tr><td colspan=2>a<td rowspan=2>b<td>c<tr><td>d<td>e<td>f</table>",
            "a | | b | c\nd | e | | f",
        ),
        ("<table><tr><td><table><tr><td>a<td>b</table><td>c</table>", "a | b\n\nc"),
        (f"a{'<font>' * 5000}</body></html><html><body> b", "a b"),
    ],
    ids=lambda value: value[:20],
)
def test_html_text_matches_browser_rendering(read_document, html, expected):
    assert read_document("a.html", html.encode()) == expected


def test_html_skips_large_image_and_iframe(read_document):
    image_tag = f'<img src="data:image/png;base64,{"A" * 11_000_000}">'
    document = read_document("a.html", f"a {image_tag}<iframe src=x></iframe> b".encode())
    assert document == "a b" and len(document.unread) == 2


def create_contract_docx():
    document = docx.Document()
    for clause in ("Term", "Rent"):
        document.add_paragraph(clause, style="List Number")
    document.add_paragraph("Up to 10").add_run("5").font.superscript = True
    table = document.add_table(2, 3)
    for cell, text in zip(table.rows[0].cells, ["Item", "Debit", "Credit"], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(1, 1)).text = "Opening"
    table.cell(1, 2).text = "5.00"
    return save_to_bytes(document)


def convert_to_strict_ooxml(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            part = source.read(name)
            for namespace in (b"wordprocessingml", b"officeDocument"):
                part = part.replace(
                    b"schemas.openxmlformats.org/%s/2006" % namespace,
                    b"purl.oclc.org/ooxml/%s" % namespace,
                )
            target.writestr(name, part)
    return buffer.getvalue()


@pytest.mark.parametrize("convert", [bytes, convert_to_strict_ooxml])
def test_docx_preserves_numbering_and_merged_cells(read_document, convert):
    expected = "1. Term\n2. Rent\nUp to 10⁵\nItem | Debit | Credit\nOpening | | 5.00"
    assert read_document("a.docx", convert(create_contract_docx())) == expected


@pytest.mark.parametrize(
    ("run_xml", "expected"),
    [
        ('<w:footnoteReference w:id="7"/>', "5¹"),
        ("<w:rPr><w:vanish/></w:rPr><w:t>0</w:t>", "5"),
        (
            "<w:fldChar><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData></w:fldChar>",
            "5[x]",
        ),
        (
            '<w:ffData><w:checkBox><w:default w:val="0"/></w:checkBox></w:ffData>',
            "5[ ]",
        ),
    ],
)
def test_docx_formats_footnotes_hidden_text_and_checkboxes(read_document, run_xml, expected):
    assert (
        read_document(
            "a.docx", sample_documents.create_docx("5", extra_xml=f"<w:r>{run_xml}</w:r>")
        )
        == expected
    )


@pytest.mark.parametrize(
    ("label", "codec", "body"),
    [
        ("gb2312", "gbk", "王喆"),
        ("ks_c_5601-1987", "cp949", "똠방"),
        ("iso-8859-1", "cp1252", "5 €"),
        ("unknown-8bit", "utf-8", "Zoë"),
    ],
)
def test_email_charset_label_maps_to_superset_codec(read_document, label, codec, body):
    header = f"Content-Type: text/plain; charset={label}\n\n"
    assert read_document("a.eml", header.encode() + body.encode(codec)) == body


def test_truncated_email_reports_skipped_part(read_document):
    email_bytes = sample_documents.create_email("See", attachments=[("a.txt", b"word " * 99)])
    assert (
        not read_document("a.eml", email_bytes).unread
        and "truncated" in read_document("a.eml", email_bytes[:-200]).unread[0]
    )


def create_workbook():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Total", None, 0.1 + 0.2])
    workbook.create_sheet("Secret").sheet_state = "hidden"
    return save_to_bytes(workbook)


def create_presentation():
    presentation = pptx.Presentation()
    for title in ("One", "Two"):
        presentation.slides.add_slide(presentation.slide_layouts[5]).shapes.title.text = title
    table = presentation.slides[1].shapes.add_table(1, 2, 0, 10**7, 10**6, 10**6).table
    table.cell(0, 0).text, table.cell(0, 1).text = "Total", "5"
    return save_to_bytes(presentation)


def create_odt():
    document = odfdo.Document("text")
    document.body.append(odfdo.Paragraph("Café bill"))
    table = odfdo.Table("sums")
    table.set_values([["Total", "", "5"]])
    document.body.append(table)
    return save_to_bytes(document)


OTHER_FORMATS = {
    "a.xlsx": (create_workbook, "Sheet: Sheet\nTotal | | 0.3"),
    "a.pptx": (create_presentation, "One\n\fTwo\nTotal | 5"),
    "a.odt": (create_odt, "Café bill\nTotal | | 5"),
    "a.rtf": (lambda: rb"{\rtf1\ansi Caf\'e9\par\trowd Total\cell 5\cell\row}", "Café\nTotal | 5"),
    "a.msg": (
        lambda: sample_documents.create_outlook_message("Bill", "Café\r\n5"),
        "Subject: Bill\n\nCafé\n5",
    ),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_read_without_skipped_parts(read_document, name):
    create_content, expected = OTHER_FORMATS[name]
    document = read_document(name, create_content())
    assert (document, document.unread) == (expected, ())
