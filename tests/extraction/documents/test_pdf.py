"""Tests of PDF text extraction and layout analysis."""

import io
import random
import re

import pypdfium2
import pytest
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont

import constrain
from support.sample_documents import create_positioned_pdf
from support.scripted_model import NAME_SCHEMA, create_fixed_reply_model


def split_lines(document):
    return document.strip().splitlines()


@pytest.mark.parametrize("seed", range(10))
def test_table_layout_is_independent_of_draw_order(read_document, seed):
    rng = random.Random(seed)
    rows = [["Payee", "Debit", "Credit"]]
    for row_number in range(6):
        amounts = [f"{rng.randrange(10**5) / 100:.2f}", ""]
        rows.append([f"Shop {row_number}", *(amounts[:: -1 if row_number % 2 else 1])])
    cells = [
        (row_index, column, text)
        for row_index, row in enumerate(rows)
        for column, text in enumerate(row)
    ]
    rng.shuffle(cells)

    def draw_table(canvas):
        for row_number, column, text in cells:
            # Amounts are right-aligned and headers are left-aligned.
            if row_number and column:
                canvas.drawRightString(190 + 150 * column, 700 - 18 * row_number, text)
            else:
                canvas.drawString(72 + 150 * column, 700 - 18 * row_number, text)

    actual_lines = split_lines(
        read_document("a.pdf", create_positioned_pdf(draw_callback=draw_table))
    )
    assert [[cell.strip() for cell in line.split("|")] for line in actual_lines] == rows


def test_prose_columns_are_read_sequentially(read_document):
    left_column = ["The ferry leaves at dawn", "and calls at every island"]
    right_column = ["before it turns for home", "with the post on board."]
    positioned_texts = [
        (x, 700 - 14 * row_index, line)
        for x, column in ((320, right_column), (72, left_column))
        for row_index, line in enumerate(column)
    ]
    title = "A title that runs across both of the two columns of this page"
    assert (
        read_document("a.pdf", create_positioned_pdf(*positioned_texts, (72, 730, title))).split()
        == " ".join([title, *left_column, *right_column]).split()
    )


def test_form_field_values_are_extracted(read_document):
    def draw_form_fields(canvas):
        canvas.acroForm.textfield(name="a", value="Orla Venn", x=160, y=695, height=18)
        canvas.acroForm.checkbox(name="b", checked=True, x=160, y=676, size=14)
        canvas.acroForm.checkbox(name="c", checked=False, x=160, y=656, size=14)

    labels = [(72, 700, "Name"), (72, 680, "Insured"), (72, 660, "Smoker")]
    assert split_lines(
        read_document("a.pdf", create_positioned_pdf(*labels, draw_callback=draw_form_fields))
    ) == [
        "Name | Orla Venn",
        "Insured | [x]",
        "Smoker | [ ]",
    ]


def test_hyphenation_ligatures_and_superscripts_are_decoded(read_document):
    pdfmetrics.registerFont(TTFont("Vera", "Vera.ttf"))

    def draw_text(canvas):
        text_object = canvas.beginText(72, 700)
        text_object.setFont("Vera", 12)
        text_object.textLines(["The \ufb01nal settle\xad", "ment of order AB-", "1234 is"])
        text_object.textOut("$12")
        text_object.setFont("Vera", 7)
        text_object.setRise(5)
        text_object.textOut("99")
        canvas.drawText(text_object)

    assert read_document("a.pdf", create_positioned_pdf(draw_callback=draw_text)).split() == [
        "The",
        "final",
        "settlement",
        "of",
        "order",
        "AB-1234",
        "is",
        "$12⁹⁹",
    ]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_text_is_independent_of_rotation(read_document, degrees):
    def draw_rotated_text(canvas):
        canvas.translate(300, 400)
        canvas.rotate(degrees)
        for x, y, text in [
            (120, 0, "9.50"),
            (0, 20, "Net sum"),
            (0, 0, "Total"),
            (120, 20, "8.00"),
        ]:
            canvas.drawString(x, y, text)

    assert split_lines(
        read_document("a.pdf", create_positioned_pdf(draw_callback=draw_rotated_text))
    ) == [
        "Net sum | 8.00",
        "Total | 9.50",
    ]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_bbox_matches_rendered_position(read_document, degrees):
    pdf = pypdfium2.PdfDocument(create_positioned_pdf((100, 700, "Acme")))
    pdf[0].set_rotation(degrees)
    pdf.save(buffer := io.BytesIO())
    (record,) = constrain.extract(
        create_fixed_reply_model('{"name": "Acme"}'),
        NAME_SCHEMA,
        [read_document("a.pdf", buffer.getvalue())],
    )
    page_image = pdf[0].render().to_pil().convert("L")
    pixel_bbox = page_image.point(lambda level: level < 128).getbbox()
    expected_bbox = [
        edge / size for edge, size in zip(pixel_bbox, page_image.size * 2, strict=True)
    ]
    assert record.pages == {"/name": 1} and record.boxes["/name"] == pytest.approx(
        expected_bbox, abs=0.01
    )


def test_text_command_runs_without_model(run_cli, tmp_path):
    (tmp_path / "a.pdf").write_bytes(create_positioned_pdf((300, 700, "9.50"), (72, 700, "Total")))
    assert run_cli("text", "a.pdf") == (0, "Total | 9.50\n", "")
    assert run_cli("text", "absent.pdf")[0] == 2


def test_vector_checkboxes_are_detected(read_document):
    def draw_checkboxes(canvas):
        for left in (120, 200):
            canvas.rect(left, 699, 9, 9)
        canvas.line(120, 699, 129, 708)
        canvas.line(120, 708, 129, 699)

    text = read_document(
        "a.pdf",
        create_positioned_pdf(
            (60, 700, "Paid"), (134, 700, "Yes"), (214, 700, "No"), draw_callback=draw_checkboxes
        ),
    )
    assert split_lines(text) == ["Paid | [x] Yes | [ ] No"]


def test_headers_separated_by_one_space_align_with_columns(read_document):
    positioned_texts = [(72, 700, "Item"), (200, 700, "Quantity"), (248, 700, "Unit price")]
    for y, cells in ((684, ("Bolt", "12", "0.40")), (668, ("Nut", "7", "0.15"))):
        positioned_texts += [(x, y, cell) for x, cell in zip((72, 200, 248), cells, strict=True)]
    assert (
        split_lines(read_document("a.pdf", create_positioned_pdf(*positioned_texts)))[0]
        == "Item | Quantity | Unit price"
    )


def test_spanning_header_preserves_column_alignment(read_document):
    rows = [
        [(72, "Room"), (215, "Nights of stay"), (400, "Rate")],
        [(200, "First"), (275, "Last")],
        [(72, "Attic"), (200, "2 May"), (275, "6 May"), (400, "85")],
    ]
    positioned_texts = [
        (x, 700 - 16 * row_index, cell) for row_index, row in enumerate(rows) for x, cell in row
    ]
    headers, _, values = (
        line.split("|")
        for line in split_lines(read_document("a.pdf", create_positioned_pdf(*positioned_texts)))
    )
    assert (headers[3].strip(), values[3].strip()) == ("Rate", "85")


def test_corrupt_content_stream_reports_skipped_part(read_document):
    pdf_bytes = create_positioned_pdf(
        *[
            (72, 760 - 14 * row_index, f"Line {row_index} costs {row_index * 7919}")
            for row_index in range(50)
        ]
    )
    stream_end = re.search(rb"endstream", pdf_bytes).start()
    assert not read_document("a.pdf", pdf_bytes).unread
    assert read_document(
        "a.pdf", pdf_bytes[: stream_end - 60] + b"!" * 30 + pdf_bytes[stream_end - 30 :]
    ).unread
